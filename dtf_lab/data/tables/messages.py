"""Messages about the segments that Dask workers hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.tables.table import Segment
from dtf_lab.protocol.messages import T, ToAgent, ToScheduler

Found = tuple[NDArray[np.intp], NDArray[Any]]


class DropRows(ToScheduler[None]):
    """The job no longer needs these datasets."""

    datasets: list[str]
    job: str


class KeepTables(ToScheduler[None]):
    """Keep the datasets of a run's result, in place of any before, until the cluster stops."""

    job: str
    datasets: list[str]
    saved: bool


class TablesSaved(ToScheduler[None]):
    datasets: list[str]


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
