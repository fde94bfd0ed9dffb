"""Tables and arrays in this process, cut into partitions."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from typing import Any

import pandas as pd

from dtf_lab.common.dask_internals import DataNode
from dtf_lab.data import nesting
from dtf_lab.data.encoding.columns import as_table
from dtf_lab.data.options import Name
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine, Graph

_PARTITION_BYTES = 16 * 1024 * 1024


class MemorySource(Source):
    """A pandas DataFrame or NumPy arrays in tuples and dicts."""

    def __init__(self, data: Any, batch_rows: int = 1) -> None:
        self.data = data
        table = as_table(data)
        self._rows = len(nesting.first(data))
        sample = self._cut(0, 100)
        if isinstance(data, pd.DataFrame):
            row_bytes = sample.memory_usage(deep=True).sum() / max(len(sample), 1)
        else:
            row_bytes = sum(array[:1].nbytes for array in table.values())
        self.partitions = max(math.ceil(self._rows * row_bytes / _PARTITION_BYTES), 1)
        self._size = math.ceil(self._rows / self.partitions / batch_rows) * batch_rows
        if batch_rows > 1 and self._rows:
            self.partitions = math.ceil(self._rows / self._size)
        self._batch_rows = batch_rows
        self.meta = self._cut(0, 0)
        self.has_index = isinstance(data, pd.DataFrame)
        self._engine: Engine | None = None
        self._most_held = 0
        self.forget()

    def hold(self, engine: Engine, most_bytes: int) -> None:
        self._engine, self._most_held = engine, most_bytes // _PARTITION_BYTES

    def forget(self) -> None:
        self._name = f"dtf-rows-{uuid.uuid4().hex}"
        self._held: Graph = {}

    def close(self) -> None:
        self._engine = None
        self.forget()

    def _cut(self, start: int, stop: int) -> Any:
        if isinstance(self.data, pd.DataFrame):
            return self.data.iloc[start:stop]
        return nesting.mapped(lambda array: array[start:stop], self.data)

    def select(self, columns: list[Name]) -> Source:
        is_table = isinstance(self.data, pd.DataFrame)
        return MemorySource(self.data[columns], self._batch_rows) if is_table else self

    def in_batches(self, rows: int) -> Source:
        return MemorySource(self.data, rows)

    def lengths(self) -> list[int]:
        size, rows = self._size, range(self._rows)
        return [len(rows[index * size :][:size]) for index in range(self.partitions)]

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        size = self._size
        keys = [(self._name, index) for index in indices]
        held = self._held
        graph = {k: DataNode(k, self._cut(k[1] * size, (k[1] + 1) * size)) for k in keys}
        if self._engine and (new := [k for k in keys if k[1] < self._most_held and k not in held]):
            held.update(self._engine.keep(graph, new))
        return {key: held.get(key, node) for key, node in graph.items()}, keys
