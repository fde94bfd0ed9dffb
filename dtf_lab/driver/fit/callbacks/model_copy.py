"""Keras callbacks, run once, in the client, on a model that is kept up to date."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common.errors import ArgumentError
from dtf_lab.driver.fit.callbacks import watching
from dtf_lab.networks import keras_internals, tensors
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.state import Patch, State, is_as_built

_REFUSED_CALLBACKS = {
    "BackupAndRestore": "Use checkpoint_dir=, which also restores the position in the data.",
    "ProgbarLogger": "fit shows its own progress bar.",
}


def checked(callbacks: Any) -> list[Any]:
    """Return the callbacks as a flat list, or refuse one that cannot work on a cluster."""
    flat = keras.tree.flatten(callbacks) if callbacks else []
    for callback in flat:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ArgumentError(f"callbacks must be Keras 3 callbacks, not {callback!r}.")
        if remedy := _REFUSED_CALLBACKS.get(type(callback).__name__):
            raise ArgumentError(f"fit cannot use {type(callback).__name__}. {remedy}")
        if isinstance(callback, keras.callbacks.TensorBoard) and keras_internals.profiles(callback):
            raise ArgumentError("TensorBoard's profile_batch would profile the client, not a node.")
    return list(flat)


def sets_rate(callback: Any) -> bool:
    own = keras.callbacks
    return isinstance(callback, own.LearningRateScheduler | own.ReduceLROnPlateau)


def _same_bits(first: NDArray[Any], second: NDArray[Any]) -> bool:
    """Unlike `==`, this finds a NaN equal to itself."""
    bits = f"u{min(first.itemsize, second.itemsize, 8)}"
    return np.array_equal(first.reshape(-1).view(bits), second.reshape(-1).view(bits))


def _current(variable: Any) -> NDArray[Any]:
    is_distributed = isinstance(variable.value, tf.distribute.DistributedValues)
    return np.asarray(variable.numpy()) if is_distributed else tensors.current(variable)


class Callbacks:
    def __init__(
        self,
        model: Any,
        callbacks: list[Any],
        callback_variables: dict[str, Any],
        params: dict[str, Any],
    ) -> None:
        """If `model` is a copy, a callback may still set the original's `callback_variables`."""
        self.model = model
        self.per_batch = any(map(watching.watches_batches, callbacks))
        self._variables = variables.state_of(model)
        self._callback_variables = {
            name: one for name, one in callback_variables.items() if name in self._variables
        }
        self._shown: State = {}
        histories = [one for one in callbacks if isinstance(one, keras.callbacks.History)]
        model.history = histories[-1] if histories else keras.callbacks.History()
        self._callbacks = callbacks if histories else [*callbacks, model.history]
        for callback in self._callbacks:
            callback.set_model(model)
            callback.set_params(params | {"verbose": 0})
        model.stop_training = False

    def show(self, state: State) -> None:
        """Put a snapshot into the client's model."""
        shown = dict(state)
        # The user's optimizer may have slots for weights that this fit leaves alone.
        self._variables = {name: one for name, one in self._variables.items() if name in state}
        for name, variable in self._variables.items():
            if is_as_built(state[name]):
                shown[name] = self._shown[name] if self._shown else _current(variable)
            elif self._shown.get(name) is not state[name]:
                variable.assign(state[name])
        self._shown = shown

    def call(self, hook: str, *args: Any) -> None:
        # Not through CallbackList: it copies the logs, which would lose what callbacks add.
        before = {name: one.numpy() for name, one in self._callback_variables.items()}
        for callback in self._callbacks:
            getattr(callback, hook)(*args)
        for name, one in self._callback_variables.items():
            if not np.array_equal(one.numpy(), before[name]):
                self._variables[name].assign(one.numpy())

    def changes(self) -> list[Patch]:
        """Return what the callbacks have changed since `show`, such as the learning rate."""
        now = {name: _current(variable) for name, variable in self._variables.items()}
        return [Patch(n, 0, new) for n, new in now.items() if not _same_bits(new, self._shown[n])]


def best_epochs(callbacks: list[Any]) -> list[int]:
    """Return the epochs whose weights a callback such as `EarlyStopping` will restore."""
    return [
        c.best_epoch
        for c in callbacks
        if getattr(c, "restore_best_weights", False) and getattr(c, "best_weights", ()) is not None
    ]
