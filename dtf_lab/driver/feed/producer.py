"""Keep a feed's queues filled: start groups while there is room, and publish their tickets."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator

from dtf_lab.common.errors import DtfError, FeedError, JobCancelled, NodeLost
from dtf_lab.common.logs import tolerating
from dtf_lab.data.feed.keeping import KeptRows
from dtf_lab.data.feed.messages import AwaitLack, EndFeed, LayOut, Layout, OpenFeed, Publish, Room
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.plan import Position, Ticket
from dtf_lab.data.store.messages import HoldRows, ListStored
from dtf_lab.driver.feed.supply import Pending, Supply
from dtf_lab.driver.feed.tickets import Dealt, Step, TicketCutter
from dtf_lab.driver.link import Link
from dtf_lab.protocol.messages import Attempt


class Producer:
    def __init__(
        self, link: Link, name: str, attempt: Attempt | None = None, broadcast: bool = False
    ) -> None:
        self._link, self.name, self._broadcast = link, name, broadcast
        opened = link.call(OpenFeed(link.cluster, name, link.client.id, attempt, broadcast))
        self.feed, homes, self._capacity = opened
        self._workers, self._job = list(homes), attempt.job if attempt else ""
        self._homes = list(homes.values())[: 1 if broadcast else None]
        self._slots, self._is_retry = len(self._homes), bool(attempt and attempt.number)
        self.mending: threading.Thread | None = None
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

    def _check(self, kept: KeptRows, stop: threading.Event) -> None:
        kept.check(lambda: self._link.long_call(ListStored(kept.id), stop))

    def _restore(self, pipeline: Pipeline, kept: KeptRows, stop: threading.Event) -> None:
        self._check(kept, stop)
        rows = {index: kept.infos[index].rows for index in kept.lost}
        deque(Supply(pipeline, self._homes).store(list(rows)), 0)
        # Tickets that are out already could never be served. A fit cuts new ones.
        if kept.full and any(index in kept.lost for index in rows):
            raise NodeLost("Stored rows were lost, and no host has room for them.")
        if any(kept.infos[index].rows != count for index, count in rows.items()):
            raise NodeLost("Stored rows were lost, and their source has changed.")

    def _mend(self, pipeline: Pipeline, kept: KeptRows, stop: threading.Event) -> None:
        """Store again what a consumer finds on no host, for as long as the feed is read."""
        over = contextlib.suppress(JobCancelled)
        with tolerating("store lost rows again", Exception), self.reporting(), over:
            while (lacking := self._link.long_call(AwaitLack(self.feed), stop)) is not None:
                if lacking:
                    self._restore(pipeline, kept, stop)

    def produce(
        self,
        pipeline: Pipeline,
        start: Position,
        epochs: int,
        stop: threading.Event,
        flexible: bool = False,
    ) -> int:
        """Return the number of rows queued, once all are or once nobody wants more."""
        link, kept = self._link, pipeline.kept
        facts = pipeline.encoding, pipeline.options.batch_size, pipeline.epoch_rows, pipeline.split
        where = (kept.id, kept.memory) if kept else ("", None)
        link.call(LayOut(Layout(self.feed, *facts, *where, flexible)))
        if kept:
            link.call(HoldRows(kept.id, self._job, link.client.id))
            if self._is_retry:
                self._check(kept, stop)
            self.mending = threading.Thread(
                target=self._mend, args=(pipeline, kept, stop), name="dtf-mend", daemon=True
            )
            self.mending.start()
        self._pipeline, self._stop, self._started = pipeline, stop, 0
        self._supply = Supply(pipeline, self._homes)
        self._cutter = TicketCutter(pipeline, self._slots, start)
        if self._fill(iter(range(start.epoch, epochs))):
            link.call(Publish(self.feed, [], True))
        return self.rows

    def _fill(self, epochs: Iterator[int]) -> bool:
        """Return whether all was wanted."""
        pipeline, link = self._pipeline, self._link
        epoch = next(epochs, None)
        steps: deque[Step] | None = None
        # A batch of groups is published in one message. With an epoch, the batch ends that.
        running: deque[tuple[list[Step], Pending | None, int | None]] = deque()
        while epoch is not None or running:
            if self._stop.is_set():
                raise JobCancelled("The feed was cancelled.")
            each, groups = pipeline.group_bytes // self._slots, len(running)
            # How an epoch goes depends on what the one before it has stored.
            undecided = steps is None and pipeline.kept and running
            if epoch is not None and groups < pipeline.lookahead and not undecided:
                if epoch > self._allowed[0] or self._started >= self._allowed[1]:
                    self._stop.wait(0 if running else 0.02)
                elif (room := link.call(Room(self.feed, each, not running))) is None:
                    return False
                elif room[0] >= (groups + 1) * each or (room[1] and room[0] > 0 and not groups):
                    steps = deque(self._cutter.steps(epoch)) if steps is None else steps
                    batch, pending = self._next_batch(steps)
                    running.append((batch, pending, None if steps else epoch))
                    if not steps:
                        epoch, steps = next(epochs, None), None
                    self._started += 1
                    continue
            if running:
                self._publish(*running.popleft())
        return True

    def _next_batch(self, steps: deque[Step]) -> tuple[list[Step], Pending | None]:
        """One group or, if all that is left of the epoch is stored, all of them."""
        if not steps:
            return [], None
        batch, indices = [steps.popleft()], None
        if self._supply.is_stored(batch[0].indices):
            sets = {step.mixed: step.indices for step in (*batch, *steps)}
            if all(map(self._supply.is_stored, sets.values())):
                indices = [index for some in sets.values() for index in some]
                batch += [steps.popleft() for _ in range(len(steps))]
        return batch, self._supply.start(batch[0].epoch, indices or batch[0].indices)

    def _publish(self, steps: list[Step], pending: Pending | None, ended: int | None) -> None:
        blocks = self._supply.wait(pending) if pending else {}
        dealt: Dealt = [one for step in steps for one in self._cutter.tickets(step, blocks)]
        tickets = []
        for taker, ticket in dealt + ([] if ended is None else [(0, Ticket(ended))]):
            self.rows += ticket.rows
            to_all = self._broadcast or ticket.ends_epoch
            takers = self._workers if to_all else [self._workers[taker]]
            tickets += [(worker, ticket) for worker in takers]
        self._link.call(Publish(self.feed, tickets, False))
