"""The nodes of one attempt at a fit, addressed as one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtf_lab.driver.remote import RemoteJob
from dtf_lab.formats.checkpoints import Checkpoint
from dtf_lab.networks.state import (
    Division,
    Patch,
    Round,
    RoundResult,
    Scored,
    State,
    Tally,
    TrainerSetup,
    patched,
    unseen_rows,
    whole_patches,
)
from dtf_lab.networks.training.messages import (
    Connect,
    DescribeNetwork,
    Export,
    InitialState,
    Load,
    OpenServer,
    OpenTrainer,
    PlanShards,
    Results,
    Score,
    ShareState,
    Train,
    TryDividing,
    Validate,
)


class NodeGroup:
    def __init__(self, remote: RemoteJob, setup: TrainerSetup) -> None:
        self._remote, self.token = remote, setup.token
        self._workers = remote.allocation.workers
        self._servers = remote.allocation.servers if setup.mode == "ps" else []
        self._first = self._workers[:1]
        answers = remote.perform(self._workers, OpenTrainer(setup))
        self.info = answers[0]
        if self._servers:
            (shard_plan,) = remote.perform(self._first, PlanShards())
            answers += remote.perform(self._servers, OpenServer(shard_plan))
        places = dict(zip(self._workers + self._servers, answers, strict=True))
        remote.perform(self._workers, Connect(places))
        self._places, self._is_ps = places, setup.mode == "ps"
        self._exported: list[Patch] = []
        # Frozen weights that each worker has built differently must be treated as state.
        alike = len({places[name].digests[0] for name in self._workers}) == 1
        self.frozen = self.info.frozen if alike else ()

    def initial_state(self, with_frozen: bool) -> State:
        """Fetch the state as the first worker has built it."""
        left_out = () if with_frozen else self.frozen
        (state,) = self._remote.perform(self._first, InitialState(left_out))
        return {n: np.zeros(*v) if isinstance(v, tuple) else v for n, v in state.items()}

    def network_configs(self) -> dict[str, Any]:
        return self._remote.perform(self._first, DescribeNetwork())[0]

    def fill(self, kept: Checkpoint, as_built: bool) -> None:
        """Give new nodes the state. `as_built` says that it is the first worker's own."""
        perform, places, state = self._remote.perform, self._places, kept.state
        if servers := [name for name in self._servers if not places[name].loaded]:
            perform(servers, Load(whole_patches(state, but=kept.frozen)))
        fresh = [name for name in self._workers if not places[name].loaded]
        if odd := [
            name for name in fresh if places[name].digests[0] != kept.identity.frozen_digest
        ]:
            perform(
                odd, Load([patch for patch in whole_patches(state) if patch.name in kept.frozen])
            )
        blank = [n for n in fresh if not as_built or places[n].digests != self.info.digests]
        if blank and self._is_ps:  # They get all else from the ps nodes in their first step.
            shared = {*self.info.changing} - {*(self.info.rate or ())[:1]}
            perform(blank, Load(whole_patches(state, but={*kept.frozen, *shared})))
        elif blank:
            if len(blank) == len(self._workers):
                perform([blank.pop(0)], Load(whole_patches(state, but=kept.frozen)))
            source = next(name for name in self._workers if name not in blank)
            perform(self._workers if blank else [], ShareState(source, blank, kept.frozen))

    def load(self, patches: list[Patch]) -> None:
        if patches:
            self._remote.perform(self._workers + self._servers, Load(patches))

    def train(self, round_: Round, patches: list[Patch]) -> list[RoundResult]:
        """Train for a round. The patches go along, since a call costs several small steps."""
        if self._servers and patches:
            self._remote.perform(self._servers, Load(patches))
        results = self._remote.perform(self._workers, Train(round_, patches))
        self._exported = results[0].changes
        return results

    def try_dividing(self, feed: str, epoch: int) -> Division | None:
        return self._remote.perform(self._first, TryDividing(feed, epoch))[0]

    def score(
        self, weights: State, kept: Checkpoint, names: Sequence[str], asked: Score
    ) -> list[Scored]:
        """Have some workers score, with these weights in place of the present ones."""
        patches = whole_patches(weights, but=kept.frozen)
        if not self._servers:
            return self._remote.perform(names, Validate(asked, patches))
        self.load(patches)
        found = self._remote.perform(names, Validate(asked, []))
        self.load([Patch(one.name, 0, kept.state[one.name]) for one in patches])
        return found

    def restore(self, kept: Checkpoint) -> None:
        self.load(whole_patches(kept.state, but=kept.frozen))

    def commit(self, kept: Checkpoint) -> Checkpoint:
        exports = [self._exported, *self._remote.perform(self._servers, Export())]
        self._exported = []
        return replace(kept, state=patched(kept.state, itertools.chain(*exports)))

    def average_unseen(self, kept: Checkpoint) -> Checkpoint:
        self.load(patches := unseen_rows(kept.state, self.info.id_tables))
        return replace(kept, state=patched(kept.state, patches))

    def results(
        self, tally: Tally, scored: Tally | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._remote.perform(self._first, Results(tally, scored))[0]
