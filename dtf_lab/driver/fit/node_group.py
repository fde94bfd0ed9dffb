"""The nodes of one attempt at a fit, addressed as one."""

from __future__ import annotations

from typing import Any

import numpy as np

from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.model.training.messages import (
    Connect,
    Export,
    InitialState,
    Load,
    OpenServer,
    OpenTrainer,
    PlanShards,
    Results,
    ShareState,
    Train,
)
from dtf_lab.model.training.state import (
    FitPlan,
    Patch,
    Round,
    RoundResult,
    Tally,
    Values,
    whole_patches,
)


class NodeGroup:
    def __init__(self, remote: RemoteJob, plan: FitPlan) -> None:
        self._remote = remote
        self._workers = remote.allocation.workers
        self._servers = remote.allocation.servers * (plan.mode == "ps")
        self._first = self._workers[:1]
        answers = remote.perform(self._workers, OpenTrainer(plan))
        self.opened = answers[0]
        if self._servers:
            (shard_plan,) = remote.perform(self._first, PlanShards())
            answers += remote.perform(self._servers, OpenServer(shard_plan))
        places = dict(zip(self._workers + self._servers, answers, strict=True))
        remote.perform(self._workers, Connect(places))
        self._places, self._is_ps = places, plan.mode == "ps"
        self._has_weights = bool(plan.blueprint.layers)
        # Frozen weights that each worker has built differently must be treated as state.
        alike = len({places[name].digests[0] for name in self._workers}) == 1
        self.frozen = self.opened.frozen if alike else ()

    def initial_state(self) -> Values:
        """A blueprint with weights holds the frozen ones already."""
        (state,) = self._remote.perform(self._first, InitialState(self.frozen * self._has_weights))
        return [np.zeros(*value) if isinstance(value, tuple) else value for value in state]

    def restore(self, kept: Checkpoint, as_built: bool) -> None:
        """`as_built` says that the state is the first worker's own. Nodes that stayed have it."""
        perform, places, state = self._remote.perform, self._places, kept.state
        if servers := [name for name in self._servers if not places[name].loaded]:
            perform(servers, Load(whole_patches(state, but=kept.frozen)))
        fresh = [name for name in self._workers if not places[name].loaded]
        if odd := [name for name in fresh if places[name].digests[0] != kept.frozen_digest]:
            perform(
                odd, Load([patch for patch in whole_patches(state) if patch.index in kept.frozen])
            )
        blank = [n for n in fresh if not as_built or places[n].digests != self.opened.digests]
        if blank and self._is_ps:  # They get all else from the ps nodes in their first step.
            shared = {*self.opened.changing} - {*(self.opened.rate or ())[:1]}
            perform(blank, Load(whole_patches(state, but={*kept.frozen, *shared})))
        elif blank:
            if len(blank) == len(self._workers):
                perform([blank.pop(0)], Load(whole_patches(state, but=kept.frozen)))
            source = next(name for name in self._workers if name not in blank)
            perform(self._workers if blank else [], ShareState(source, blank, kept.frozen))

    def load(self, patches: list[Patch]) -> None:
        if patches:
            self._remote.perform(self._workers + self._servers, Load(patches))

    def train(self, round_: Round) -> list[RoundResult]:
        return self._remote.perform(self._workers, Train(round_))

    def export(self) -> list[Patch]:
        exports = self._remote.perform(self._servers or self._first, Export())
        return [patch for patches in exports for patch in patches]

    def results(self, tally: Tally) -> dict[str, Any]:
        return self._remote.perform(self._first, Results(tally))[0]
