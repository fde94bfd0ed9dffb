"""Which job holds which nodes. These are decisions alone: nothing here talks to a process."""

from __future__ import annotations

from collections.abc import Sequence

from dtf_lab.protocol.checks import job_of
from dtf_lab.protocol.errors import ArgumentError, ClusterError, JobCancelled, listing
from dtf_lab.protocol.records import Allocation, Wish
from dtf_lab.protocol.status import PS


class Allocations:
    """Workers are held by one job each. Fits share the ps nodes, each with weights of its own.

    Wherever `nodes` are passed, they are all those that may be handed out.
    """

    def __init__(self) -> None:
        self._held: dict[str, Allocation] = {}
        self._wishes: dict[str, Wish] = {}  # In the order of asking, which is that of serving.

    def of(self, job: str) -> Allocation:
        if job not in self._held:
            raise JobCancelled("The job has ended.")
        return self._held[job]

    def granted(self, job: str) -> Allocation | None:
        return self._held.get(job)

    def holders(self, node: str) -> list[str]:
        return [job for job, held in self._held.items() if node in held.nodes]

    def kind(self, job: str) -> str:
        return self._wishes[job].kind

    def _rival(self, job: str, wish: Wish, node: str) -> str | None:
        shares = job_of(node) == PS and wish.kind == "fit"
        others = [other for other in self.holders(node) if other != job]
        return next((o for o in others if not (shares and self.kind(o) == "fit")), None)

    def _choose(self, job: str, wish: Wish, nodes: Sequence[str]) -> Allocation | None:
        wanted = [
            name for group in dict.fromkeys(wish.groups) for name in nodes if job_of(name) == group
        ]
        free = [name for name in wanted if not self._rival(job, wish, name)]
        if wish.workers:
            count = min(wish.workers, len(Allocation(tuple(wanted)).workers))
            workers = sorted(
                Allocation(tuple(free)).workers, key=lambda n: job not in self.holders(n)
            )
            if len(workers) < count:
                return None
            free = [name for name in free if name not in workers[count:]]
        return Allocation(tuple(free)) if {*map(job_of, free)} == {*wish.groups} else None

    def request(self, job: str, wish: Wish, nodes: Sequence[str]) -> None:
        """A job that names its number of workers may wait. `evaluate` takes those that are free."""
        known = list(dict.fromkeys(map(job_of, nodes)))
        if missing := [group for group in wish.groups if group not in known]:
            raise ArgumentError(f"The cluster has no {missing[0]!r} nodes, only {listing(known)}.")
        if wish.workers and wish.workers > (total := len(Allocation(tuple(nodes)).workers)):
            raise ArgumentError(f"workers={wish.workers} is more than the cluster's {total}.")
        chosen = None if wish.workers else self._choose(job, wish, nodes)
        if not wish.workers and not (chosen and wish.kind == "evaluate"):
            for name in (name for name in nodes if job_of(name) in wish.groups):
                if rival := self._rival(job, wish, name):
                    hint = " With workers=n, a fit waits its turn." * (wish.kind == "fit")
                    raise ClusterError(
                        f"{name} is busy with a {self.kind(rival)} job. Wait for it or cancel "
                        f"it.{hint}"
                    )
        self._wishes[job] = wish
        if chosen:
            self._held[job] = chosen
        self.advance(nodes)

    def advance(self, nodes: Sequence[str]) -> None:
        """Serve the waiting jobs in order. None overtakes, so a large one is not starved."""
        for job, wish in self._wishes.items():
            if job not in self._held:
                if (chosen := self._choose(job, wish, nodes)) is None:
                    return
                self._held[job] = chosen

    def upcoming(self, job: str, nodes: Sequence[str]) -> Allocation:
        """What the job would hold if it were renewed now."""
        return self._choose(job, self._wishes[job], nodes) or Allocation()

    def is_outdated(self, job: str, nodes: Sequence[str]) -> bool:
        return job in self._held and self.upcoming(job, nodes) != self._held[job]

    def extend(self, job: str, nodes: Sequence[str]) -> bool:
        """Take up new nodes within an attempt, if there are some and none must be given up."""
        held, chosen = self.of(job), self.upcoming(job, nodes)
        if grows := {*chosen.nodes} > {*held.nodes}:
            self._held[job] = chosen
        return grows

    def renew(self, job: str, nodes: Sequence[str]) -> None:
        """Between two attempts: give up nodes that must go, and take up new ones."""
        if job in self._held:
            if chosen := self._choose(job, self._wishes[job], nodes):
                self._held[job] = chosen
            else:
                del self._held[job]
        self.advance(nodes)

    def free(self, job: str, nodes: Sequence[str]) -> None:
        self._held.pop(job, None)
        self._wishes.pop(job, None)
        self.advance(nodes)
