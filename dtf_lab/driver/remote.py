"""A job on the scheduler, as its driver sees it."""

from __future__ import annotations

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar, cast

from dtf_lab.common import pickling
from dtf_lab.common.errors import ClusterError, DtfError, JobCancelled
from dtf_lab.common.logs import best_effort
from dtf_lab.common.options import settings
from dtf_lab.common.pickling import Pickled
from dtf_lab.data.feed.row_order import Position
from dtf_lab.data.feed.view import View
from dtf_lab.data.tables.messages import TableUsage
from dtf_lab.driver.feed.producer import Producer
from dtf_lab.driver.journal import Journal
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.protocol import to_scheduler
from dtf_lab.protocol.messages import Attempt, Step
from dtf_lab.protocol.records import LARGE_PAYLOAD_BYTES, Allocation, NodeRequest, PayloadRef
from dtf_lab.protocol.runs import KeepModel, RunFacts, TakeOver
from dtf_lab.protocol.to_hosts import Collect, Deliver

_SENT_BYTES = 512 * 2**20
_MOST_RELAYED = 8  # Nodes beyond this many do not count towards a message's size.
_SHOW_SECONDS = 0.25


T = TypeVar("T")


class RemoteJob:
    """A context manager that begins a job, holds its nodes, and reports how it ended."""

    def __init__(self, link: Link, request: NodeRequest, facts: RunFacts | None = None) -> None:
        self.link, self._request, self.facts = link, request, facts
        self.name = ""
        self.pruned = False  # A trial's driver sets this when its search ends it early.
        self.journal = Journal(link, facts) if facts else None
        self.attempt = Attempt(uuid.uuid4().hex)
        self.allocation = Allocation()
        self.stop, self.begun = threading.Event(), threading.Event()
        self._ended_by: DtfError | None = None
        self._background: list[tuple[threading.Event, threading.Thread]] = []
        self._feed_error: BaseException | None = None
        self._finished, self._shown_at = threading.Event(), 0.0
        self._driver: int | None = None  # The attempt at which this one took over.

    def begin(self) -> None:
        link = self.link
        self.name = link.call(
            to_scheduler.BeginJob(self.attempt, link.cluster, link.owner, self._request, self.facts)
        )
        self.begun.set()

    def take_over(self, job: str, name: str) -> None:
        """Become the driver of a job that another process has begun."""
        self.attempt, self.name = self.link.long_call(TakeOver(job)), name
        self._driver = self.attempt.number
        self.begun.set()

    def __enter__(self) -> RemoteJob:
        link = self.link
        if not self.begun.is_set():
            self.begin()
        try:
            if self.journal:
                self.journal.begin(self.attempt.job)
            threading.Thread(target=self._watch, name="dtf-watch", daemon=True).start()
            self.allocation = link.long_call(to_scheduler.AwaitNodes(self.attempt), self.stop)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def retry(self, loss: str | None, groups: tuple[str, ...] = (), workers: int = 0) -> None:
        """End this attempt, and wait until the next one can begin."""
        for stop, _ in self._background:
            stop.set()
        # This also answers the calls that those threads are waiting for.
        self.link.long_call(to_scheduler.RetryJob(self.attempt, loss, groups, workers), self.stop)
        self.stop_feeding()
        self.attempt = self.attempt.next()
        self.allocation = self.link.long_call(to_scheduler.AwaitNodes(self.attempt), self.stop)

    def _watch(self) -> None:
        """Notice a cancellation from elsewhere, even while the driver waits for something else."""
        while not self._finished.is_set():
            try:
                self._ended_by = self.link.long_call(
                    to_scheduler.AwaitEnd(self.attempt.job), self._finished
                )
            except DtfError as error:
                self._ended_by = None if self._finished.is_set() else error
            if self._ended_by and not self._finished.is_set():
                return self.stop.set()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._finished.set()
        instead: BaseException | None = self._ended_by if isinstance(error, JobCancelled) else None
        if isinstance(error, DtfError) and type(error) is type(self._feed_error):
            instead = self._feed_error  # The nodes have passed on a copy, without its traceback.
        reported = None
        if isinstance(error, DtfError):
            reported = type(error)(str(error))
        elif error is not None:
            reported = DtfError(f"{type(error).__name__}: {error}")
        # A detached driver that was cut off leaves the job to the one that follows it.
        if not (error and self._driver is not None and self.link.broken):
            with best_effort("report the end of a job", DtfError):
                self.link.long_call(
                    to_scheduler.FinishJob(self.attempt.job, reported, self.pruned, self._driver)
                )
        self.stop_feeding()
        if self.journal:
            self.journal.end()
        if instead is not None and instead is not error:
            raise instead from instead.__cause__

    def keep(self, outcome: Outcome | None) -> None:
        """Leave the model with the scheduler, where any client finds it."""
        facts = self.facts
        if outcome and facts and (facts.detached or outcome.nbytes <= facts.kept_bytes):
            tolerated = ClusterError if facts.detached else DtfError
            with best_effort("leave the model with the scheduler", tolerated):
                holding = TableUsage.of(outcome.tables)
                self.link.long_call(
                    KeepModel(self.attempt.job, pickling.pack(outcome), self._driver, holding)
                )

    def perform_packed(
        self, nodes: Sequence[str], pickled: Pickled, own_code: bool = False
    ) -> list[Any]:
        link, step = self.link, cast(Pickled | PayloadRef, pickled)
        if len(pickled) * min(len(nodes), _MOST_RELAYED) >= LARGE_PAYLOAD_BYTES:
            homes, step = link.call(to_scheduler.FindHomes()), PayloadRef(uuid.uuid4().hex)
            counts = list(Counter(homes[name] for name in nodes).items())
            at_once = max(_SENT_BYTES // len(pickled), 1)
            for start in range(0, len(counts), at_once):
                turn = counts[start : start + at_once]
                link.call_agents(
                    [(at, Deliver(self.attempt, step.id, pickled, n)) for at, n in turn], self.stop
                )
        answers = link.long_call(
            to_scheduler.Perform(self.attempt, list(nodes), step, own_code), self.stop
        )
        waiting = [(one.holder, Collect(one.id)) for one in answers if isinstance(one, PayloadRef)]
        collected = iter(link.call_agents(waiting, self.stop) if waiting else ())
        return [
            pickling.unpack(next(collected) if isinstance(one, PayloadRef) else one)
            for one in answers
        ]

    def perform(self, nodes: Sequence[str], step: Step[T]) -> list[T]:
        """Have nodes do a step. Large data, such as weights, bypasses the scheduler."""
        return self.perform_packed(nodes, pickling.pack(step)) if nodes else []

    @property
    def record(self) -> dict[str, Any]:
        """The run's record as a model keeps it: without the history, which the model has itself."""
        found = {**self.journal.record, **self.journal.about} if self.journal else {}
        left_out = "history", "metrics", "kept_epoch", "writer"
        return {key: value for key, value in found.items() if key not in left_out}

    def show_reading(self, doing: str, done: int, partitions: int) -> None:
        """Tell the views how far a pass over the data has come."""
        if not done or time.monotonic() > self._shown_at + _SHOW_SECONDS:
            self._shown_at = time.monotonic()
            detail, share = f"{done:,} of {partitions:,} partitions", done / partitions
            self.link.call(
                to_scheduler.UpdateJob(self.attempt, doing, detail=detail, read_share=share)
            )

    def producer(self, purpose: str, broadcast: bool = False, divided: bool = False) -> Producer:
        name = f"{purpose}-{self.attempt.job[:8]}"
        return Producer(self.link, name, self.attempt, broadcast, divided)

    def feed(
        self,
        producer: Producer,
        view: View,
        start: Position,
        epochs: int,
        flexible: bool = False,
    ) -> None:
        """Produce rows in the background. A failure reaches the driver through the nodes."""

        def produce(stop: threading.Event) -> None:
            try:
                with producer.reporting():
                    producer.produce(view, start, epochs, stop, flexible)
            except JobCancelled:
                pass
            except Exception as error:
                self._feed_error = error

        self.in_background(produce, threading.Event())

    def in_background(self, work: Callable[[threading.Event], None], stop: threading.Event) -> None:
        """Call `work(stop)` in a thread, which ends with the attempt's feeds."""
        thread = threading.Thread(
            target=settings.inherit(work), args=[stop], name="dtf-feed", daemon=True
        )
        self._background.append((stop, thread))
        thread.start()

    def stop_feeding(self) -> None:
        for stop, _ in self._background:
            stop.set()
        while self._background:
            self._background.pop()[1].join(5)
