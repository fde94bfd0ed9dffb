"""A job on the scheduler, as its driver in the client sees it."""

from __future__ import annotations

import contextlib
import threading
from types import TracebackType
from typing import Any

from dtf_lab.data.pipeline import Pipeline
from dtf_lab.data.plan import Position
from dtf_lab.driver.link import Link
from dtf_lab.driver.producer import Producer
from dtf_lab.protocol import parcels
from dtf_lab.protocol.errors import DtfError, JobCancelled
from dtf_lab.protocol.parcels import Parcel

_RELAYED_BYTES = 512 * 2**20


class RemoteJob:
    """Reserves its nodes at once, and frees them when the `with` block ends."""

    def __init__(self, link: Link, kind: str, jobs: list[str]) -> None:
        self.link = link
        self.stop = threading.Event()
        self.id, self.nodes = link.long_call("begin_job", link.cluster, kind, link.client.id, jobs)
        self._ended_by: DtfError | None = None
        self._feeding: list[tuple[threading.Event, threading.Thread]] = []
        self._feed_error: BaseException | None = None
        self._finished = threading.Event()

    def __enter__(self) -> RemoteJob:
        threading.Thread(target=self._watch, name="dtf-watch", daemon=True).start()
        return self

    def _watch(self) -> None:
        """Notice a cancellation from elsewhere, even while the driver waits for something else."""
        while not self._finished.is_set():
            try:
                self._ended_by = self.link.long_call("ending", self.id, stop=self._finished)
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
        with contextlib.suppress(DtfError):
            self.link.long_call("finish_job", self.id, reported)
        self.stop_feeding()
        if instead is not None and instead is not error:
            raise instead from instead.__cause__

    def perform_packed(self, nodes: list[str], method: str, parcel: Parcel) -> list[Any]:
        answers = self.link.long_call("perform", self.id, nodes, method, parcel, stop=self.stop)
        return [parcels.unpack(answer) for answer in answers]

    def perform(self, nodes: list[str], method: str, *args: Any) -> list[Any]:
        return self.perform_packed(nodes, method, parcels.pack(args))

    def hand_out(self, nodes: list[str], method: str, *args: Any) -> list[Any]:
        """As `perform`, for calls that carry a model and do not wait for each other.

        The scheduler holds a copy per call under way, so large ones go to a few nodes at a time.
        """
        parcel = parcels.pack(args)
        at_once = max(_RELAYED_BYTES // len(parcel), 1)
        turns = (nodes[start : start + at_once] for start in range(0, len(nodes), at_once))
        return [answer for turn in turns for answer in self.perform_packed(turn, method, parcel)]

    def update(self, **changes: Any) -> None:
        self.link.call("update_job", self.id, changes)

    def producer(self, purpose: str) -> Producer:
        return Producer(self.link, f"{purpose}-{self.id[:8]}", self.id)

    def feed(self, producer: Producer, pipeline: Pipeline, start: Position, epochs: int) -> None:
        """Produce in the background. A failure reaches the driver by way of the nodes that read."""
        stop = pipeline.stop = threading.Event()

        def produce() -> None:
            try:
                with producer.reporting():
                    producer.produce(pipeline, start, epochs, stop)
            except JobCancelled:
                pass
            except Exception as error:
                self._feed_error = error

        thread = threading.Thread(target=produce, name="dtf-feed", daemon=True)
        self._feeding.append((stop, thread))
        thread.start()

    def stop_feeding(self) -> None:
        for stop, _ in self._feeding:
            stop.set()
        while self._feeding:
            self._feeding.pop()[1].join(5)
