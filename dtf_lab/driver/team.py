"""The nodes of one attempt at a fit, addressed as one."""

from __future__ import annotations

from typing import Any

from dtf_lab.driver.remote import RemoteJob
from dtf_lab.model.state import FitPlan, Opened, Patch, Round, RoundResult, Tally, Values


class Team:
    def __init__(self, remote: RemoteJob, plan: FitPlan) -> None:
        self._remote = remote
        self._workers = [name for name in remote.nodes if name.startswith("worker/")]
        self._servers = [name for name in remote.nodes if name.startswith("ps/")]
        self._first = self._workers[:1]
        answers: list[Opened] = remote.hand_out(self._workers, "open_trainer", plan)
        self.opened = answers[0]
        if self._servers:
            (shard_plan,) = remote.perform(self._first, "shard_plan")
            answers += remote.perform(self._servers, "open_server", shard_plan)
        places = dict(zip(self._workers + self._servers, answers, strict=True))
        remote.perform(self._workers, "connect", places)

    def initial_state(self) -> Values:
        return self._remote.perform(self._first, "initial_state")[0]

    def load(self, patches: list[Patch]) -> None:
        if patches:
            self._remote.hand_out(self._workers + self._servers, "load", patches)

    def train(self, round_: Round) -> list[RoundResult]:
        return self._remote.perform(self._workers, "train", round_)

    def export(self) -> list[Patch]:
        exports = self._remote.perform(self._servers or self._first, "export")
        return [patch for patches in exports for patch in patches]

    def results(self, tally: Tally) -> dict[str, Any]:
        return self._remote.perform(self._first, "results", tally)[0]

    def validate(self, feed: str) -> tuple[int, dict[str, Any]]:
        tally = sum(self._remote.perform(self._workers, "validate", feed), Tally())
        return tally.rows, self._remote.perform(self._first, "validation_results", tally)[0]
