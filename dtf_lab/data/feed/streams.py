"""A consumer's end of a feed. It holds the block in use and fetches the next meanwhile."""

from __future__ import annotations

import copy
import enum
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from dtf_lab.common.errors import JobCancelled
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.blocks import CHUNK_BYTES, Block, Mixture, Tensors, chunks
from dtf_lab.data.feed.plan import Mark, Ticket


@dataclass(frozen=True)
class Layout:
    """What a consumer must know to turn a feed's blocks into batches."""

    feed: str
    encoding: Encoding
    batch_size: int


class NoTicket(enum.Enum):
    AGAIN = "nothing yet: ask again"
    WHEN_HUNGRY = "only other consumers' rows are left: ask again once out of rows"
    END = "the feed is over"


@dataclass(frozen=True)
class Delivery:
    """`blocks` are the rows of `ticket.wanted`."""

    ticket: Ticket
    blocks: list[Block]


class Stream:
    """`take(hungry)` fetches a delivery; `waiting` hears when idling starts and stops."""

    def __init__(
        self,
        layout: Layout,
        take: Callable[[bool], Delivery | NoTicket],
        waiting: Callable[[bool], None] = lambda _: None,
    ) -> None:
        self.layout = layout
        self._take, self._waiting = take, waiting
        self._ready: deque[tuple[Ticket, Mixture]] = deque()
        self._changed = threading.Condition()
        self._hungry = self._over = self._closed = False
        self._error: BaseException | None = None
        self._opened: list[Ticket] = []
        self._shares: dict[int, Block] = {}
        self._fetched_rows = self.used_rows = 0
        self._row_bytes = 0.0
        threading.Thread(target=self._fetch, name="dtf-stream", daemon=True).start()

    @property
    def held(self) -> tuple[int, int]:
        """The rows that are here and not yet used, and their bytes."""
        rows = max(self._fetched_rows - self.used_rows, 0)
        return rows, round(rows * self._row_bytes)

    def _fetch(self) -> None:
        try:
            while self._await(lambda: not any(m.rows for _, m in self._ready)):
                answer = self._take(self._hungry and not self._ready)
                if answer is NoTicket.END:
                    break
                if answer is NoTicket.WHEN_HUNGRY:
                    self._await(lambda: self._hungry and not self._ready)
                elif isinstance(answer, Delivery):
                    self._accept(answer)
                del answer
        except BaseException as error:
            self._error = error
        self._shares.clear()
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def _blocks(self, delivery: Delivery) -> Iterator[Block]:
        fetched = iter(delivery.blocks)
        for part in delivery.ticket.parts:
            if (share := part.share) is None:
                yield next(fetched)
                continue
            if part.key:
                # A copy leaves Arrow's pool, which would not give the memory back after the fit.
                self._shares[share.partition] = copy.deepcopy(next(fetched))
            if part.stop > part.start:
                kept = self._shares[share.partition]
                yield kept.cut(part.start - share.start, part.stop - share.start)

    def _accept(self, delivery: Delivery) -> None:
        ticket = delivery.ticket
        mixture = Mixture(list(self._blocks(delivery)), ticket.seed, ticket.skip, ticket.stop)
        with self._changed:
            if mixture.rows > 0:
                self._fetched_rows += mixture.rows
                self._row_bytes = mixture.row_bytes
            self._ready.append((ticket, mixture))
            self._changed.notify_all()

    def _await(self, condition: Callable[[], bool]) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or condition())
            return not self._closed

    def _next(self) -> tuple[Ticket, Mixture] | None:
        with self._changed:
            if not self._ready and not self._over:
                self._hungry = True
                self._waiting(True)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._ready or self._over or self._closed)
                self._hungry = False
                self._waiting(False)
            if self._closed:
                raise JobCancelled("The feed was closed.")
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
        if self._error:
            raise self._error
        return None

    def _epoch(self) -> Iterator[Mixture]:
        while (item := self._next()) and not item[0].ends_epoch:
            self._opened.append(item[0])
            yield item[1]
            del item

    def epoch(self, chunk_bytes: int = CHUNK_BYTES) -> Iterator[Tensors]:
        """Runs of whole batches up to the end of the epoch. Count rows used in `used_rows`."""
        self._opened, self._epoch_start = [], self.used_rows
        return chunks(self._epoch(), self.layout.encoding, self.layout.batch_size, chunk_bytes)

    def all_epochs(self) -> Iterator[Tensors]:
        while self._ready or not self._over or self._error:
            yield from self.epoch()

    def marks(self) -> list[Mark]:
        """How far each slot of this epoch has been used."""
        used = self.used_rows - self._epoch_start
        starts = itertools.accumulate((ticket.rows for ticket in self._opened), initial=0)
        marks = []
        for ticket, start in zip(self._opened, starts, strict=False):
            rows = min(max(used - start, 0), ticket.rows)
            whole = rows == ticket.rows and ticket.stop is None
            place = ticket.group, ticket.slot, ticket.slots
            marks.append(Mark(*place, ticket.skip + rows, whole, ticket.skip))
        return marks

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._ready.clear()
            self._changed.notify_all()
