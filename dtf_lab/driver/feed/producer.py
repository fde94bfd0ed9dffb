"""Keep a feed's queues filled: start groups while there is room, and publish their tickets."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator

from dtf_lab.common.errors import DtfError, FeedError, JobCancelled
from dtf_lab.common.logs import tolerating
from dtf_lab.data.feed.cache import Allowance
from dtf_lab.data.feed.messages import EndFeed, LayOut, OpenFeed, Publish, Room
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.plan import Position, Ticket
from dtf_lab.data.feed.streams import Layout
from dtf_lab.driver.feed.tickets import PendingGroup, TicketCutter
from dtf_lab.driver.link import Link
from dtf_lab.protocol.messages import Attempt


class Producer:
    def __init__(
        self, link: Link, name: str, attempt: Attempt | None = None, broadcast: bool = False
    ) -> None:
        self._link, self.name, self._broadcast = link, name, broadcast
        opened = link.call(OpenFeed(link.cluster, name, link.client.id, attempt, broadcast))
        self.feed, self._workers, self._capacity = opened
        self._slots = 1 if broadcast else len(self._workers)
        self.rows = 0
        self._allowed = math.inf, math.inf

    def allow(self, epoch: int, groups: float = math.inf) -> None:
        """Read no further ahead than this epoch, and no more than so many groups in all.

        Early stopping may drop later epochs, and reading slows down a model that is being built.
        """
        self._allowed = epoch, groups

    @property
    def group_bytes(self) -> int:
        """Two groups fill the queues."""
        return int(self._capacity * self._slots // 2)

    def end(self, error: DtfError | None) -> bool:
        with tolerating("end a feed", DtfError):  # The client may have closed.
            return self._link.call(EndFeed(self.feed, error))
        return False

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Pass a failure on to the feed's consumers."""
        try:
            yield
        except Exception as error:
            own = isinstance(error, DtfError)
            self.end(type(error)(str(error)) if own else FeedError(repr(error)))  # type: ignore[arg-type]
            raise

    def produce(
        self,
        pipeline: Pipeline,
        start: Position,
        epochs: int,
        stop: threading.Event,
        allowance: Allowance | None = None,
    ) -> int:
        """Return the number of rows queued, once all are or once nobody wants more."""
        link = self._link
        link.call(LayOut(Layout(self.feed, pipeline.encoding, pipeline.options.batch_size)))
        cutter = TicketCutter(pipeline, self._slots, start, allowance)
        steps = pipeline.steps(start, epochs)
        upcoming, started = next(steps, None), 0
        running: deque[PendingGroup | int] = deque()  # A number stands for the end of that epoch.
        while upcoming or running:
            if stop.is_set():
                raise JobCancelled("The feed was cancelled.")
            each = pipeline.group_bytes // self._slots
            groups = sum(isinstance(item, PendingGroup) for item in running)
            if upcoming and upcoming[2] is None:
                running.append(upcoming[0])
                upcoming = next(steps, None)
                continue
            if upcoming and upcoming[2] and groups < pipeline.lookahead:
                too_soon = upcoming[0] > self._allowed[0] or started >= self._allowed[1]
                if too_soon or cutter.would_repeat(upcoming[2], running):
                    stop.wait(0 if running else 0.02)
                elif (room := link.call(Room(self.feed, each, not running))) is None:
                    return self.rows
                elif room[0] >= (groups + 1) * each or (room[1] and room[0] > 0 and not groups):
                    running.append(cutter.start(upcoming[0], upcoming[1], upcoming[2]))
                    upcoming, started = next(steps, None), started + 1
                    continue
            if running:
                self._publish(cutter, running.popleft(), epochs)
        link.call(Publish(self.feed, [], True))
        return self.rows

    def _publish(self, cutter: TicketCutter, item: PendingGroup | int, epochs: int) -> None:
        dealt = [(0, Ticket(item))] if isinstance(item, int) else cutter.tickets(item, epochs)
        tickets = []
        for taker, ticket in dealt:
            self.rows += ticket.rows
            to_all = self._broadcast or ticket.ends_epoch
            takers = self._workers if to_all else [self._workers[taker]]
            tickets += [(worker, ticket) for worker in takers]
        self._link.call(Publish(self.feed, tickets, False))
