"""The scheduler's side of jobs: reserve nodes, relay the client's calls, and clean up."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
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
from dtf_lab.protocol.records import Allocation, Beat, Wish
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import WORKER, JobStatus
from dtf_lab.protocol.to_hosts import CallAndReport, DoStep, End, Pause
from dtf_lab.protocol.to_scheduler import (
    AwaitEnd,
    AwaitNodes,
    BeginJob,
    CancelJob,
    Fail,
    FinishJob,
    Invite,
    PauseJob,
    Perform,
    RetryJob,
    UpdateJob,
)
from dtf_lab.scheduler.allocations import Allocations
from dtf_lab.scheduler.feeds import Feeds
from dtf_lab.scheduler.job_record import JobRecord
from dtf_lab.scheduler.node_record import NodeRecord
from dtf_lab.scheduler.supervisor import Supervisor

_END_SECONDS = 4.0
_CAUSE_SECONDS = 1.0
_ENDED_KEPT, _RUNS_KEPT = 20, 1000


T = TypeVar("T")


class Jobs:
    def __init__(self, supervisor: Supervisor, feeds: Feeds, allocations: Allocations) -> None:
        self._supervisor, self._feeds, self._allocations = supervisor, feeds, allocations
        self.records: dict[str, JobRecord] = {}
        self.attempts = Attempts()
        self.begun: Counter[str] = Counter()

    def record(self, job: str) -> JobRecord:
        if job not in self.records:
            raise JobCancelled("The job has ended.")
        return self.records[job]

    def interrupt(self, error: DtfError, names: Collection[str] | None) -> None:
        for record in self.running():
            if names is None:
                self._finish(record, error)
            elif set(names) & {*record.nodes, *record.touched}:
                record.trouble(error)
        if names is None:
            self._feeds.end_all(error)

    def running(self) -> list[JobRecord]:
        return [record for record in self.records.values() if record.running]

    def _forget_old(self) -> None:
        for is_run, kept in ((False, _ENDED_KEPT), (True, _RUNS_KEPT)):
            alike = [
                job for job, r in self.records.items() if bool(r.facts) == is_run and not r.running
            ]
            for old in alike[:-kept]:
                del self.records[old]

    @handles(BeginJob)
    def begin(
        self, attempt: Attempt, cluster: str, owner: str, wish: Wish, facts: RunFacts | None = None
    ) -> str:
        self._supervisor.require(cluster)
        name, search = (facts.name, facts.search) if facts else ("", "")
        if search:
            self.record(search).require_running()
        self._allocations.request(attempt.job, wish, self._supervisor.on_offer())
        self._forget_old()
        if facts and not search:
            self.begun[wish.kind] += 1
            name = name or f"{wish.kind}-{self.begun[wish.kind]}"
        shown = JobStatus(attempt.job, wish.kind, name=name, search=search, started=time.time())
        self.records[attempt.job] = record = JobRecord(shown, attempt, cluster, owner, facts)
        self._follow_allocations()
        self._supervisor.log(
            "job-started", job=attempt.job, kind=wish.kind, nodes=list(record.nodes)
        )
        return name

    def _follow_allocations(self) -> None:
        for record in self.running():
            held = self._allocations.granted(record.attempt.job)
            record.nodes = held.nodes if held else ()
            record.life.move("grant" if held else "wait")
            (record.granted.set if held else record.granted.clear)()

    async def reallocate(self) -> None:
        """After nodes have come, or been told to go."""
        nodes = self._supervisor.on_offer()
        self._allocations.advance(nodes)
        self._follow_allocations()
        for record in self.running():
            if record.shown.kind == "fit" and self._allocations.is_outdated(
                record.attempt.job, nodes
            ):
                await self.reshape(record.attempt)

    @handles(PauseJob)
    async def reshape(self, attempt: Attempt) -> None:
        """Have a fit keep its state at the next step, and hear that its allocation is to change."""
        record = self.record(attempt.job)
        record.reshaping = True
        nodes = [self._supervisor.nodes[name] for name in record.nodes]
        asking = [self._supervisor.ask_node(node, Pause(attempt)) for node in nodes]
        await asyncio.gather(*asking, return_exceptions=True)  # A lost node ends the round too.

    @handles(Invite)
    async def invite(self, attempt: Attempt) -> Allocation | None:
        await self._supervisor.settled(self.record(attempt.job).cluster)
        nodes = self._supervisor.on_offer()
        if not (self.attempts.is_open(attempt) and self._allocations.extend(attempt.job, nodes)):
            return None
        self._follow_allocations()
        return self._allocations.of(attempt.job)

    async def cleaned(self) -> None:
        waited = [r.cleaning for r in self.records.values() if r.cleaning and not r.cleaning.done()]
        await asyncio.gather(*map(asyncio.shield, waited))

    @handles(AwaitNodes)
    async def await_nodes(self, attempt: Attempt) -> Allocation:
        record = self.record(attempt.job)
        await record.granted.wait()
        await self.cleaned()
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
        record = self.record(attempt.job)
        if record.error:
            raise record.error
        record.touched.update(names)
        spares = {}
        if own_code:
            self._feeds.running.update(dict.fromkeys(names, time.monotonic()))
            known = self._supervisor.addresses(spare=True)
            spares = {name: known[name] for name in record.nodes}
        nodes, hosts = self._supervisor.nodes, self._supervisor.hosts_among({*record.nodes, *names})
        calls = [
            self._perform(nodes[name], DoStep(attempt, parcel, hosts[name], spares), own_code)
            for name in names
        ]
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
            # Unread, a late error would be logged by asyncio.
            working.add_done_callback(lambda done: done.cancelled() or done.exception())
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
        self.record(attempt.job).trouble(error)

    @handles(UpdateJob)
    def update(self, attempt: Attempt, *_: Any, **figures: Any) -> bool:
        record = self.record(attempt.job)
        record.require_running()
        changes = {name: value for name, value in figures.items() if value is not None}
        record.shown = replace(record.shown, **changes)
        if "rows" in changes:
            record.rows_then = None if changes.get("note") else self.rows_of(record)
        if record.shown.epoch and record.paced_from is None:
            record.paced_from = time.time(), record.shown.progress
        return record.reshaping

    @handles(AwaitEnd)
    async def await_end(self, job: str) -> DtfError | None:
        record = self.record(job)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(record.ended.wait(), 10)
        return None if record.running else record.error

    def rows_of(self, record: JobRecord) -> int:
        return sum(self._supervisor.nodes[name].report.rows for name in record.nodes)

    @handles(RetryJob)
    async def retry(self, attempt: Attempt, cause: str) -> None:
        record = self.record(attempt.job)
        record.require_running()
        note = "recovering: " + cause.split("\n")[0] if cause else "changing its nodes"
        record.shown = replace(
            record.shown, restarts=record.shown.restarts + bool(cause), note=note
        )
        record.rows_then = None
        record.trouble(NodeLost(cause))
        self.attempts.close(attempt)
        record.attempt = attempt.next()
        self._supervisor.log(
            "job-restarted" if cause else "job-reshaped", job=attempt.job, cause=cause
        )
        upcoming = self._allocations.upcoming(attempt.job, self._supervisor.on_offer())
        await self._clean(attempt, record, () if cause else {*upcoming.nodes} - record.moves)
        self._supervisor.move(
            [n for n in record.moves if self._allocations.holders(n) == [attempt.job]]
        )
        record.reshaping, record.moves, record.paced_from = False, set(), None
        self._allocations.renew(attempt.job, self._supervisor.on_offer())
        self._follow_allocations()

    def _finish(self, record: JobRecord, error: DtfError | None, note: str = "") -> None:
        if not record.end(error, note):
            return
        job = record.attempt.job
        self._allocations.free(job, self._supervisor.on_offer())
        self._supervisor.log(f"job-{record.life.state}", job=job)
        record.cleaning = asyncio.create_task(self._clean(record.attempt, record))
        for trial in (other for other in self.running() if other.shown.search == job):
            self._finish(trial, JobCancelled("Its search has ended."))
        self._follow_allocations()

    @handles(FinishJob)
    async def finish(
        self, job: str, error: DtfError | None, note: str = "", driver: int | None = None
    ) -> None:
        """For a job whose driver has said its last."""
        if (record := self.records.get(job)) and record.heeds(driver):
            record.attended = False
            self._finish(record, error, note)
            if record.cleaning:
                await asyncio.shield(record.cleaning)

    @handles(CancelJob)
    async def cancel(self, job: str) -> bool:
        if (record := self.records.get(job)) is None or not record.running:
            return False
        self._finish(record, JobCancelled("The job was cancelled."))
        await self.cleaned()
        return True

    async def _clean(
        self, attempt: Attempt, record: JobRecord, staying: Collection[str] = ()
    ) -> None:
        supervisor = self._supervisor
        self._feeds.end_all(JobCancelled("The job has ended."), lambda one: one.job == attempt.job)
        touched, record.touched = record.touched, set()
        told = touched | record.keeping
        record.keeping = told & {*staying}
        if record.life.state in ("failed", "cancelled"):
            ended = JobCancelled("The job that read this feed has ended.")
            self._feeds.end_all(
                ended, lambda ledger: bool(ledger.consumers and ledger.consumers <= touched)
            )
        for name in touched:
            self._feeds.detach(name)
        if supervisor.state not in ("running", "recovering"):
            return
        known = [supervisor.nodes[name] for name in told if name in supervisor.nodes]
        alive = [node for node in known if node.state in ("running", "unresponsive")]
        answers = await asyncio.gather(
            *(self._end(node, End(attempt, node.name in staying)) for node in alive)
        )
        stuck = [node.name for node, (is_stuck, _) in zip(alive, answers, strict=True) if is_stuck]
        if any(spent for _, spent in answers):
            busy = {n for r in self.running() if r is not record and r.touched for n in r.nodes}
            stuck += [name for name in supervisor.nodes if name not in busy]
        if stuck:
            # Python cannot stop a thread, so code that will not end is ended with its process.
            shared = NodeLost("A node was replaced, since another job's code would not end.")
            for other in self.running():
                if other is not record and other.touched & {*stuck}:
                    other.trouble(shared)
            supervisor.relaunch(stuck)
            if not record.running:
                with tolerating("replace the nodes after a job", ClusterError):
                    await supervisor.settled(supervisor.id)

    async def _end(self, node: NodeRecord, order: End) -> tuple[bool, bool]:
        try:
            return await asyncio.wait_for(self._call(node, order), _END_SECONDS)
        except (DtfError, TimeoutError):
            return node.state in ("running", "unresponsive"), False
