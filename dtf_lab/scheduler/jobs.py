"""The scheduler's side of jobs: reserve nodes, relay the client's calls, and clean up."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from dtf_lab.data.messages import FillQueue, FillQueues
from dtf_lab.data.streams import Layout
from dtf_lab.protocol import parcels, rpc
from dtf_lab.protocol.errors import (
    ClusterError,
    DtfError,
    JobCancelled,
    NodeLost,
)
from dtf_lab.protocol.logs import tolerating
from dtf_lab.protocol.messages import Attempt, Attempts, ToNode, handles
from dtf_lab.protocol.parcels import Parcel
from dtf_lab.protocol.records import Allocation, Beat
from dtf_lab.protocol.status import WORKER, JobState, JobStatus
from dtf_lab.protocol.to_hosts import CallAndReport, DoStep, End
from dtf_lab.protocol.to_scheduler import (
    AwaitEnd,
    AwaitNodes,
    BeginJob,
    Fail,
    FinishJob,
    Perform,
    RetryJob,
    UpdateJob,
)
from dtf_lab.protocol.transitions import JOB, JobEvent, Machine
from dtf_lab.scheduler.allocations import Allocations
from dtf_lab.scheduler.feeds import Feeds
from dtf_lab.scheduler.supervisor import NodeRecord, Supervisor

_END_SECONDS = 4.0
_CAUSE_SECONDS = 1.0
_ENDED_KEPT = 20


T = TypeVar("T")


@dataclass
class JobRecord:
    """`error` is what ended the present attempt. `touched` are the nodes that it has called."""

    shown: JobStatus
    attempt: Attempt
    cluster: str
    owner: str
    nodes: tuple[str, ...]
    life: Machine[JobEvent, JobState] = field(default_factory=lambda: Machine(JOB, "running"))
    error: DtfError | None = None
    troubled: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    touched: set[str] = field(default_factory=set)
    rows_then: int | None = None
    cleaning: asyncio.Task[None] | None = None

    @property
    def status(self) -> JobStatus:
        return replace(self.shown, state=self.life.state)

    @property
    def running(self) -> bool:
        return self.life.can("cancel")

    def require_running(self) -> None:
        if not self.running:
            raise self.error or JobCancelled("The job has ended.")

    def trouble(self, error: DtfError) -> None:
        if self.error is None or (
            isinstance(self.error, NodeLost) and not isinstance(error, NodeLost)
        ):
            self.error = error
        self.troubled.set()


class Jobs:
    def __init__(self, supervisor: Supervisor, feeds: Feeds, allocations: Allocations) -> None:
        self._supervisor, self._feeds, self._allocations = supervisor, feeds, allocations
        self.records: dict[str, JobRecord] = {}
        self.attempts = Attempts()

    def _record(self, job: str) -> JobRecord:
        if job not in self.records:
            raise JobCancelled("The job has ended.")
        return self.records[job]

    def interrupt(self, error: DtfError, names: Collection[str] | None) -> None:
        for record in self.records.values():
            if names is None:
                self._finish(record, error)
            elif record.running and set(names) & {*record.nodes, *record.touched}:
                record.trouble(error)
        if names is None:
            self._feeds.end_all(error)

    @handles(BeginJob)
    def begin(
        self, attempt: Attempt, cluster: str, kind: str, owner: str, groups: list[str]
    ) -> None:
        self._supervisor.require(cluster)
        self._allocations.grant(attempt.job, kind, groups, list(self._supervisor.nodes))
        ended = [job for job, record in self.records.items() if not record.running]
        for old in ended[:-_ENDED_KEPT]:
            del self.records[old]
        names = self._allocations.of(attempt.job).nodes
        self.records[attempt.job] = JobRecord(
            JobStatus(attempt.job, kind), attempt, cluster, owner, names
        )
        self._supervisor.log("job-started", job=attempt.job, kind=kind, nodes=list(names))

    @handles(AwaitNodes)
    async def await_nodes(self, attempt: Attempt) -> Allocation:
        record = self._record(attempt.job)
        await asyncio.gather(
            *(asyncio.shield(r.cleaning) for r in self.records.values() if r.cleaning)
        )
        with contextlib.suppress(ClusterError):  # A job that it ended has the better words for it.
            await self._supervisor.settled(record.cluster)
        record.require_running()
        self._supervisor.require(record.cluster)
        # Whatever was lost up to now has been replaced.
        record.error, record.troubled = None, asyncio.Event()
        for name in record.nodes:
            node = self._supervisor.nodes[name]
            node.report = replace(node.report, metrics={})
        return self._allocations.of(attempt.job)

    @handles(Perform)
    async def perform(
        self, attempt: Attempt, names: list[str], parcel: Parcel, own_code: bool = False
    ) -> list[Parcel]:
        """Call the nodes side by side. The first failure, there or elsewhere, ends the wait."""
        record = self._record(attempt.job)
        if record.error:
            raise record.error
        record.touched.update(names)
        spares = {}
        if own_code:
            self._feeds.running.update(dict.fromkeys(names, time.monotonic()))
            known = self._supervisor.addresses(spare=True)
            spares = {name: known[name] for name in record.nodes}
        step = DoStep(attempt, parcel, spares)
        calls = [self._perform(self._supervisor.nodes[name], step, own_code) for name in names]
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

    async def _perform(self, node: NodeRecord, step: DoStep, own_code: bool) -> Parcel:
        result = await self._call(node, step)
        if own_code:
            self._feeds.detach(node.name)
        return result

    async def _call(self, node: NodeRecord, message: ToNode[tuple[T, Beat]]) -> T:
        asking = CallAndReport(node.name, message)
        result, report = await self._supervisor.ask(node.dask_worker, asking)
        if node.spec and report.life == node.spec.life:
            node.report = report
        return result

    @handles(FillQueues)
    async def fill_queues(self, attempt: Attempt, name: str, timeout: float | None) -> Layout:
        workers = [node.name for node in self._supervisor.nodes.values() if node.job == WORKER]
        if not workers:
            raise ClusterError("The cluster has no worker nodes to read the feed.")
        layouts = [await self._feeds.attach(name, worker, timeout) for worker in workers]
        await self.perform(attempt, workers, parcels.pack(FillQueue(name)))
        return layouts[0]

    @handles(Fail)
    def fail(self, attempt: Attempt, error: DtfError) -> None:
        self._record(attempt.job).trouble(error)

    @handles(UpdateJob)
    def update(self, attempt: Attempt, *_: Any, **figures: Any) -> None:
        record = self._record(attempt.job)
        record.require_running()
        changes = {name: value for name, value in figures.items() if value is not None}
        record.shown = replace(record.shown, **changes)
        if "rows" in changes:
            record.rows_then = None if changes.get("note") else self.rows_of(record)

    @handles(AwaitEnd)
    async def await_end(self, job: str) -> DtfError | None:
        record = self._record(job)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(record.ended.wait(), 10)
        return None if record.running else record.error

    def rows_of(self, record: JobRecord) -> int:
        return sum(self._supervisor.nodes[name].report.rows for name in record.nodes)

    @handles(RetryJob)
    async def retry(self, attempt: Attempt, cause: str) -> None:
        record = self._record(attempt.job)
        record.require_running()
        note = "recovering: " + cause.split("\n")[0]
        record.shown = replace(record.shown, restarts=record.shown.restarts + 1, note=note)
        record.rows_then = None
        record.trouble(NodeLost(cause))
        self.attempts.close(attempt)
        record.attempt = attempt.next()
        self._supervisor.log("job-restarted", job=attempt.job, cause=cause)
        await self._clean(attempt, record)

    def _finish(self, record: JobRecord, error: DtfError | None) -> None:
        cancelled = isinstance(error, JobCancelled)
        if not record.life.move("cancel" if cancelled else "fail" if error else "finish"):
            return
        record.shown = replace(record.shown, note="", error=str(error or "")[:4000])
        record.error = None
        record.trouble(error or JobCancelled("The job has ended."))
        record.ended.set()
        self._allocations.free(record.attempt.job)
        self._supervisor.log(f"job-{record.life.state}", job=record.attempt.job)
        record.cleaning = asyncio.create_task(self._clean(record.attempt, record))

    @handles(FinishJob)
    async def finish(self, job: str, error: DtfError | None) -> None:
        if record := self.records.get(job):
            self._finish(record, error)
            if record.cleaning:
                await asyncio.shield(record.cleaning)

    async def _clean(self, attempt: Attempt, record: JobRecord) -> None:
        supervisor = self._supervisor
        self._feeds.end_all(JobCancelled("The job has ended."), lambda one: one.job == attempt.job)
        touched, record.touched = record.touched, set()
        if record.life.state in ("failed", "cancelled"):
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
        answers = await asyncio.gather(*(self._end(attempt, node) for node in alive))
        stuck = [node.name for node, (is_stuck, _) in zip(alive, answers, strict=True) if is_stuck]
        if any(spent for _, spent in answers):
            busy = {
                n
                for r in self.records.values()
                if r.running and r is not record
                for n in r.nodes
                if r.touched
            }
            stuck += [name for name in supervisor.nodes if name not in busy]
        if stuck:
            # Python cannot stop a thread, so code that will not end is ended with its process.
            supervisor.relaunch(stuck)
            if not record.running:
                with tolerating("replace the nodes after a job", ClusterError):
                    await supervisor.settled(supervisor.id)

    async def _end(self, attempt: Attempt, node: NodeRecord) -> tuple[bool, bool]:
        try:
            return await asyncio.wait_for(self._call(node, End(attempt)), _END_SECONDS)
        except (DtfError, TimeoutError):
            return node.state in ("running", "unresponsive"), False
