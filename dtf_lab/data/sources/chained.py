"""Several sources, one after another."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Sequence
from typing import Any

import pandas as pd

from dtf_lab.common.errors import DataError
from dtf_lab.data.options import Name
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine
from dtf_lab.data.sources.graphs import Graph


class ListSource(Source):
    def __init__(self, sources: list[Source]) -> None:
        self.parts = sources
        self._starts: list[int] = []
        self.has_index = all(source.has_index for source in sources)
        self.repeatable = all(source.repeatable for source in sources)
        self.collections = [one for source in sources for one in source.collections]
        metas = [source.meta for source in sources]
        if all(isinstance(meta, pd.DataFrame) for meta in metas):
            for number, meta in enumerate(metas):
                if odd := set(meta.columns) ^ set(metas[0].columns):
                    raise DataError(
                        f"Sources 0 and {number} of the list differ in column {odd.pop()!r}. "
                        "Select the same columns in each."
                    )
            self.meta = pd.concat({str(meta.dtypes.tolist()): meta for meta in metas}.values())

    def select(self, columns: list[Name]) -> Source:
        return ListSource([source.select(columns) for source in self.parts])

    def twin(self) -> Source:
        twin = copy.copy(self)
        twin.parts = [source.twin() for source in self.parts]
        return twin

    def open(self, engine: Engine) -> None:
        for source in self.parts:
            source.open(engine)
        *self._starts, self.partitions = itertools.accumulate(
            (source.partitions for source in self.parts), initial=0
        )

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        wanted: dict[int, list[int]] = {}
        for index in indices:
            wanted.setdefault(bisect.bisect_right(self._starts, index) - 1, []).append(index)
        graph: Graph = {}
        keys: dict[int, Any] = {}
        for number, own in wanted.items():
            part, own_keys = self.parts[number].graph([i - self._starts[number] for i in own])
            graph.update(part)
            keys.update(zip(own, own_keys, strict=True))
        return graph, [keys[index] for index in indices]

    def hold(self, engine: Engine, most_bytes: int) -> None:
        for source in self.parts:
            source.hold(engine, most_bytes // len(self.parts))

    def forget(self) -> None:
        for source in self.parts:
            source.forget()

    def close(self) -> None:
        for source in self.parts:
            source.close()
