"""What one attempt at a job has on a node, and what to close when it ends."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dtf_lab.common import memory
from dtf_lab.common.errors import JobCancelled
from dtf_lab.common.logs import best_effort
from dtf_lab.data.feed.messages import Attach
from dtf_lab.data.feed.streams import Stream
from dtf_lab.protocol.messages import Attempt, ToAgent, ToScheduler
from dtf_lab.protocol.records import NodeSpec, NodeTotals
from dtf_lab.protocol.transport.channel import Channel
from dtf_lab.protocol.transport.network import Tls

IDLE, WAITING, COMPUTING, EXCHANGING = range(4)


class Meter:
    def __init__(self) -> None:
        self.rows = self.batches = self.lookups = 0
        self.metrics: dict[str, float] = {}
        self._seconds = [0.0] * 4
        self._phase = IDLE
        self._since = time.perf_counter()

    def enter(self, phase: int) -> None:
        now = time.perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def set_waiting(self, waiting: bool) -> None:
        self.enter(WAITING if waiting else COMPUTING)

    def count(self, rows: int, batch_size: int, has_turn: bool = True) -> None:
        """Workers that divide their batches take turns at counting them."""
        self.rows += rows
        self.batches += math.ceil(rows / batch_size) * has_turn

    def seconds(self, phase: int) -> float:
        running = time.perf_counter() - self._since if phase == self._phase else 0.0
        return self._seconds[phase] + running

    def beat(self, busy: bool, held_rows: int, held_bytes: int) -> NodeTotals:
        seconds, now = list(self._seconds), time.perf_counter()
        seconds[self._phase] += max(now - self._since, 0)
        return NodeTotals(
            time=now,
            busy=busy,
            rows=self.rows,
            batches=self.batches,
            lookups=self.lookups,
            waiting=seconds[WAITING],
            computing=seconds[COMPUTING],
            exchanging=seconds[EXCHANGING],
            held_rows=held_rows,
            held_bytes=held_bytes,
            metrics=dict(self.metrics),
        )


T = TypeVar("T")


class JobContext:
    def __init__(
        self, attempt: Attempt, spec: NodeSpec, channel: Channel, meter: Meter, tls: Tls | None
    ) -> None:
        self.tls, self.pausing = tls, False
        self.attempt, self.spec, self.meter = attempt, spec, meter
        self.host = spec.host  # Where the job's other nodes can reach this one.
        self.resident = memory.resident()  # The process's memory before the job.
        self.ended = threading.Event()
        self.calls: set[threading.Thread] = set()  # The threads that are running its steps.
        self.streams: dict[str, Stream] = {}
        self.pipelines: dict[str, Any] = {}
        self.session: Any = None  # The trainer, scorer or server that handles the job's steps.
        self._channel = channel
        self._closers: list[Callable[[], None]] = []

    def ask(self, message: ToAgent[T] | ToScheduler[T]) -> T:
        """Send a message to the Dask worker, which passes on those for the scheduler."""
        self.check()
        return self._channel.call(message).result()

    def check(self) -> None:
        if self.ended.is_set():
            raise JobCancelled("The job has ended.")

    def on_end(self, close: Callable[[], None]) -> None:
        self._closers.append(close)
        if self.ended.is_set():
            close()

    def stream(self, name: str, timeout: float | None = None) -> Stream:
        """Return this node's end of a feed, which is opened on first use."""
        if name not in self.streams:
            layout = self.ask(Attach(name, self.spec.name, timeout))
            self.streams[name] = Stream(layout, self.spec.name, self.ask, self.meter.set_waiting)
            self.on_end(self.streams[name].close)
        return self.streams[name]

    def close_stream(self, name: str) -> None:
        if stream := self.streams.pop(name, None):
            self._closers.remove(stream.close)
            stream.close()

    def end(self) -> None:
        self.ended.set()
        while self._closers:
            with best_effort("close a part of a job", Exception):
                self._closers.pop()()
        self.streams.clear()
        self.pipelines.clear()
        self.session = None
