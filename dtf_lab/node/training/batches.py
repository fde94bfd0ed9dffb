"""One epoch of a feed as a worker's steps read it, with every row counted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from dtf_lab.data.blocks import CHUNK_BYTES, Cursor, Tensors
from dtf_lab.model.building import id_reads
from dtf_lab.model.building.id_reads import Read
from dtf_lab.node.tables.lookups import Lookups
from dtf_lab.node.training import calls
from dtf_lab.node.work import Work


class Batches:
    """`rows` counts those read since it was last set."""

    def __init__(
        self, work: Work, feed: str, reads: Sequence[Read], lookups: Lookups | None = None
    ) -> None:
        self._reads = id_reads.unchecked(reads)
        self._work, self.stream = work, work.stream(feed)
        self.size = self.stream.layout.batch_size
        # Between calls all threads but one stand still, so a node with several takes longer runs.
        self._lookups = lookups if lookups and lookups.connected else None
        longer = 8 if self._lookups else 1 if calls.single_threaded() else 4
        self._cursor = Cursor(self.stream.epoch(longer * CHUNK_BYTES))
        self.rows = 0

    def read(self, steps: int = 1) -> Tensors | None:
        """Up to so many whole batches, or the short one that ends the epoch, or then None."""
        self._work.check()
        if self._lookups:
            self._lookups.check()
            self._lookups.upcoming, steps = partial(self._cursor.peek, self.size), 1
        if run := self._cursor.read(steps * self.size):
            for read in self._reads:
                read.check(run)
            rows, meter = len(run[0]), self._work.meter
            self.rows += rows
            self.stream.used_rows += rows
            meter.rows += rows
            meter.batches += math.ceil(rows / self.size)
        return run
