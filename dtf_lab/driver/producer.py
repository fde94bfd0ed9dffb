"""Keep a feed's queues filled: start groups while there is room, and publish their tickets."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator

from dtf_lab.data import plan
from dtf_lab.data.messages import EndFeed, LayOut, OpenFeed, Publish, Room
from dtf_lab.data.pipeline import Group, Pipeline
from dtf_lab.data.plan import Mark, Part, Position, Ticket
from dtf_lab.data.streams import Layout
from dtf_lab.data.tasks import BlockInfo
from dtf_lab.driver.link import Link
from dtf_lab.protocol.errors import DtfError, FeedError, JobCancelled
from dtf_lab.protocol.logs import tolerating
from dtf_lab.protocol.messages import Attempt

Step = tuple[int, int, list[int] | None]  # Epoch, group and its partitions; None ends the epoch.


class Producer:
    def __init__(
        self, link: Link, name: str, attempt: Attempt | None = None, broadcast: bool = False
    ) -> None:
        self._link, self.name, self._broadcast = link, name, broadcast
        opened = link.call(OpenFeed(link.cluster, name, link.client.id, attempt, broadcast))
        self.feed, self._workers, self._capacity = opened
        self._slots = 1 if broadcast else len(self._workers)
        self.rows = 0
        # Lowered by `fit`, so that epochs which early stopping may drop are not computed far ahead.
        self.last_epoch = float("inf")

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

    def _steps(self, pipeline: Pipeline, start: Position, epochs: int) -> Iterator[Step]:
        begun = start.begun()
        for epoch in range(start.epoch, epochs):
            for number, indices in enumerate(pipeline.plan(epoch)):
                if epoch > start.epoch or not plan.is_finished(begun.get(number, [])):
                    yield epoch, number, indices
            yield epoch, 0, None

    def _tickets(
        self, pipeline: Pipeline, group: Group, infos: list[BlockInfo], marks: list[Mark]
    ) -> list[tuple[str, Ticket]]:
        # A group that was begun keeps its old cut, even if the number of workers has changed.
        slots = marks[0].slots if marks else self._slots
        used = {mark.slot: mark.used for mark in marks}
        cuts = plan.split([info.rows for info in infos], slots, group.epoch + group.number)
        tickets = []
        for slot, ranges in enumerate(cuts):
            rows = zip(group.keys, infos, ranges, strict=True)
            sized = [
                (Part(k, a, b), i.nbytes * (b - a) // i.rows) for k, i, (a, b) in rows if b > a
            ]
            total = sum(part.stop - part.start for part, _ in sized)
            if used.get(slot, -1) >= total:
                continue
            parts, nbytes = tuple(part for part, _ in sized), sum(size for _, size in sized)
            seed = pipeline.mix_seed(group, slot)
            skip = used.get(slot, 0)
            ticket = Ticket(group.epoch, group.number, slot, slots, parts, nbytes, skip, seed)
            self.rows += ticket.rows
            takers = self._workers if self._broadcast else [self._workers[slot % self._slots]]
            tickets += [(worker, ticket) for worker in takers]
        return tickets

    def produce(
        self, pipeline: Pipeline, start: Position, epochs: int, stop: threading.Event
    ) -> int:
        """Return the number of rows queued, once all are or once nobody wants more."""
        link = self._link
        link.call(LayOut(Layout(self.feed, pipeline.encoding, pipeline.options.batch_size)))
        steps = self._steps(pipeline, start, epochs)
        upcoming = next(steps, None)
        begun = start.begun()
        running: deque[Group | int] = deque()  # A number stands for the end of that epoch.
        while upcoming or running:
            if stop.is_set():
                raise JobCancelled("The feed was cancelled.")
            each = pipeline.group_bytes // self._slots
            groups = sum(isinstance(item, Group) for item in running)
            if upcoming and upcoming[2] is None:
                running.append(upcoming[0])
                upcoming = next(steps, None)
                continue
            if upcoming and upcoming[2] and groups < pipeline.lookahead:
                if upcoming[0] > self.last_epoch:
                    stop.wait(0 if running else 0.02)
                elif (room := link.call(Room(self.feed, each, not running))) is None:
                    return self.rows
                elif room[0] >= (groups + 1) * each or (room[1] and room[0] > 0 and not groups):
                    running.append(pipeline.start(upcoming[0], upcoming[1], upcoming[2]))
                    upcoming = next(steps, None)
                    continue
            if running:
                self._publish(pipeline, running.popleft(), start.epoch, begun)
        link.call(Publish(self.feed, [], True))
        return self.rows

    def _publish(
        self, pipeline: Pipeline, item: Group | int, first_epoch: int, begun: dict[int, list[Mark]]
    ) -> None:
        if isinstance(item, Group):
            item, infos = pipeline.finish(item)
            marks = begun.get(item.number, []) if item.epoch == first_epoch else []
            tickets = self._tickets(pipeline, item, infos, marks)
        else:
            tickets = [(worker, Ticket(item)) for worker in self._workers]
        self._link.call(Publish(self.feed, tickets, False))
