"""One epoch of a feed as a worker's steps read it, with every row counted."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dtf_lab.data.feed.blocks import CHUNK_BYTES, Cursor, Tensors
from dtf_lab.model.building import id_reads
from dtf_lab.model.building.id_reads import Read
from dtf_lab.node.training import calls
from dtf_lab.node.work import Work


class Batches:
    """`rows` counts those read since it was last set."""

    def __init__(self, work: Work, feed: str, reads: Sequence[Read]) -> None:
        self._reads = id_reads.unchecked(reads)
        self._work, self.stream = work, work.stream(feed)
        self.size = self.stream.layout.batch_size
        # Between calls all threads but one stand still, so a node with several takes longer runs.
        longer = 1 if calls.single_threaded() else 4
        self._cursor = Cursor(self.stream.epoch(longer * CHUNK_BYTES))
        self.rows = 0

    def read(self, steps: int = 1) -> Tensors | None:
        """Up to so many whole batches, or the short one that ends the epoch, or then None."""
        self._work.check()
        if run := self._cursor.read(steps * self.size):
            for read in self._reads:
                read.check(run)
            rows, meter = len(run[0]), self._work.meter
            self.rows += rows
            self.stream.used_rows += rows
            meter.rows += rows
            meter.batches += math.ceil(rows / self.size)
        return run
