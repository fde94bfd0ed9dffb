"""A table as a description: how its rows begin, and the segments of those that were trained."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.encoding.spec import Arrays
from dtf_lab.data.hashing import mixed
from dtf_lab.data.store.pieces import Span

POOL_ROWS = 1024
SEGMENT_BYTES = 2**25


@dataclass(frozen=True, eq=False)
class Segment:
    """So many `rows`, sorted by their ids from `low` to `high`: `ids`, `values` and `slots`.

    They are in `arrays`, or with the `holders` as a block of a `dataset`, or in a file in `folder`.
    """

    rows: int
    low: int
    high: int
    name: str = field(default_factory=lambda: f"rows-{uuid.uuid4().hex}.arrow")
    arrays: Arrays | None = None
    dataset: str = ""
    block: int = 0
    holders: tuple[str, ...] = ()
    folder: str = ""
    options: Mapping[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, arrays: Arrays) -> Segment:
        ids = arrays["ids"]
        return cls(len(ids), int(ids[0]), int(ids[-1]), arrays=arrays)

    @property
    def span(self) -> Span:
        return Span(self.block, self.rows, 0, self.rows)


class Lease:
    """While this exists, the cluster keeps the segments of the tables that refer to it.

    `filed` has those that were copied to a folder when their cluster stopped, by name.
    """

    def __init__(self, filed: dict[str, Segment] | None = None) -> None:
        self.filed = filed or {}
        self.route: Any = None
        self.scratch: Any = None  # What keeps that folder in being.

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.filed,)


@dataclass(frozen=True, eq=False)
class Table:
    """A later segment overrules an earlier one. A row that none holds is drawn from the `pool`.

    `optimizer` names the kind whose state the segments' `slots` are.
    """

    rows: int
    pool: NDArray[np.float32]
    segments: tuple[Segment, ...] = ()
    optimizer: str = ""
    cluster: str = ""
    lease: Lease = field(default_factory=Lease)

    @property
    def width(self) -> int:
        return int(self.pool.shape[1])

    @property
    def nbytes(self) -> int:
        """What this description itself holds."""
        arrays = (array for one in self.segments for array in (one.arrays or {}).values())
        return self.pool.nbytes + sum(array.nbytes for array in arrays)

    @property
    def datasets(self) -> set[str]:
        return {segment.dataset for segment in self.segments if segment.dataset}

    def holding(self, values: NDArray[Any]) -> Table:
        if values.shape != (self.rows, self.width):
            raise ValueError(f"The table has shape {self.rows, self.width}, not {values.shape}.")
        arrays: Arrays = {"ids": np.arange(self.rows), "values": np.asarray(values, np.float32)}
        arrays["slots"] = np.empty((self.rows, 0), np.float32)
        return replace(self, segments=(Segment.of(arrays),), optimizer="")

    def first_rows(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        """Each id walks through the pool from a start and with a stride of its own."""
        hashes, columns = mixed(ids)[:, None], np.arange(self.width, dtype=np.int32)
        start, stride = hashes.astype(np.int32), (hashes >> 32).astype(np.int32) | 1
        return self.pool.take(((start + stride * columns) & POOL_ROWS - 1) * self.width + columns)


def look_up(arrays: Arrays, ids: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Which of these ids a segment has, and their values."""
    places = np.minimum(np.searchsorted(arrays["ids"], ids), len(arrays["ids"]) - 1)
    found = np.flatnonzero(arrays["ids"][places] == ids)
    return found, arrays["values"][places[found]]
