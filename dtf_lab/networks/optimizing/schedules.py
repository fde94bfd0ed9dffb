"""Count a learning-rate schedule in the batches of all workers.

In local mode each worker's optimizer counts only its own updates, while every worker makes some.
`extra_batches` is the number of batches so far, minus the optimizer's count.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from dtf_lab.common.overrides import replaced
from dtf_lab.networks import keras_internals
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.optimizing import optimizers


class _ScheduleInBatches(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, schedule: Any, offset: Any, stride: Any) -> None:
        self.schedule, self._offset, self._stride = schedule, offset, stride

    def __call__(self, step: Any) -> Any:
        return self.schedule(self._offset + self._stride * tf.cast(step, tf.int64))

    def get_config(self) -> dict[str, Any]:
        return self.schedule.get_config()


def _scheduled(model: Any) -> list[tuple[Any, Any]]:
    every = variables.optimizers_of(model).values()
    leaves = (leaf for one in every for leaf in optimizers.leaves(one))
    return [(leaf, found) for leaf in leaves if (found := keras_internals.schedule_of(leaf))]


class ScheduleScaler:
    """Makes a worker's schedules count all workers' batches. Create it before tracing updates."""

    def __init__(self, model: Any) -> None:
        self._stride = tf.Variable(1, dtype=tf.int64)
        self._offsets = []
        for optimizer, schedule in _scheduled(model):
            self._offsets.append((optimizer, offset := tf.Variable(0, dtype=tf.int64)))
            keras_internals.set_schedule(
                optimizer, _ScheduleInBatches(schedule, offset, self._stride)
            )

    def begin(self, extra_batches: int, stride: int) -> None:
        if self._offsets:
            self._stride.assign(stride)
        for optimizer, offset in self._offsets:
            updates = int(keras_internals.step_count(optimizer))
            offset.assign(extra_batches - (stride - 1) * updates)


def step_counts(model: Any) -> list[Any]:
    """Return the variables from which the model's schedules read their place."""
    return [keras_internals.step_count(optimizer) for optimizer, _ in _scheduled(model)]


@contextlib.contextmanager
def counting_all_batches(model: Any, extra_batches: int) -> Iterator[None]:
    """Make each optimizer's `learning_rate` report the rate that the workers have reached."""
    with contextlib.ExitStack() as patches:
        for optimizer, schedule in _scheduled(model) if extra_batches else ():
            in_batches = _ScheduleInBatches(schedule, extra_batches, 1)
            rate = partial(in_batches, keras_internals.step_count(optimizer))
            patches.enter_context(replaced(optimizer, keras_internals.CURRENT_RATE, rate))
        yield
