"""The state of a fit between rounds, which the driver holds and the nodes must agree with.

Under `epochs="auto"` it includes the best epoch's state, and a running average of the weights.
Training goes on from the latest weights, but it is their average that is validated and returned.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from dtf_lab.driver.fit.state.node_group import NodeGroup
from dtf_lab.formats.checkpoints import Checkpoint
from dtf_lab.networks.state import Patch, State, patched, weights_in


class StateStore(Protocol):
    """The nodes that hold one kind of state while it is trained."""

    def restore(self, kept: Checkpoint) -> None:
        """Make what they hold that of the checkpoint."""

    def commit(self, kept: Checkpoint) -> Checkpoint:
        """Return the checkpoint with all that has changed there since the last commit."""

    def average_unseen(self, kept: Checkpoint) -> Checkpoint:
        """Make each table's row for unseen ids the mean of the others, there and in the result."""


def validated_state(kept: Checkpoint) -> State:
    """Return the state that the last epoch's scores belong to. Within an epoch it is the latest."""
    return kept.state if kept.position.marks else kept.state | kept.average


class FitState:
    """`now` is replaced whole, so any thread may read it. Each attempt brings new `nodes`."""

    def __init__(self, first: Checkpoint, nodes: NodeGroup, tables: StateStore | None) -> None:
        self.now, self.nodes, self._tables = first, nodes, tables

    @property
    def _stores(self) -> list[StateStore]:
        return [self.nodes, self._tables] if self._tables else [self.nodes]

    def update(self, **changes: Any) -> None:
        self.now = replace(self.now, **changes)

    def patch(self, patches: list[Patch]) -> None:
        """Make a callback's changes, here and on the nodes."""
        names, plan = {patch.name for patch in patches}, self.now.plan
        rate = self.nodes.info.rate
        if rate and rate[0] in names and plan.schedule.rate_control == "driver":
            self.update(
                plan=replace(plan, schedule=replace(plan.schedule, rate_control="callback"))
            )
        frozen = tuple(sorted({*self.now.frozen} - names))
        self.update(state=patched(self.now.state, patches), frozen=frozen)
        self.nodes.load(patches)

    def commit(self, **changes: Any) -> None:
        """Fetch what a round has changed. A loss on the way leaves `now` as it was."""
        new = replace(self.now, **changes)
        for store in self._stores:
            new = store.commit(new)
        self.now = new

    def go_back_to(self, earlier: Checkpoint) -> None:
        self.now = earlier
        for store in self._stores:
            store.restore(earlier)

    def average_unseen(self) -> None:
        for store in self._stores:
            self.now = store.average_unseen(self.now)

    def averaged(self, share: float) -> State:
        """Return the next running average, of which the latest weights make up `share`."""
        average = weights_in(self.now.state)
        for name, old in self.now.average.items():
            if name not in self.now.frozen:
                average[name] = (old + share * (average[name] - old)).astype(old.dtype)
        return average

    def _at_best(self) -> Checkpoint:
        now = self.now
        average = {name: now.best[name] for name in now.average}
        return replace(now, state=now.best, average=average, tables=now.best_tables)

    def follow_best_epoch(self) -> None:
        """After an epoch, remember it if it is the best, and go back or stop on a plateau."""
        schedule = self.now.plan.schedule
        review = schedule.review(self.now.history)
        if review.best == len(self.now.history) - 1:
            self.update(best=validated_state(self.now), best_tables=self.now.tables)
        if schedule.is_over(review):
            self.update(stopped=True)
        elif review.plateau:
            self.go_back_to(self._at_best())

    def settle_step_counts(self) -> None:
        """Let schedules stand where the workers have brought them, also under Keras's own `fit`."""
        now = self.now
        if (
            now.extra_batches
            and not now.plan.schedule.pace
            and (names := self.nodes.info.step_counts)
        ):
            counts = {name: np.asarray(now.state[name] + now.extra_batches) for name in names}
            self.update(state=now.state | counts, extra_batches=0)

    def take_best_epoch(self) -> int:
        """Take the state that the fit ends with, and return the epochs that led to it."""
        schedule, epochs = self.now.plan.schedule, len(self.now.history)
        if schedule.stops_early and self.now.best:
            self.now, epochs = self._at_best(), schedule.review(self.now.history).best + 1
        self.update(tables=self.now.best_tables or self.now.tables)
        return epochs
