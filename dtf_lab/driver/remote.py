"""A job on the scheduler, as its driver sees it."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

from dtf_lab.common import pickling
from dtf_lab.common.errors import ClusterError, DtfError, JobCancelled
from dtf_lab.common.kernel import kernel_id
from dtf_lab.common.logs import tolerating
from dtf_lab.common.pickling import Pickled
from dtf_lab.data.feed.cache import Allowance
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.plan import Position
from dtf_lab.driver.feed.producer import Producer
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.protocol.messages import Attempt, Step
from dtf_lab.protocol.records import Allocation, NodeRequest
from dtf_lab.protocol.runs import KeepModel, RunFacts, TakeOver
from dtf_lab.protocol.to_scheduler import (
    AwaitEnd,
    AwaitNodes,
    BeginJob,
    FinishJob,
    Perform,
    RetryJob,
)

_RELAYED_BYTES = 512 * 2**20


T = TypeVar("T")


class RemoteJob:
    """Holds its nodes for the length of the `with` block. `begun` is set once it has asked."""

    def __init__(self, link: Link, request: NodeRequest, facts: RunFacts | None = None) -> None:
        self.link, self._request, self.facts = link, request, facts
        self.name = self.last_note = ""
        self.attempt = Attempt(uuid.uuid4().hex)
        self.allocation = Allocation()
        self.stop, self.begun = threading.Event(), threading.Event()
        self._ended_by: DtfError | None = None
        self._aside: list[tuple[threading.Event, threading.Thread]] = []
        self._feed_error: BaseException | None = None
        self._finished = threading.Event()
        self._driver: int | None = None  # The attempt at which this one took over.

    def begin(self) -> None:
        link = self.link
        self.name = link.call(
            BeginJob(
                self.attempt, link.cluster, link.client.id, self._request, self.facts, kernel_id()
            )
        )
        self.begun.set()

    def take_over(self, job: str, name: str) -> None:
        """In place of `begin`, for a job that another process has begun."""
        self.attempt, self.name = self.link.long_call(TakeOver(job)), name
        self._driver = self.attempt.number
        self.begun.set()

    def __enter__(self) -> RemoteJob:
        link = self.link
        if not self.begun.is_set():
            self.begin()
        try:
            threading.Thread(target=self._watch, name="dtf-watch", daemon=True).start()
            self.allocation = link.long_call(AwaitNodes(self.attempt), self.stop)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def retry(self, loss: str | None) -> None:
        """End this attempt, and wait until the next one can begin."""
        for stop, _ in self._aside:
            stop.set()
        # This also answers the calls that those threads are waiting for.
        self.link.long_call(RetryJob(self.attempt, loss), self.stop)
        self.stop_feeding()
        self.attempt = self.attempt.next()
        self.allocation = self.link.long_call(AwaitNodes(self.attempt), self.stop)

    def _watch(self) -> None:
        """Notice a cancellation from elsewhere, even while the driver waits for something else."""
        while not self._finished.is_set():
            try:
                self._ended_by = self.link.long_call(AwaitEnd(self.attempt.job), self._finished)
            except DtfError as error:
                self._ended_by = None if self._finished.is_set() else error
            if self._ended_by and not self._finished.is_set():
                return self.stop.set()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._finished.set()
        instead: BaseException | None = self._ended_by if isinstance(error, JobCancelled) else None
        if self._feed_error is not None and str(error) == str(self._feed_error):
            instead = self._feed_error  # It has the traceback.
        reported = None
        if isinstance(error, DtfError):
            reported = type(error)(str(error))
        elif error is not None:
            reported = DtfError(f"{type(error).__name__}: {error}")
        # A detached driver that was cut off leaves the job to the one that follows it.
        if not (error and self._driver is not None and self.link.broken):
            with tolerating("report the end of a job", DtfError):
                self.link.long_call(
                    FinishJob(self.attempt.job, reported, self.last_note, self._driver)
                )
        self.stop_feeding()
        if instead is not None and instead is not error:
            raise instead from instead.__cause__

    def keep(self, outcome: Outcome | None) -> None:
        """Leave the model with the scheduler, where any client finds it."""
        facts = self.facts
        if outcome and facts and (facts.detached or outcome.nbytes <= facts.kept_bytes):
            tolerated = ClusterError if facts.detached else DtfError
            with tolerating("leave the model with the scheduler", tolerated):
                self.link.long_call(
                    KeepModel(self.attempt.job, pickling.pack(outcome), self._driver)
                )

    def perform_packed(
        self, nodes: Sequence[str], pickled: Pickled, own_code: bool = False
    ) -> list[Any]:
        answers = self.link.long_call(
            Perform(self.attempt, list(nodes), pickled, own_code), self.stop
        )
        return [pickling.unpack(answer) for answer in answers]

    def perform(self, nodes: Sequence[str], step: Step[T]) -> list[T]:
        return self.perform_packed(nodes, pickling.pack(step))

    def hand_out(self, nodes: Sequence[str], step: Step[T]) -> list[T]:
        """As `perform`, for steps that carry a model and do not wait for each other.

        The scheduler holds a copy per call under way, so large ones go to a few nodes at a time.
        """
        pickled = pickling.pack(step)
        at_once = max(_RELAYED_BYTES // len(pickled), 1)
        turns = (nodes[start : start + at_once] for start in range(0, len(nodes), at_once))
        return [answer for turn in turns for answer in self.perform_packed(turn, pickled)]

    def producer(self, purpose: str) -> Producer:
        return Producer(self.link, f"{purpose}-{self.attempt.job[:8]}", self.attempt)

    def feed(
        self,
        producer: Producer,
        pipeline: Pipeline,
        start: Position,
        epochs: int,
        allowance: Allowance | None = None,
    ) -> None:
        """Produce in the background. A failure reaches the driver by way of the nodes that read."""
        pipeline.stop = threading.Event()

        def produce(stop: threading.Event) -> None:
            try:
                with producer.reporting():
                    producer.produce(pipeline, start, epochs, stop, allowance)
            except JobCancelled:
                pass
            except Exception as error:
                self._feed_error = error

        self.aside(produce, pipeline.stop)

    def aside(self, work: Callable[[threading.Event], None], stop: threading.Event) -> None:
        """Call `work(stop)` in a thread, which ends with the attempt's feeds."""
        thread = threading.Thread(target=work, args=[stop], name="dtf-feed", daemon=True)
        self._aside.append((stop, thread))
        thread.start()

    def stop_feeding(self) -> None:
        for stop, _ in self._aside:
            stop.set()
        while self._aside:
            self._aside.pop()[1].join(5)
