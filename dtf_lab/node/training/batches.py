"""One epoch of a feed as a worker's steps read it, with every row counted."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dtf_lab.data.blocks import CHUNK_BYTES, Cursor, Tensors, part_of
from dtf_lab.data.feed.row_order import Mark
from dtf_lab.networks.state import WHOLE_BATCHES, Progress
from dtf_lab.networks.tracing import id_reads
from dtf_lab.networks.tracing.id_reads import IdRead
from dtf_lab.node.job_context import JobContext
from dtf_lab.node.tables.lookups import ShardedLookups


class Batches:
    """Reads an epoch's batches, checks their ids, and counts them."""

    size: int
    _parts, _part_number = 1, 0  # Of each batch, if the workers divide them.
    can_help = False  # Whether it can take over the rows of other workers.

    def __init__(
        self,
        context: JobContext,
        feed: str,
        reads: Sequence[IdRead],
        lookups: ShardedLookups | None,
    ) -> None:
        self._context, self._reads = context, id_reads.unchecked(reads)
        self._lookups = lookups if lookups and lookups.connected else None
        self._number = -1  # That of the latest batch, among those of the epoch that it has met.
        self.begin_round()
        self._open(feed)

    def begin_round(self) -> None:
        self.rows = self.count = 0  # The rows and the batches that were read in the round.
        self.last = (-1, 0)  # The number and the rows of the round's last batch.
        self._used: list[int] = []

    def _open(self, feed: str) -> None:
        raise NotImplementedError

    def _next(self, steps: int) -> Tensors | None:
        raise NotImplementedError

    def _peek(self) -> Tensors | None:
        """Return what the next read of one batch will give, if that takes no waiting."""
        raise NotImplementedError

    def _marks(self) -> list[Mark]:
        return []

    def _has_more(self) -> bool:
        return True

    def sample(self) -> Tensors | None:
        """Return rows that are about to be read: a whole batch, where that is at hand."""
        raise NotImplementedError

    def progress(self, looks_ahead: bool) -> Progress:
        return Progress(self._marks(), self._used, self._has_more() if looks_ahead else True)

    def help_others(self, wanted: bool) -> None:
        """Set whether to take rows from workers that lag behind."""

    def read(self, steps: int = 1) -> Tensors | None:
        """Return up to `steps` whole batches as one, or the epoch's short last batch.

        None stands for the end of the epoch, or for an empty part of a batch that is divided.
        """
        self._context.check()
        if self._lookups:
            self._lookups.check()
            self._lookups.peek_next_batch, steps = self._peek, 1
        if not ((run := self._next(steps)) and (rows := len(run[0]))):
            return None
        for read in self._reads:
            read.check(run)
        self.rows += rows
        self.count += math.ceil(rows / self.size)
        self.last = self._number, rows % self.size or self.size
        self._context.meter.count(rows, self.size, self._number % self._parts == self._part_number)
        return run


class _OwnRows(Batches):
    """Rows that no other worker gets."""

    can_help = True

    def _open(self, feed: str) -> None:
        self._stream = self._context.stream(feed)
        layout = self._stream.layout
        self.size, self._workers = layout.batch_size, len(layout.workers)
        self._rank = layout.workers.index(self._context.spec.name)
        if layout.is_divided:
            self._parts, self._part_number = self._workers, self._rank
        chunks = 8 if self._lookups else 4  # No call into TensorFlow reaches past such a run.
        self._cursor = Cursor(self._stream.epoch(chunks * CHUNK_BYTES))

    def _counted(self, run: Tensors | None) -> Tensors | None:
        if run:
            self._stream.used_rows += len(run[0])
            self._number += math.ceil(len(run[0]) / self.size)
        return run

    def _next(self, steps: int) -> Tensors | None:
        return self._counted(self._cursor.read(steps * self.size))

    def _peek(self) -> Tensors | None:
        return self._cursor.peek(self.size)

    def _marks(self) -> list[Mark]:
        return self._stream.marks()

    def _has_more(self) -> bool:
        return self.sample() is not None

    def sample(self) -> Tensors | None:
        return self._cursor.peek(self.size, waits=True)

    def help_others(self, wanted: bool) -> None:
        self._stream.helps = wanted


class _PartsOfOwnRows(_OwnRows):
    """The workers' parts make up a batch. They take turns at the odd rows, and so end together."""

    _steps = 0

    def _part_rows(self) -> int:
        """It is never 0, since the epoch ends when no worker has a part."""
        first, end = self._steps * self.size, (self._steps + 1) * self.size
        return len(range(first + (self._rank - first) % self._workers, end, self._workers)) or 1

    def _next(self, steps: int) -> Tensors | None:
        rows, self._steps = self._part_rows(), self._steps + 1
        run = self._counted(self._cursor.read_exactly(rows))
        self._number = self._steps
        return run

    def _peek(self) -> Tensors | None:
        return self._cursor.peek(self._part_rows())


class _PartsOfSharedRows(_OwnRows):
    """Every worker has all rows, in one order, and takes its part of each batch."""

    def _part(self, batch: Tensors | None) -> Tensors | None:
        return batch and part_of(batch, self._rank, self._workers)

    def _next(self, steps: int) -> Tensors | None:
        return self._part(super()._next(1))

    def _peek(self) -> Tensors | None:
        return self._part(super()._peek())


class _TurnsAtSharedRows(_OwnRows):
    """Every worker has all rows, in one order, and they take the batches in turn."""

    def _next(self, steps: int) -> Tensors | None:
        while (batch := super()._next(1)) and self._number % self._workers != self._rank:
            pass
        return batch

    def _peek(self) -> Tensors | None:
        return None


class _DealtBatches(Batches):
    size = WHOLE_BATCHES

    def _open(self, feed: str) -> None:
        self._queue, self._has_ended = self._context.pipelines[feed], False
        if self._queue.is_divided:
            self._parts, self._part_number = self._queue.workers, self._queue.rank

    def _next(self, steps: int) -> Tensors | None:
        if self._has_ended:
            return None
        self._number, batch = self._queue.take()
        self._has_ended = batch is None
        self._used.append(self._number)
        return batch

    def _peek(self) -> Tensors | None:
        return self._queue.peek()

    def sample(self) -> Tensors | None:
        return self._queue.sample()


def batches_of(
    context: JobContext, feed: str, reads: Sequence[IdRead], lookups: ShardedLookups | None = None
) -> Batches:
    kind: type[Batches] = _DealtBatches
    if feed not in context.pipelines:
        layout = context.stream(feed).layout
        kinds = {
            (False, False): _OwnRows,
            (False, True): _PartsOfOwnRows,
            (True, True): _PartsOfSharedRows,
            (True, False): _TurnsAtSharedRows,
        }
        kind = kinds[layout.is_shared, layout.is_divided]
    return kind(context, feed, reads, lookups)
