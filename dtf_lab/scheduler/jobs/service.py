"""Turn messages about jobs into the state machine's events, and carry out its instructions."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from dataclasses import replace
from typing import Any

from dtf_lab.common.errors import ClusterError, DtfError, JobCancelled, NodeLost
from dtf_lab.common.logs import best_effort
from dtf_lab.protocol import to_scheduler
from dtf_lab.protocol.messages import Attempt, Message, dispatch, handles, receives
from dtf_lab.protocol.records import Allocation
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import JobKind, JobStatus
from dtf_lab.protocol.to_hosts import CallAndReport, End, Pause
from dtf_lab.scheduler.feeds import FeedService
from dtf_lab.scheduler.jobs import events
from dtf_lab.scheduler.jobs.record import JobRecord
from dtf_lab.scheduler.jobs.state_machine import JobStateMachine
from dtf_lab.scheduler.nodes.lifecycle import NodeRecord
from dtf_lab.scheduler.nodes.supervisor import Supervisor

_END_SECONDS, _WATCH_SECONDS = 4.0, 10.0
_ENDED_KEPT, _RUNS_KEPT = 20, 1000


class Jobs:
    def __init__(
        self, supervisor: Supervisor, feeds: FeedService, machine: JobStateMachine
    ) -> None:
        self._supervisor, self._feeds, self.machine = supervisor, feeds, machine
        self.records: dict[str, JobRecord] = {}
        self._begun: Counter[JobKind] = Counter()
        self._leaving: Collection[str] = ()
        self._changed = asyncio.Event()
        self._tasks: dict[asyncio.Task[None], str] = {}  # With the job that each is for.

    def handle(self, event: events.Event) -> None:
        for instruction in self.machine.handle(event):
            dispatch(instruction, self)
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for something that only an event can bring about."""
        while not condition():
            await self._changed.wait()

    def _spawn(self, job: str, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[task := asyncio.create_task(work)] = job
        task.add_done_callback(self._tasks.pop)

    async def _await_instructions(self, *jobs: str) -> None:
        if tasks := [task for task, job in self._tasks.items() if job in jobs]:
            await asyncio.wait(tasks)

    def admit(self, message: Message[Any]) -> None:
        """Refuse a message that belongs to an earlier attempt."""
        attempt: Attempt | None = getattr(message, "attempt", None)
        job = self.machine.jobs.get(attempt.job) if attempt else None
        if job and job.attempt != attempt:
            raise JobCancelled("That attempt at the job has ended.")

    def record(self, job: str) -> JobRecord:
        if job not in self.records:
            raise JobCancelled("The job has ended.")
        return self.records[job]

    def open_record(self, job: str) -> JobRecord:
        if (record := self.record(job)).job.ended:
            raise record.job.error or JobCancelled("The job has ended.")
        return record

    def running(self) -> list[JobRecord]:
        return [record for record in self.records.values() if not record.job.ended]

    def rows_of(self, record: JobRecord) -> int:
        return sum(self._supervisor.nodes[name].report.rows for name in record.job.nodes)

    def note_time(self, record: JobRecord) -> None:
        nodes = map(self._supervisor.nodes.get, Allocation(record.job.nodes).workers)
        if record.shown.epoch:
            record.worker_times.note({node.name: node.report for node in nodes if node})

    def forget(self, jobs: Collection[str]) -> None:
        for job in jobs:
            del self.records[job], self.machine.jobs[job]

    def begin_cluster(self) -> None:
        """Forget the last cluster's jobs, except for its runs, and number runs from 1 again."""
        self.forget([job for job, record in self.records.items() if not record.facts])
        self._begun.clear()

    def offer_nodes(self, leaving: Collection[str] | None = None) -> None:
        """Offer jobs all nodes but the `leaving` ones. With None, those are the same as before."""
        self._leaving = self._leaving if leaving is None else leaving
        names = tuple(name for name in self._supervisor.nodes if name not in self._leaving)
        self.handle(events.NodesOffered(names))

    def interrupt(self, error: DtfError, names: Collection[str] | None) -> None:
        """Report that the work on these nodes is lost. None stands for all nodes."""
        if names is None:
            self._feeds.end_all(error)
            self.handle(events.ProcessesEnded(error))
        else:
            self.handle(events.NodesLost(names, error))

    def _next_name(self, kind: JobKind) -> str:
        """Return the next numbered name, such as "fit-3", that no detached run has."""
        taken = {r.shown.name for r in self.records.values() if r.facts and r.facts.detached}
        self._begun[kind] += 1
        while (name := f"{kind}-{self._begun[kind]}") in taken:
            self._begun[kind] += 1
        return name

    @receives(to_scheduler.BeginJob)
    def begin(self, begin: to_scheduler.BeginJob) -> str:
        self._supervisor.require(begin.cluster)
        self.offer_nodes()
        id, kind, run = begin.attempt.job, begin.request.kind, begin.facts or RunFacts()
        self.handle(
            events.Submitted(id, begin.request, begin.owner.client, run.search, run.resumable)
        )
        for is_run, kept in ((False, _ENDED_KEPT), (True, _RUNS_KEPT)):
            ended = [j for j, r in self.records.items() if bool(r.facts) == is_run and r.job.ended]
            self.forget([job for job in ended[:-kept] if not self.records[job].uncollected])
        numbered = self._next_name(kind) if begin.facts and not run.search else ""
        name, job = run.name or numbered, self.machine.jobs[id]
        shown = JobStatus(
            id, kind, name=name, search=run.search, started=time.time(), owner=begin.owner
        )
        self.records[id] = JobRecord(job, shown, begin.cluster, begin.facts)
        self._supervisor.log("job-started", job=id, kind=kind, nodes=list(job.nodes))
        return name

    @handles(to_scheduler.AwaitNodes)
    async def await_nodes(self, attempt: Attempt) -> Allocation:
        record, machine = self.record(attempt.job), self.machine

        def has_nodes() -> bool:
            return machine.drained and record.job.state not in ("waiting", "draining")

        while record.job.state in ("waiting", "preparing", "draining"):
            await self.until(lambda: machine.attempt_error(attempt) or has_nodes())
            # If the cluster has failed, the job's own error below explains that better.
            with contextlib.suppress(ClusterError):
                await self._supervisor.settled(record.cluster)
            if error := machine.attempt_error(attempt):
                raise error
            self.handle(events.NodesUp(attempt))
        for name in self.open_record(attempt.job).job.nodes:
            node = self._supervisor.nodes[name]
            node.report = replace(node.report, metrics={})
        return Allocation(record.job.nodes)

    @handles(to_scheduler.ReserveNewNodes)
    async def reserve_new_nodes(self, attempt: Attempt) -> Allocation | None:
        record = self.record(attempt.job)
        await self.until(lambda: self.machine.drained)
        await self._supervisor.settled(record.cluster)
        before = record.job.nodes
        self.handle(events.NewNodesWanted(attempt))
        return None if record.job.nodes == before else Allocation(record.job.nodes)

    @handles(to_scheduler.PauseJob)
    def pause(self, attempt: Attempt) -> None:
        self.handle(events.NewNodesReady(attempt))

    @handles(to_scheduler.Fail)
    def fail(self, attempt: Attempt, error: DtfError) -> None:
        self.handle(events.NodeFailed(attempt, error))

    @receives(to_scheduler.UpdateJob)
    def update(self, change: to_scheduler.UpdateJob) -> bool:
        record = self.open_record(change.attempt.job)
        record.update(change)
        self.note_time(record)
        if change.rows is not None:
            record.rows_at_update = None if change.note else self.rows_of(record)
        return record.job.state == "resizing"

    @handles(to_scheduler.AwaitEnd)
    async def await_end(self, job: str) -> DtfError | None:
        watched = self.record(job).job
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: watched.ended), _WATCH_SECONDS)
        return self.machine.attempt_error(watched.attempt) if watched.ended else None

    @handles(to_scheduler.RetryJob)
    def retry(
        self, attempt: Attempt, loss: str | None, groups: tuple[str, ...] = (), workers: int = 0
    ) -> None:
        self.open_record(attempt.job)
        self.handle(events.AttemptEnded(attempt, loss, groups, workers))

    @handles(to_scheduler.LoseAttempt)
    def lose_attempt(self, attempt: Attempt, loss: str) -> None:
        self.handle(events.NodeFailed(attempt, NodeLost(loss)))

    @handles(to_scheduler.FinishJob)
    async def finish(
        self, job: str, error: DtfError | None, pruned: bool = False, driver: int | None = None
    ) -> None:
        self.handle(events.DriverFinished(job, error, pruned, driver))
        await self._await_instructions(job)

    @handles(to_scheduler.CancelJob)
    async def cancel(self, job: str) -> bool:
        was_open = job in self.records and not self.records[job].job.ended
        self.handle(events.Cancelled(job))
        await self._await_instructions(
            job, *(j for j, r in self.records.items() if r.job.search == job)
        )
        return was_open

    @handles(events.NoteRetry)
    def _note_retry(self, job: str, loss: str | None) -> None:
        self.records[job].note_retry(loss)
        self._supervisor.log("job-restarted" if loss else "job-reshaped", job=job, cause=loss or "")

    @handles(events.NoteEnd)
    def _note_end(self, job: str, error: DtfError | None, pruned: bool) -> None:
        self.records[job].note_end(error, pruned)
        self._supervisor.log(f"job-{self.records[job].job.state}", job=job)

    @handles(events.MoveNodes)
    def _move(self, names: list[str]) -> None:
        self._supervisor.move(names)

    @handles(events.ReplaceNodes)
    def _replace(self, names: list[str]) -> None:
        self._supervisor.relaunch([name for name in names if name in self._supervisor.nodes])

    @handles(events.PauseNodes)
    def _pause(self, attempt: Attempt, names: tuple[str, ...]) -> None:
        async def pause(node: NodeRecord) -> None:
            with best_effort("pause a node", DtfError):  # A lost node ends the round too.
                await self._supervisor.ask_node(node, Pause(attempt))

        for name in names:
            self._spawn("", pause(self._supervisor.nodes[name]))

    @receives(events.Drain)
    def _drain(self, drain: events.Drain) -> None:
        self._feeds.leave_job(drain.attempt.job, drain.called, drain.aborted)
        self._spawn(drain.attempt.job, self._end_on_nodes(drain))

    async def _end_on_nodes(self, drain: events.Drain) -> None:
        supervisor, attempt = self._supervisor, drain.attempt
        known = [supervisor.nodes[name] for name in drain.told if name in supervisor.nodes]
        alive = [node for node in known if node.alive]
        answers = await asyncio.gather(
            *(self._end(node, End(attempt, node.name in drain.staying)) for node in alive)
        )
        stuck = [node.name for node, (is_stuck, _) in zip(alive, answers, strict=True) if is_stuck]
        spent = any(spent for _, spent in answers)
        self.handle(events.Drained(attempt, stuck, spent))
        if stuck or spent:
            with best_effort("replace the nodes after a job", ClusterError):
                await supervisor.settled(supervisor.id)

    async def _end(self, node: NodeRecord, order: End) -> tuple[bool, bool]:
        try:
            ending = self._supervisor.call_node(node, CallAndReport(node.name, order))
            return await asyncio.wait_for(ending, _END_SECONDS)
        except (DtfError, TimeoutError):
            return node.alive, False
