"""Messages about the segments that Dask workers hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.tables.table import Segment, Table
from dtf_lab.protocol.messages import T, ToAgent, ToScheduler

COPIES = 2
KEEPER = "scheduler"  # It holds the segments that no Dask worker can.
Found = tuple[NDArray[np.intp], NDArray[Any]]


@dataclass(frozen=True)
class Holding:
    """What a model has on the cluster. `unfiled` gives the dataset of each segment in no folder."""

    datasets: frozenset[str] = frozenset()
    unfiled: dict[str, str] = field(default_factory=dict)
    nbytes: int = 0

    @classmethod
    def of(cls, tables: Sequence[Table]) -> Holding:
        held = [(table, one) for table in tables for one in table.segments if one.dataset]
        return cls(
            frozenset(one.dataset for _, one in held),
            {one.name: one.dataset for _, one in held if not one.folder},
            sum(one.rows * (8 + 4 * table.width) for table, one in held if not one.folder),
        )


class HoldTables(ToScheduler[None]):
    """These are the datasets that a fit needs for as long as its driver runs."""

    job: str
    datasets: set[str]


class LeaseTables(ToScheduler[None]):
    """Keep what a model of that run holds, until the lease ends or the client leaves."""

    lease: str
    client: str
    run: str
    holding: Holding


class EndLease(ToScheduler[None]):
    """`rescued` says that the client has a copy of its own, so a stop need make no other."""

    lease: str
    rescued: bool = False


class TablesSaved(ToScheduler[None]):
    """These segments, and no others, are now in their folder."""

    segments: list[Segment]


class FindSegments(ToScheduler[list[Segment]]):
    """Answered with the same segments, with their present holders and any folder that has them."""

    segments: list[Segment]


class ListLeased(ToScheduler[list[str]]):
    """The runs of which another client has a model, or trains one, that is nowhere else."""

    client: str


class EndShardedFits(ToScheduler[None]):
    """Cancel them. Answered once their drivers have handed in their models."""

    cluster: str


class AskKeeper(ToScheduler[T]):
    """Ask the scheduler as the holder `KEEPER`."""

    message: ToAgent[T]


class FindRoom(ToScheduler[dict[str, int]]):
    """The bytes that each ps node has for tables."""


class AskPeer(ToAgent[T | None]):
    """Answered with None if that Dask worker does not answer."""

    dask_worker: str
    message: ToAgent[T]


class LookUp(ToAgent[list[Found | None]]):
    segments: list[Segment]
    ids: NDArray[np.int64]


class WriteSegment(ToAgent[bool]):
    """Answered with False if the holder lacks the rows, or does not see the file `witness`."""

    segment: Segment
    folder: str
    options: Mapping[str, Any] | None
    witness: str
