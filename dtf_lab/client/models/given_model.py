"""Put a fit's result into the Keras model that the user passed. Importing this loads TensorFlow."""

from __future__ import annotations

import threading
from typing import Any

import keras

from dtf_lab.client.models import encodings
from dtf_lab.client.models.trained import TrainedModel
from dtf_lab.driver.outcome import Outcome
from dtf_lab.networks import in_place, metric_objects
from dtf_lab.networks.tracing.logs import as_in_keras


class GivenModel:
    """The user's object, until it has received the result of its run."""

    def __init__(self, model: Any, live_callbacks: list[Any]) -> None:
        """`live_callbacks` are those that have the object itself as their model."""
        self._model, self._lock = model, threading.Lock()
        self._has_own_history = any(isinstance(c, keras.callbacks.History) for c in live_callbacks)

    def receive(self, trained: TrainedModel, outcome: Outcome) -> None:
        """Take over the trained state. Only the first call that completes has any effect."""
        with self._lock:
            if (model := self._model) is None:
                return
            in_place.copy_into(model, trained.model, outcome.blueprint, outcome.encoding)
            metric_objects.show(model, outcome.metrics)
            encodings.remember(model, trained._encoding)
            if not self._has_own_history:
                model.history = _history(model, outcome)
            self._model = None


def _history(model: Any, outcome: Outcome) -> Any:
    schedule, history = outcome.plan.schedule, keras.callbacks.History()
    history.set_model(model)
    epochs = schedule.initial_epoch + schedule.epochs
    history.set_params({"verbose": 0, "epochs": epochs, "steps": outcome.plan.epoch_batches})
    history.on_train_begin()
    for epoch, logs in enumerate(outcome.history, schedule.initial_epoch):
        history.on_epoch_end(epoch, as_in_keras(logs))
    return history
