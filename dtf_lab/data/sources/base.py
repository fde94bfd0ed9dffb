"""What the feed asks of every kind of source."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from dtf_lab.data.options import Name
from dtf_lab.data.sources.engines import Engine, Graph


class Source:
    """Data in partitions, which Dask computes on demand."""

    partitions: int
    meta: Any = None  # An empty partition, if one is known without computing.
    frame: Any = None  # The Dask DataFrame that it is, if it is one.
    collections: Sequence[Any] = ()  # The Dask collections that it reads.
    has_index = False
    repeatable = True  # Whether Dask can compute a partition again by itself.

    def select(self, columns: list[Name]) -> Source:
        """Return a source that need not read any other columns."""
        return self

    def in_batches(self, rows: int) -> Source:
        """Return a source whose partitions hold whole batches, if their lengths are known."""
        return self

    def twin(self) -> Source:
        """Return a closed copy, for a reader that opens and closes it in its own time."""
        return copy.copy(self)

    def open(self, engine: Engine) -> None:
        pass

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        """Return a task graph and the key of each wanted partition in it."""
        raise NotImplementedError

    def lengths(self) -> list[int] | None:
        """Return the rows of each partition, if they are known without computing."""
        return None

    def hold(self, engine: Engine, most_bytes: int) -> None:
        """Let partitions that start in this process stay on Dask once they have been sent."""

    def forget(self) -> None:
        """Release the partitions that `hold` has left on Dask."""

    def close(self) -> None:
        pass
