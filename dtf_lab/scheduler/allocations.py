"""Which job holds which nodes. These are decisions alone: nothing here talks to a process."""

from __future__ import annotations

from collections.abc import Sequence

from dtf_lab.protocol.checks import job_of
from dtf_lab.protocol.errors import ArgumentError, ClusterError, JobCancelled, listing
from dtf_lab.protocol.records import Allocation


class Allocations:
    def __init__(self) -> None:
        self._held: dict[str, Allocation] = {}
        self._kinds: dict[str, str] = {}

    def of(self, job: str) -> Allocation:
        if job not in self._held:
            raise JobCancelled("The job has ended.")
        return self._held[job]

    def holder(self, node: str) -> str | None:
        return next((job for job, held in self._held.items() if node in held.nodes), None)

    def grant(self, job: str, kind: str, groups: Sequence[str], nodes: Sequence[str]) -> None:
        """Give the job every one of `nodes` that goes by one of the job names `groups`."""
        known = list(dict.fromkeys(map(job_of, nodes)))
        if missing := [group for group in groups if group not in known]:
            raise ArgumentError(f"The cluster has no {missing[0]!r} nodes, only {listing(known)}.")
        names = [name for group in dict.fromkeys(groups) for name in nodes if job_of(name) == group]
        for name in names:
            if holder := self.holder(name):
                raise ClusterError(
                    f"{name} is busy with a {self._kinds[holder]} job. Wait for it or cancel it."
                )
        self._held[job], self._kinds[job] = Allocation(tuple(names)), kind

    def free(self, job: str) -> None:
        self._held.pop(job, None)
        self._kinds.pop(job, None)
