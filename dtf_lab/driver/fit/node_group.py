"""The nodes of one attempt at a fit, addressed as one."""

from __future__ import annotations

from typing import Any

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
    Train,
)
from dtf_lab.model.training.state import FitPlan, Patch, Round, RoundResult, Tally, Values


class NodeGroup:
    def __init__(self, remote: RemoteJob, plan: FitPlan) -> None:
        self._remote = remote
        self._workers, self._servers = remote.allocation.workers, remote.allocation.servers
        self._first = self._workers[:1]
        answers = remote.hand_out(self._workers, OpenTrainer(plan))
        self.opened = answers[0]
        if self._servers:
            (shard_plan,) = remote.perform(self._first, PlanShards())
            answers += remote.perform(self._servers, OpenServer(shard_plan))
        places = dict(zip(self._workers + self._servers, answers, strict=True))
        remote.perform(self._workers, Connect(places))
        self._blank = [name for name, opened in places.items() if not opened.loaded]

    def initial_state(self) -> Values:
        return self._remote.perform(self._first, InitialState())[0]

    def restore(self, state: Values) -> None:
        """Nodes that have stayed through a change of size hold it already."""
        if self._blank:
            patches = [Patch(index, 0, value) for index, value in enumerate(state)]
            self._remote.hand_out(self._blank, Load(patches))

    def load(self, patches: list[Patch]) -> None:
        if patches:
            self._remote.hand_out(self._workers + self._servers, Load(patches))

    def train(self, round_: Round) -> list[RoundResult]:
        return self._remote.perform(self._workers, Train(round_))

    def export(self) -> list[Patch]:
        exports = self._remote.perform(self._servers or self._first, Export())
        return [patch for patches in exports for patch in patches]

    def results(self, tally: Tally) -> dict[str, Any]:
        return self._remote.perform(self._first, Results(tally))[0]
