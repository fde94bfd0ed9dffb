"""Everything that can be fed, seen as numbered partitions."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import os
import uuid
from collections.abc import Sequence
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.core import flatten

from dtf_lab.common.dask_internals import DataNode, Task, TaskRef, empty_partition
from dtf_lab.common.errors import ArgumentError, DataError, type_name
from dtf_lab.data.encoding.columns import as_table
from dtf_lab.data.options import Name
from dtf_lab.data.sources import graphs
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine
from dtf_lab.data.sources.graphs import Graph
from dtf_lab.data.sources.spark import SparkSource
from dtf_lab.readers import read, tables

_PARTITION_BYTES = 16 * 1024 * 1024


class MemorySource(Source):
    """A pandas DataFrame or a tuple of NumPy arrays."""

    def __init__(self, data: Any) -> None:
        self._data = data
        table = as_table(data)
        self._rows = len(data) if isinstance(data, pd.DataFrame) else len(data[0])
        sample = self._cut(0, 100)
        if isinstance(data, pd.DataFrame):
            row_bytes = sample.memory_usage(deep=True).sum() / max(len(sample), 1)
        else:
            row_bytes = sum(array[:1].nbytes for array in table.values())
        self.partitions = max(math.ceil(self._rows * row_bytes / _PARTITION_BYTES), 1)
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
        if isinstance(self._data, pd.DataFrame):
            return self._data.iloc[start:stop]
        arrays = tuple(array[start:stop] for array in self._data)
        return arrays if len(arrays) > 1 else arrays[0]

    def select(self, columns: list[Name]) -> Source:
        return MemorySource(self._data[columns]) if isinstance(self._data, pd.DataFrame) else self

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        size = math.ceil(self._rows / self.partitions)
        keys = [(self._name, index) for index in indices]
        held = self._held
        graph = {k: DataNode(k, self._cut(k[1] * size, (k[1] + 1) * size)) for k in keys}
        if self._engine and (new := [k for k in keys if k[1] < self._most_held and k not in held]):
            held.update(self._engine.keep(graph, new))
        return {key: held.get(key, node) for key, node in graph.items()}, keys


def _pair(*arrays: Any) -> Any:
    return tuple(map(np.asarray, arrays)) if len(arrays) > 1 else np.asarray(arrays[0])


class DaskSource(Source):
    """A Dask DataFrame, or Dask arrays whose blocks of rows match."""

    def __init__(self, *collections: Any) -> None:
        self.collections = collections
        self._is_frame = isinstance(collections[0], dd.DataFrame)
        if self._is_frame:
            self.frame, self.has_index = collections[0], True
            self.meta = empty_partition(collections[0])
        else:
            self.meta = _pair(*(np.empty((0, *a.shape[1:]), a.dtype) for a in collections))
        self._graph: Graph = {}
        self._keys: list[Any] = []

    def select(self, columns: list[Name]) -> Source:
        return DaskSource(self.collections[0][columns]) if self._is_frame else self

    def open(self, engine: Engine) -> None:
        with engine.planning():
            ready = [c.optimize(fuse=False) if self._is_frame else c for c in self.collections]
            graph = graphs.materialize(ready)
            outputs = list(zip(*(flatten(c.__dask_keys__()) for c in ready), strict=True))
        graph = graphs.cull(graph, itertools.chain.from_iterable(outputs))
        if kept := graphs.worth_keeping(graph, outputs):
            graph.update(engine.keep(graph, kept))
        self._keys = [keys[0] for keys in outputs]
        if not self._is_frame:
            name = f"dtf-pair-{uuid.uuid4().hex}"
            self._keys = [(name, index) for index in range(len(outputs))]
            for key, keys in zip(self._keys, outputs, strict=True):
                graph[key] = Task(key, _pair, *map(TaskRef, keys))
        self._graph = graph
        self.partitions = len(self._keys)

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        keys = [self._keys[index] for index in indices]
        return graphs.cull(self._graph, keys), keys

    def close(self) -> None:
        self._graph = {}


class ListSource(Source):
    """Several sources, one after another."""

    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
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
        return ListSource([source.select(columns) for source in self._sources])

    def twin(self) -> Source:
        twin = copy.copy(self)
        twin._sources = [source.twin() for source in self._sources]
        return twin

    def open(self, engine: Engine) -> None:
        for source in self._sources:
            source.open(engine)
        *self._starts, self.partitions = itertools.accumulate(
            (source.partitions for source in self._sources), initial=0
        )

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        wanted: dict[int, list[int]] = {}
        for index in indices:
            wanted.setdefault(bisect.bisect_right(self._starts, index) - 1, []).append(index)
        graph: Graph = {}
        keys: dict[int, Any] = {}
        for number, own in wanted.items():
            part, own_keys = self._sources[number].graph([i - self._starts[number] for i in own])
            graph.update(part)
            keys.update(zip(own, own_keys, strict=True))
        return graph, [keys[index] for index in indices]

    def hold(self, engine: Engine, most_bytes: int) -> None:
        for source in self._sources:
            source.hold(engine, most_bytes // len(self._sources))

    def forget(self) -> None:
        for source in self._sources:
            source.forget()

    def close(self) -> None:
        for source in self._sources:
            source.close()


def _known_chunks(array: Any) -> bool:
    return not any(math.isnan(size) for size in array.chunks[0])


def aligned_arrays(given: Sequence[Any]) -> list[Any]:
    """Dask arrays of whole rows, with the same rows in each one's blocks."""
    arrays = [a.to_dask_array() if isinstance(a, dd.DataFrame | dd.Series) else a for a in given]
    arrays = [a if isinstance(a, da.Array) else da.from_array(np.asarray(a)) for a in arrays]
    for number, array in enumerate(arrays):
        if any(math.isnan(size) for size in array.shape[1:]):
            array = array.copy().compute_chunk_sizes()
        if any(len(chunks) > 1 for chunks in array.chunks[1:]):
            array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
        arrays[number] = array
    from_one_frame = not any(map(_known_chunks, arrays)) and (
        len({array.numblocks[0] for array in arrays}) == 1
    )
    if len(arrays) == 1 or from_one_frame:
        return arrays
    arrays = [a if _known_chunks(a) else a.copy().compute_chunk_sizes() for a in arrays]
    if len({len(array) for array in arrays}) > 1:
        lengths = " and ".join(str(len(array)) for array in arrays)
        raise DataError(f"The paired arrays differ in length: {lengths} rows.")
    return [array.rechunk({0: arrays[0].chunks[0]}) for array in arrays]


