"""The scheduler's side of jobs: reserve nodes, relay the client's calls, and clean up."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from dtf_lab.protocol import parcels, rpc
from dtf_lab.protocol.errors import (
    ArgumentError,
    ClusterError,
    DtfError,
    JobCancelled,
    NodeLost,
    listing,
)
from dtf_lab.protocol.parcels import Parcel
from dtf_lab.protocol.records import Layout
from dtf_lab.protocol.rpc import exposed
from dtf_lab.protocol.status import WORKER, JobStatus
from dtf_lab.scheduler.feeds import Feeds
from dtf_lab.scheduler.supervisor import NodeRecord, Supervisor

_END_SECONDS = 4.0
_CAUSE_SECONDS = 1.0
_ENDED_KEPT = 20


@dataclass
class JobRecord:
    """`error` is what ended the present attempt. `touched` are the nodes that it has called."""

    status: JobStatus
    owner: str
    nodes: list[str]
    error: DtfError | None = None
    troubled: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    touched: set[str] = field(default_factory=set)
    rows_then: int | None = None
    cleaning: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return self.status.state == "running"

    def trouble(self, error: DtfError) -> None:
        if self.error is None or (
            isinstance(self.error, NodeLost) and not isinstance(error, NodeLost)
        ):
            self.error = error
        self.troubled.set()


class Jobs:
    def __init__(self, supervisor: Supervisor, feeds: Feeds) -> None:
        self._supervisor, self._feeds = supervisor, feeds
        self.records: dict[str, JobRecord] = {}

    def _record(self, job: str) -> JobRecord:
        if job not in self.records:
            raise JobCancelled("The job has ended.")
        return self.records[job]

    def interrupt(self, error: DtfError, names: Collection[str] | None) -> None:
        for record in self.records.values():
            if record.running and names is None:
                self._finish(record, error)
            elif record.running and names and set(names) & {*record.nodes, *record.touched}:
                record.trouble(error)
        if names is None:
            self._feeds.end_all(error)

    @exposed
    async def begin_job(
        self, cluster: str, kind: str, owner: str, jobs: list[str]
    ) -> tuple[str, list[str]]:
        """Reserve all nodes under these job names; return the job's id and their names."""
        self._supervisor.require(cluster)
        await asyncio.gather(
            *(asyncio.shield(r.cleaning) for r in self.records.values() if r.cleaning)
        )
        await self._supervisor.settled(cluster)
        nodes = self._supervisor.nodes.values()
        known = list(dict.fromkeys(node.job for node in nodes))
        if missing := [job for job in jobs if job not in known]:
            raise ArgumentError(f"The cluster has no {missing[0]!r} nodes, only {listing(known)}.")
        names = [node.name for job in dict.fromkeys(jobs) for node in nodes if node.job == job]
        for record in self.records.values():
            if record.running and (busy := [name for name in names if name in record.nodes]):
                raise ClusterError(
                    f"{busy[0]} is busy with a {record.status.kind} job. Wait for it or cancel it."
                )
        for old in [job for job, record in self.records.items() if not record.running][
            :-_ENDED_KEPT
        ]:
            del self.records[old]
        status = JobStatus(uuid.uuid4().hex, kind)
        self.records[status.id] = JobRecord(status, owner, names)
        for name in names:
            node = self._supervisor.nodes[name]
            node.report = replace(node.report, metrics={})
        return status.id, names

    @exposed
    async def perform(
        self, job: str, names: list[str], method: str, parcel: Parcel
    ) -> list[Parcel]:
        """Call the nodes side by side. The first failure, there or elsewhere, ends the wait."""
        record = self._record(job)
        if record.error:
            raise record.error
        record.touched.update(names)
        if method == "run":
            self._feeds.running.update(dict.fromkeys(names, time.monotonic()))
        calls = [self._perform(job, self._supervisor.nodes[name], method, parcel) for name in names]
        working = asyncio.ensure_future(rpc.all_or_first_error(list(calls)))
        troubled = asyncio.ensure_future(record.troubled.wait())
        try:
            await asyncio.wait([working, troubled], return_when=asyncio.FIRST_COMPLETED)
            if working.done() and isinstance(working.exception(), NodeLost):
                # A broken connection is only a symptom; the supervisor is about to know the cause.
                await asyncio.wait([troubled], timeout=_CAUSE_SECONDS)
            if record.error:
                raise record.error
            return working.result()
        finally:
            working.cancel()
            troubled.cancel()

    async def _perform(self, job: str, node: NodeRecord, method: str, parcel: Parcel) -> Parcel:
        spares = {}
        if method == "run":
            known = self._supervisor.addresses(spare=True)
            spares = {name: known[name] for name in self.records[job].nodes}
        result: Parcel = await self._call(node, "perform", job, method, parcel, spares)
        if method == "run":
            self._feeds.detach(node.name)
        return result

    async def _call(self, node: NodeRecord, method: str, *args: Any) -> Any:
        ask = self._supervisor.ask
        result, report = await ask(node.dask_worker, "call_and_report", node.name, method, *args)
        if node.spec and report.life == node.spec.life:
            node.report = report
        return result

    @exposed
    async def fill_queues(self, name: str, job: str, timeout: float | None) -> Layout:
        """Have every worker put its share of a feed in a queue on its server."""
        workers = [node.name for node in self._supervisor.nodes.values() if node.job == WORKER]
        if not workers:
            raise ClusterError("The cluster has no worker nodes to read the feed.")
        layouts = [await self._feeds.attach(name, worker, job, timeout) for worker in workers]
        await self.perform(job, workers, "fill_queue", parcels.pack((name,)))
        return layouts[0]

    @exposed
    def fail(self, job: str, error: DtfError) -> None:
        self._record(job).trouble(error)

    @exposed
    def update_job(self, job: str, changes: dict[str, Any]) -> None:
        record = self._record(job)
        if not record.running:
            raise record.error or JobCancelled("The job has ended.")
        record.status = replace(record.status, **changes)
        if "rows" in changes:
            record.rows_then = None if changes.get("note") else self.rows_of(record)

    @exposed
    async def ending(self, job: str) -> DtfError | None:
        """Wait a moment for the job to end; return what ended it, if it has."""
        record = self._record(job)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(record.ended.wait(), 10)
        return None if record.running else record.error

    def rows_of(self, record: JobRecord) -> int:
        return sum(self._supervisor.nodes[name].report.rows for name in record.nodes)

    @exposed
    async def retry_job(self, cluster: str, job: str, cause: str) -> None:
        """Clear away a failed attempt, and wait until the cluster is whole again."""
        record = self._record(job)
        note = "recovering: " + cause.split("\n")[0]
        record.status = replace(record.status, restarts=record.status.restarts + 1, note=note)
        record.rows_then = None
        record.trouble(NodeLost(cause))
        await self._clean(job, record)
        with contextlib.suppress(ClusterError):
            await self._supervisor.settled(cluster)
        if not record.running:
            raise record.error or JobCancelled("The job has ended.")
        self._supervisor.require(cluster)
        record.error, record.troubled = None, asyncio.Event()

    def _finish(self, record: JobRecord, error: DtfError | None) -> None:
        state: Any = (
            "cancelled" if isinstance(error, JobCancelled) else "failed" if error else "finished"
        )
        record.status = replace(record.status, state=state, note="", error=str(error or "")[:4000])
        record.error = None
        record.trouble(error or JobCancelled("The job has ended."))
        record.ended.set()
        record.cleaning = asyncio.create_task(self._clean(record.status.id, record))

    @exposed
    async def finish_job(self, job: str, error: DtfError | None) -> bool:
        """End a job; return whether it was still running."""
        record = self.records.get(job)
        if record is None:
            return False
        if was_running := record.running:
            self._finish(record, error)
        if record.cleaning:
            await asyncio.shield(record.cleaning)
        return was_running

    async def _clean(self, job: str, record: JobRecord) -> None:
        supervisor = self._supervisor
        self._feeds.end_all(JobCancelled("The job has ended."), lambda ledger: ledger.job == job)
        touched, record.touched = record.touched, set()
        if record.status.state == "failed" or record.status.state == "cancelled":
            ended = JobCancelled("The job that read this feed has ended.")
            self._feeds.end_all(
                ended, lambda ledger: bool(ledger.consumers and ledger.consumers <= touched)
            )
        for name in touched:
            self._feeds.detach(name)
        if supervisor.state not in ("running", "recovering"):
            return
        alive = [
            n
            for name in touched
            if (n := supervisor.nodes[name]).state in ("running", "unresponsive")
        ]
        answers = await asyncio.gather(*(self._end(job, node) for node in alive))
        stuck = [node.name for node, (is_stuck, _) in zip(alive, answers, strict=True) if is_stuck]
        if any(spent for _, spent in answers):
            busy = {
                n for r in self.records.values() if r.running and r is not record for n in r.nodes
            }
            stuck += [name for name in supervisor.nodes if name not in busy]
        if stuck:
            # Python cannot stop a thread, so code that will not end is ended with its process.
            supervisor.relaunch(stuck)
            if not record.running:
                with contextlib.suppress(ClusterError):
                    await supervisor.settled(supervisor.id)

    async def _end(self, job: str, node: NodeRecord) -> tuple[bool, bool]:
        try:
            return await asyncio.wait_for(self._call(node, "end", job), _END_SECONDS)
        except (DtfError, TimeoutError):
            return node.state in ("running", "unresponsive"), False
