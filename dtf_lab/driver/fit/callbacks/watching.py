"""Tell which callbacks need to hear of every batch, which makes the workers stop after each."""

from __future__ import annotations

from typing import Any

import keras

_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end")
_TEST_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


def _overrides(callback: Any, base: type, hooks: tuple[str, ...]) -> bool:
    return any(
        hook in vars(callback) or getattr(type(callback), hook) is not getattr(base, hook)
        for hook in hooks
    )


def _known_base(callback: Any) -> tuple[type, bool]:
    """Return the nearest class whose batch hooks are known, and whether they do anything here."""
    own = keras.callbacks
    for kind in type(callback).__mro__:
        if kind is own.ModelCheckpoint:
            return kind, callback.save_freq != "epoch"
        if kind is own.TensorBoard:
            return kind, callback.update_freq != "epoch"
        if kind is own.TerminateOnNaN:  # It is called whenever a round's loss is not finite.
            return kind, False
        if kind.__name__ == "MlflowCallback" and kind.__module__.startswith("mlflow."):
            return kind, callback.log_every_n_steps is not None
    return own.Callback, False


def watches_batches(callback: Any) -> bool:
    base, is_active = _known_base(callback)
    return is_active or _overrides(callback, base, _BATCH_HOOKS)


def watches_test_batches(callback: Any) -> bool:
    return _overrides(callback, _known_base(callback)[0], _TEST_HOOKS)
