"""Tell a fit's callbacks what happens, and carry what they change back into the fit."""

from __future__ import annotations

import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from dtf_lab.common.errors import ArgumentError
from dtf_lab.driver.caller_thread import CallerThread
from dtf_lab.driver.fit.callbacks import watching
from dtf_lab.driver.fit.callbacks.memory import CallbackMemory
from dtf_lab.driver.fit.callbacks.model_copy import Callbacks, best_epochs
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.driver.fit.state.fit_state import FitState, validated_state
from dtf_lab.formats.checkpoints import CallbackState
from dtf_lab.networks import keras_internals, metric_objects
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.optimizing import schedules
from dtf_lab.networks.sharded_embedding import hold_tables
from dtf_lab.networks.state import Tally, patched
from dtf_lab.networks.tracing.logs import as_in_keras
from dtf_lab.plan.plan import Plan


class Hooks:
    """Its methods take epochs as this fit counts them, from 0."""

    def __init__(
        self,
        request: FitRequest,
        make_model: Callable[[], Any],
        state: FitState,
        caller: CallerThread | None,
        stop: threading.Event,
    ) -> None:
        self._given, self._make_model = request.callbacks, make_model
        self._on_copy = request.given_model is None
        self._callback_variables = request.starts[0].callback_variables if self._on_copy else {}
        self.first_epoch = state.now.plan.schedule.initial_epoch or len(request.earlier_history)
        self._state, self._caller, self._stop = state, caller, stop
        self._memory: CallbackMemory | None = None
        self._callbacks: Callbacks | None = None
        self._begun_epoch, self._batch, self._begun_batch = -1, 0, -1
        self._last_logs: dict[str, Any] = {}  # An epoch's, without what callbacks have added.
        self.metrics = self._shown_metrics = Tally()  # What Keras's metric objects would hold now.
        self.per_test_batch = any(map(watching.watches_test_batches, self._given))

    @property
    def model(self) -> Any:
        """The driver's copy that the callbacks have, if any."""
        return self._callbacks.model if self._callbacks and self._on_copy else None

    @property
    def per_batch(self) -> bool:
        return self._callbacks is not None and self._callbacks.per_batch

    @property
    def terminates_on_nan(self) -> bool:
        return any(isinstance(one, keras.callbacks.TerminateOnNaN) for one in self._given)

    @property
    def restored_epochs(self) -> int:
        """The epochs that led to the weights which a callback restores at the end, or else 0."""
        return max([0, *(epoch + 1 - self.first_epoch for epoch in best_epochs(self._given)[-1:])])

    def begin_training(self) -> None:
        if self._memory is None:
            self.notify("on_train_begin", {})
            self._memory = CallbackMemory(self._given, self._state.now.callbacks)

    def states(self) -> tuple[CallbackState, ...]:
        return self._memory.states() if self._memory else ()

    def begin_epoch(self, epoch: int) -> None:
        """It is called before each round, and passes on the first call in each epoch."""
        if epoch > self._begun_epoch:
            self._begun_epoch, self._batch, self._begun_batch = epoch, 0, -1
            self.metrics = self._state.now.tally
            self.notify("on_epoch_begin", self.first_epoch + epoch, {})

    def begin_batch(self) -> None:
        if self._batch > self._begun_batch:  # A loss repeats the step, but not its hook.
            self._begun_batch = self._batch
            self.notify("on_train_batch_begin", self._batch, {})

    def end_round(self, steps: int) -> None:
        """As in Keras, a last execution that is short is numbered as a whole one."""
        if not (steps and (self.per_batch or self.terminates_on_nan)):
            return
        nodes = self._state.nodes
        self._batch += max(steps, nodes.info.steps_per_execution) if self.per_batch else steps
        self.metrics = self._state.now.tally
        logs, _ = nodes.results(self.metrics)
        if self.per_batch or not np.isfinite(logs.get("loss", 0)).all():
            self.notify("on_train_batch_end", self._batch - 1, logs)

    def begin_test_batch(self, number: int) -> None:
        self.notify("on_test_batch_begin", number, {})

    def end_test_batch(self, number: int, tally: Tally) -> bool:
        self.metrics = tally
        (model := self._shown().model).stop_evaluating = False
        self.notify(
            "on_test_batch_end", number, self._state.nodes.results(self._state.now.tally, tally)[1]
        )
        return bool(model.stop_evaluating)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        """Callbacks may add to the `logs`."""
        self._last_logs, shown = dict(logs), as_in_keras(logs)
        self._notify("on_epoch_end", self.first_epoch + epoch, shown)
        logs.update({name: _plain(value) for name, value in shown.items()})
        if self.first_epoch + epoch in best_epochs(self._given):
            self._state.update(best_tables=self._state.now.tables)

    def end_training(self) -> None:
        if not (self._given or self._state.nodes.info.finalizes):
            return
        callbacks, history = self._shown(), self._state.now.history
        for optimizer in variables.optimizers_of(callbacks.model).values():
            optimizer.finalize_variable_values(keras_internals.optimized(optimizer))
        self._call(callbacks, "on_train_end", as_in_keras(self._last_logs or (history or [{}])[-1]))
        self._state.update(state=patched(self._state.now.state, callbacks.changes()))

    def notify(self, hook: str, *args: Any) -> None:
        """The last argument is the logs."""
        self._notify(hook, *args[:-1], as_in_keras(args[-1]))

    def _notify(self, hook: str, *args: Any) -> None:
        if not self._given:
            return
        self._call(callbacks := self._shown(), hook, *args)
        self._state.update(stopped=self._state.now.stopped or bool(callbacks.model.stop_training))
        self._state.patch(callbacks.changes())

    def _shown(self) -> Callbacks:
        """Return the callbacks, with the present state in their model."""
        if self._callbacks is None:
            plan = self._state.now.plan
            params = {
                "epochs": self.first_epoch + plan.schedule.epochs,
                "steps": plan.steps_per_epoch or plan.epoch_batches,
            }
            self._callbacks = Callbacks(
                self._make_model(), self._given, self._callback_variables, params
            )
        self._callbacks.show(validated_state(self._state.now))
        if self.metrics is not self._shown_metrics:
            metric_objects.show(self._callbacks.model, self.metrics)
            self._shown_metrics = self.metrics
        hold_tables(self._callbacks.model, self._state.now.tables)
        return self._callbacks

    def _call(self, callbacks: Callbacks, hook: str, *args: Any) -> None:
        call = partial(callbacks.call, hook, *args)
        with (
            schedules.counting_all_batches(callbacks.model, self._state.now.extra_batches),
            _explaining_fixed_rate(self._state.now.plan),
        ):
            if self._caller:
                self._caller.ask(call, self._stop)
            else:
                call()


@contextlib.contextmanager
def _explaining_fixed_rate(plan: Plan) -> Iterator[None]:
    """Keras's errors blame a learning-rate schedule, which the user of a built-in never gave."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        is_scheduled = plan.schedule.pace and plan.schedule.rate_control == "optimizer"
        if not (is_scheduled and _is_from_setting_rate(error)):
            raise
        raise ArgumentError(
            f"A callback sets the learning rate, which {plan.model.name} lowers by itself over a "
            "fixed number of epochs. Use LearningRateScheduler or ReduceLROnPlateau, or a subclass "
            "of one, or else pass epochs='auto' or a time_limit."
        ) from error


def _is_from_setting_rate(error: Exception) -> bool:
    if isinstance(error, AttributeError):  # A scheduled rate is a tensor, and not a variable.
        return error.name == "assign" and keras.ops.is_tensor(error.obj)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is keras.optimizers.Optimizer.learning_rate.fset.__code__


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value
