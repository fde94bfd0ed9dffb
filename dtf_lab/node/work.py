"""One job's presence on a node: what to wake and close when the job ends."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from dtf_lab.data.streams import Stream
from dtf_lab.node.meter import COMPUTING, WAITING, Meter
from dtf_lab.protocol.channel import Channel
from dtf_lab.protocol.errors import JobCancelled
from dtf_lab.protocol.records import Layout, NodeSpec


class Work:
    def __init__(self, job: str, spec: NodeSpec, channel: Channel, meter: Meter) -> None:
        self.job, self.spec, self.meter = job, spec, meter
        self.ended = threading.Event()
        self.calls: set[threading.Thread] = set()
        self.streams: dict[str, Stream] = {}
        self.session: Any = None
        self._channel = channel
        self._closers: list[Callable[[], None]] = []

    def ask(self, method: str, *args: Any) -> Any:
        """Call the Dask worker."""
        self.check()
        return self._channel.call(method, *args).result()

    def check(self) -> None:
        if self.ended.is_set():
            raise JobCancelled("The job has ended.")

    def on_end(self, close: Callable[[], None]) -> None:
        self._closers.append(close)
        if self.ended.is_set():
            close()

    def stream(self, name: str, timeout: float | None = None) -> Stream:
        """This node's end of a feed, opened on first use."""
        if name not in self.streams:
            layout: Layout = self.ask("attach", name, self.job, timeout)
            stream = self.streams[name] = Stream(
                layout,
                lambda hungry: self.ask("take", layout.feed, hungry),
                lambda waiting: self.meter.enter(WAITING if waiting else COMPUTING),
            )
            self.on_end(stream.close)
        return self.streams[name]

    def close_stream(self, name: str) -> None:
        if stream := self.streams.pop(name, None):
            self._closers.remove(stream.close)
            stream.close()

    def end(self) -> None:
        self.ended.set()
        while self._closers:
            with contextlib.suppress(Exception):
                self._closers.pop()()
        self.streams.clear()
        self.session = None