def is_spark(data: Any) -> bool:
    return type(data).__module__.startswith("pyspark.sql") and hasattr(data, "mapInArrow")


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def as_source(data: Any) -> Source:
    if type(data).__name__ == "Prepared":
        raise ArgumentError(
            "Prepared rows serve fit, search, evaluate and explain, each by themselves. Here, pass "
            "the data that they were made from."
        )
    if _is_path(data) or (isinstance(data, list) and data and all(map(_is_path, data))):
        data = read(data)
    if not is_spark(data) and (frame := tables.from_stream(data)) is not None:
        data = frame
    if isinstance(data, pd.Series | dd.Series):
        data = data.to_frame()
    if isinstance(data, pd.DataFrame):
        return MemorySource(data)
    if isinstance(data, dd.DataFrame):
        return DaskSource(data)
    if is_spark(data):
        return SparkSource(data)
    if isinstance(data, list) and data:
        return ListSource([as_source(item) for item in data])
    arrays = data if isinstance(data, tuple) else (data,)
    local, lazy = np.ndarray | pd.Series | pd.DataFrame, da.Array | dd.Series | dd.DataFrame
    if 1 <= len(arrays) <= 3 and all(isinstance(a, local | lazy) and a.ndim for a in arrays):
        if all(isinstance(array, local) for array in arrays):
            return MemorySource(tuple(np.asarray(array) for array in arrays))
        return DaskSource(*aligned_arrays(arrays))
    what = "an empty list" if isinstance(data, list) else type_name(data)
    raise ArgumentError(
        f"Cannot feed {what}. Pass a Dask, pandas, Polars or Spark DataFrame, an Arrow or DuckDB "
        "table, a Dask or NumPy array, an (x, y) pair of arrays, a path, or a list of those."
    )
