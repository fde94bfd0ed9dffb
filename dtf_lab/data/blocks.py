"""Blocks: encoded rows in contiguous arrays, and the way from blocks to batches."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.common import memory
from dtf_lab.data.encoding.spec import Arrays, Encoding

Tensors = list[NDArray[Any]]

# Rows are gathered and expanded in chunks of about this size, which stay in the CPU's cache.
CHUNK_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True)
class Block:
    """The encoded rows of a partition, or some of them."""

    arrays: Arrays
    lead: int = 0  # How many earlier rows a sliding window takes with its last.
    ends: NDArray[np.intp] | None = None  # The rows at which windows end. None means all that can.

    @property
    def stored(self) -> int:
        return len(next(iter(self.arrays.values())))

    @property
    def places(self) -> NDArray[np.intp]:
        return np.arange(self.lead, self.stored) if self.ends is None else self.ends

    @property
    def rows(self) -> int:
        return max(self.stored - self.lead, 0) if self.ends is None else len(self.ends)

    @property
    def nbytes(self) -> int:
        arrays = self.arrays.values()
        text = sum(sum(map(len, array)) for array in arrays if array.dtype == object)
        return text + sum(array.nbytes for array in arrays)

    def __sizeof__(self) -> int:
        return self.nbytes  # Dask accounts for a task's result by its size.

    def cut(self, start: int, stop: int) -> Block:
        if self.ends is None:
            arrays = {key: array[start : stop + self.lead] for key, array in self.arrays.items()}
            return Block(arrays, self.lead)
        ends = self.ends[start:stop]
        edges = np.zeros(self.stored + 1, np.int32)
        edges[ends - self.lead] += 1
        edges[ends + 1] -= 1
        needed = np.flatnonzero(np.cumsum(edges))
        arrays = {key: memory.take(array, needed) for key, array in self.arrays.items()}
        return Block(arrays, self.lead, np.searchsorted(needed, ends))

    def taken(self, rows: NDArray[np.intp]) -> Block:
        if self.lead:
            return Block(self.arrays, self.lead, self.places[rows])
        return Block({key: memory.take(array, rows) for key, array in self.arrays.items()})

    def shuffled(self, seed: Sequence[int]) -> Block:
        return self.taken(np.random.default_rng(seed).permutation(self.rows))


class Mixture:
    """Blocks read as one, in their own order or, given a seed, in a random one."""

    def __init__(self, blocks: Sequence[Block], seed: Sequence[int] | None) -> None:
        blocks = [block for block in blocks if block.rows]
        self.rows = sum(block.rows for block in blocks)
        self.row_bytes = sum(block.nbytes for block in blocks) / max(self.rows, 1)
        self._arrays: Arrays = {}
        self._order: NDArray[np.int64] | None = None
        if not blocks:
            return
        pieces = {key: [block.arrays[key] for block in blocks] for key in blocks[0].arrays}
        plain = not blocks[0].lead and all(block.ends is None for block in blocks)
        if plain and seed is not None:
            # Shuffled here, beside the steps, a batch is a slice that TensorFlow takes as it is.
            places = np.empty(self.rows, np.intp)
            places[np.random.default_rng(seed).permutation(self.rows)] = np.arange(self.rows)
            self._arrays = {key: memory.scattered(some, places) for key, some in pieces.items()}
            return
        for key, some in pieces.items():
            self._arrays[key] = some[0] if len(some) == 1 else memory.concatenate(some)
        if plain:
            return
        starts = np.cumsum([0, *(block.stored for block in blocks[:-1])])
        self._order = np.concatenate([b.places + at for b, at in zip(blocks, starts, strict=True)])
        if seed is not None:
            np.random.default_rng(seed).shuffle(self._order)

    def between(self, start: int, stop: int | None) -> Mixture:
        part = copy.copy(self)
        part.rows = len(range(self.rows)[start:stop])
        if self._order is None:
            part._arrays = {key: array[start:stop] for key, array in self._arrays.items()}
        else:
            part._order = self._order[start:stop]
        return part

    def take(self, encoding: Encoding, start: int, stop: int) -> Tensors:
        """Return rows `start` to `stop` as one array per field."""
        stop = min(stop, self.rows)
        if self._order is None and not encoding.window:
            arrays = {key: array[start:stop] for key, array in self._arrays.items()}
            return [field.expand(arrays) for field in encoding.fields]
        last = np.arange(start, stop) if self._order is None else self._order[start:stop]
        windows = last[:, None] + np.arange(1 - encoding.window, 1) if encoding.window else last
        tensors = []
        for field in encoding.fields:
            places = windows if field.role == "x" else last
            keys = self._arrays.keys() & {field.key, field.codes_key}
            tensors.append(field.expand({k: memory.take(self._arrays[k], places) for k in keys}))
        return tensors


def chunks(
    mixtures: Iterable[Mixture], encoding: Encoding, batch_size: int, nbytes: int = CHUNK_BYTES
) -> Iterator[Tensors]:
    """Yield runs of whole batches. Rows left over join the next block; only the last is short."""
    step = max(nbytes // (max(encoding.row_bytes, 1) * batch_size), 1) * batch_size
    partial: list[Tensors] = []
    held = 0
    for mixture in mixtures:
        start = 0
        if held and mixture.rows:
            start = min(batch_size - held, mixture.rows)
            partial.append(mixture.take(encoding, 0, start))
            held += start
            if held == batch_size:
                yield _joined(partial)
                partial, held = [], 0
        whole = start + (mixture.rows - start) // batch_size * batch_size
        for offset in range(start, whole, step):
            yield mixture.take(encoding, offset, min(offset + step, whole))
        if whole < mixture.rows:
            # Copied, so that a few rows do not keep their whole block in memory.
            partial = [[t.copy() for t in mixture.take(encoding, whole, mixture.rows)]]
            held = mixture.rows - whole
        del mixture
    if held:
        yield _joined(partial)


def _joined(pieces: list[Tensors]) -> Tensors:
    return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]


def batches(runs: Iterable[Tensors], batch_size: int) -> Iterator[Tensors]:
    for run in runs:
        for start in range(0, len(run[0]), batch_size):
            yield [tensor[start : start + batch_size] for tensor in run]


def part_of(batch: Tensors, rank: int, workers: int) -> Tensors:
    """Return a worker's rows of a batch: every nth, so that a sorted batch gives mixed parts.

    Tensors of unequal lengths have no rows in common, and all go to the first worker.
    """
    if any(len(tensor) != len(batch[0]) for tensor in batch):
        return [tensor[:0] if rank else tensor for tensor in batch]
    return [np.ascontiguousarray(tensor[rank::workers]) for tensor in batch]


class Cursor:
    """Reads runs in pieces of any whole number of batches, and keeps the rest for the next read."""

    def __init__(self, runs: Iterator[Tensors]) -> None:
        self._runs = runs
        self._rest: Tensors | None = None
        self._lock = threading.Lock()

    def peek(self, rows: int, waits: bool = False) -> Tensors | None:
        """Return what the next read will give. Unless it `waits`, only if that is at hand."""
        if waits:
            self._rest = self._rest or next(self._runs, None)
        return self._rest and [tensor[:rows] for tensor in self._rest]

    def read_exactly(self, rows: int) -> Tensors | None:
        """Read across runs, and return fewer rows only at the end."""
        pieces = []
        while rows and (piece := self.read(rows)):
            pieces.append(piece)
            rows -= len(piece[0])
        return _joined(pieces) if len(pieces) > 1 else pieces[0] if pieces else None

    def read(self, rows: int) -> Tensors | None:
        with self._lock:
            run = self._rest or next(self._runs, None)
            if run is None:
                return None
            self._rest = [tensor[rows:] for tensor in run] if len(run[0]) > rows else None
            return [tensor[:rows] for tensor in run]
