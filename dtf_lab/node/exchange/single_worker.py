"""A worker that trains by itself, many steps in each call, just as Keras would."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.state import TrainerSetup
from dtf_lab.networks.tracing import tracing
from dtf_lab.node.exchange.base import Exchange, StepsMade
from dtf_lab.node.training import calls
from dtf_lab.node.training.batches import Batches
from dtf_lab.node.training.loops import StepLoop


class SingleWorkerExchange(Exchange):
    def __init__(self, plan: TrainerSetup, trace: tracing.Trace) -> None:
        super().__init__(plan, trace)
        # dtf_lab's own models count on it, and a user's own learns as it does under Keras.
        self._summed = plan.is_built_in
        steps = plan.epoch_steps * plan.epochs
        xla, heavy = self.wants_xla(), calls.is_heavy(self.step_work)
        self.loop = StepLoop(self._step, trace.specs, plan.batch_size, steps, xla, heavy)

    def _step(self, *batch: Any) -> None:
        updates = []
        gradients, _ = self.tracker.run(batch)
        for gradient, variable in zip(gradients, self.trace.with_gradients, strict=True):
            if self.is_table(variable):
                self.touch(variable, gradient.indices)
            elif self._summed or not isinstance(gradient, tf.IndexedSlices):
                gradient = tf.convert_to_tensor(gradient)
            updates.append((gradient, variable))
        if updates:
            optimizers.apply(self.optimizer, updates, self._summed)

    def prepare(self) -> None:
        self.loop.prepare()

    def warm_up(self) -> None:
        self.loop.warm_up()

    def touch(self, table: Any, ids: Any) -> None:
        """Trace whatever a subclass does about the rows of a table that the step changes."""

    def advance(self, batches: Batches, most: float, time_is_up: bool) -> StepsMade:
        return StepsMade(self.loop.advance(batches, most), time_is_up)
