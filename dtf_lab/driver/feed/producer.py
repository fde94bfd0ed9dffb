"""Keep a feed's queues filled: start groups while there is room, and publish their tickets."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator
from functools import partial

from dtf_lab.common.errors import DtfError, FeedError, JobCancelled
from dtf_lab.common.logs import best_effort
from dtf_lab.common.options import settings
from dtf_lab.data.feed import messages
from dtf_lab.data.feed.row_order import Position, Ticket
from dtf_lab.data.feed.view import View
from dtf_lab.data.store.messages import HoldRows, ListStored
from dtf_lab.data.store.pieces import Span
from dtf_lab.driver.feed.supply import PendingBlocks, Supply
from dtf_lab.driver.feed.tickets import Dealt, PlannedGroup, TicketCutter
from dtf_lab.driver.link import Link
from dtf_lab.protocol.messages import Attempt


class Producer:
    def __init__(
        self,
        link: Link,
        name: str,
        attempt: Attempt | None = None,
        broadcast: bool = False,
        divided: bool = False,
    ) -> None:
        self._link, self.name, self._broadcast = link, name, broadcast
        self._divided = divided
        opened = link.call(
            messages.OpenFeed(link.cluster, name, link.client.id, attempt, broadcast)
        )
        self.feed, homes, self._capacity = opened
        self._workers, self._job = list(homes), attempt.job if attempt else ""
        self._homes = list(homes.values())[: 1 if broadcast else None]
        self._slots, self._is_retry = len(self._homes), bool(attempt and attempt.number)
        self.restoring: threading.Thread | None = None
        self.rows = 0
        self._allowed = math.inf, math.inf

    def allow(self, epoch: int, groups: float = math.inf) -> None:
        """Read no further ahead than this epoch, and no more than so many groups in all.

        Early stopping may drop later epochs, and reading slows down a model that is being built.
        """
        self._allowed = epoch, groups

    @property
    def group_bytes(self) -> int:
        """The size of a group, of which two fill the queues."""
        return int(self._capacity * self._slots // 2)

    def end(self, error: DtfError | None) -> bool:
        with best_effort("end a feed", DtfError):  # The client may have closed.
            return self._link.call(messages.EndFeed(self.feed, error))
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

    def _stored(self, dataset: str) -> list[Span]:
        return self._link.long_call(ListStored(dataset), self._stop)

    def _restore(self) -> None:
        """Store again what a consumer finds on no host, for as long as the feed is read."""
        over = contextlib.suppress(JobCancelled)
        with best_effort("store lost rows again", Exception), self.reporting(), over:
            request = messages.AwaitMissingRows(self.feed)
            while (reports := self._link.long_call(request, self._stop)) is not None:
                for missing in reports:
                    self._supply.restore(missing, partial(self._stored, missing.dataset))

    def produce(
        self,
        view: View,
        start: Position,
        epochs: int,
        stop: threading.Event,
        flexible: bool = False,
    ) -> int:
        """Queue rows until all are queued or nobody wants more, and return their number."""
        link, rows = self._link, view.rows
        self._view, self._stop, self._started = view, stop, 0
        self._supply = Supply(view, self._homes, stop, self.feed)
        self._cutter = TicketCutter(view, self._slots, start)
        facts = view.encoding, view.batch_size, view.epoch_rows, view.split, rows.id, flexible
        sharing = self._broadcast, self._divided, tuple(self._workers)
        link.call(messages.LayOut(messages.Layout(self.feed, *facts, *sharing)))
        link.call(HoldRows(rows.id, self._job, link.client.id))
        if rows.kept and self._is_retry:
            rows.kept.check(partial(self._stored, rows.id))
        restore = settings.inherit(self._restore)
        self.restoring = threading.Thread(target=restore, name="dtf-restore", daemon=True)
        self.restoring.start()
        with contextlib.closing(self._supply):
            if self._fill(iter(range(start.epoch, epochs))):
                link.call(messages.Publish(self.feed, [], True))
        return self.rows

    def _fill(self, epochs: Iterator[int]) -> bool:
        """Queue these epochs, and return False if the consumers left before the end."""
        view, link = self._view, self._link
        epoch = next(epochs, None)
        planned: deque[PlannedGroup] | None = None
        # A batch of groups is published in one message. With an epoch, the batch ends that.
        running: deque[tuple[list[PlannedGroup], PendingBlocks | None, int | None]] = deque()
        while epoch is not None or running:
            if self._stop.is_set():
                raise JobCancelled("The feed was cancelled.")
            each, groups = view.group_bytes // self._slots, len(running)
            # How an epoch goes depends on what the one before it has stored.
            undecided = planned is None and view.rows.kept and running
            if epoch is not None and groups < view.lookahead and not undecided:
                if epoch > self._allowed[0] or self._started >= self._allowed[1]:
                    self._stop.wait(0 if running else 0.02)
                elif (room := link.call(messages.Room(self.feed, each, not running))) is None:
                    return False
                elif room[0] >= (groups + 1) * each or (room[1] and room[0] > 0 and not groups):
                    planned = deque(self._cutter.planned(epoch)) if planned is None else planned
                    batch, pending = self._next_batch(planned)
                    running.append((batch, pending, None if planned else epoch))
                    if not planned:
                        epoch, planned = next(epochs, None), None
                    self._started += 1
                    continue
            if running:
                self._publish(*running.popleft())
        return True

    def _next_batch(
        self, planned: deque[PlannedGroup]
    ) -> tuple[list[PlannedGroup], PendingBlocks | None]:
        """Start the next group or, if the rest of the epoch is stored, all its groups."""
        if not planned:
            return [], None
        batch, indices = [planned.popleft()], None
        if self._supply.is_stored(batch[0].indices):
            sets = {group.set_number: group.indices for group in (*batch, *planned)}
            if all(map(self._supply.is_stored, sets.values())):
                indices = [index for some in sets.values() for index in some]
                batch += [planned.popleft() for _ in range(len(planned))]
        return batch, self._supply.start(batch[0].epoch, indices or batch[0].indices)

    def _publish(
        self, planned: list[PlannedGroup], pending: PendingBlocks | None, ended: int | None
    ) -> None:
        blocks = self._supply.wait(pending) if pending else {}
        dealt: Dealt = [one for group in planned for one in self._cutter.tickets(group, blocks)]
        tickets = []
        for taker, ticket in dealt + ([] if ended is None else [(0, Ticket(ended))]):
            self.rows += ticket.rows
            to_all = self._broadcast or ticket.ends_epoch
            takers = self._workers if to_all else [self._workers[taker]]
            tickets += [(worker, ticket) for worker in takers]
        self._link.call(messages.Publish(self.feed, tickets, False))
