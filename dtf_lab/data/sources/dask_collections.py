"""Dask DataFrames and arrays as a source."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.core import flatten

from dtf_lab.common.dask_internals import Task, TaskRef, empty_partition
from dtf_lab.common.errors import DataError
from dtf_lab.data import nesting
from dtf_lab.data.options import Name
from dtf_lab.data.sources import engines
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine, Graph


def _nested(paths: list[nesting.Path], *arrays: Any) -> Any:
    return nesting.assembled(zip(paths, map(np.asarray, arrays), strict=True))


class DaskSource(Source):
    """A Dask DataFrame, or Dask arrays whose blocks of rows match. `paths` say how they nest."""

    def __init__(self, *collections: Any, paths: Sequence[nesting.Path] = ((),)) -> None:
        self.collections, self._pair = collections, partial(_nested, list(paths))
        self._paths = paths
        self._is_frame = isinstance(collections[0], dd.DataFrame)
        if self._is_frame:
            self.frame, self.has_index = collections[0], True
            self.meta = empty_partition(collections[0])
        else:
            self.meta = self._pair(*(np.empty((0, *a.shape[1:]), a.dtype) for a in collections))
        self._graph: Graph = {}
        self._keys: list[Any] = []

    def select(self, columns: list[Name]) -> Source:
        return DaskSource(self.collections[0][columns]) if self._is_frame else self

    def in_batches(self, rows: int) -> Source:
        if self._is_frame or not _known_chunks(first := self.collections[0]) or not len(first):
            return self
        ends = {min(math.ceil(end / rows) * rows, len(first)) for end in np.cumsum(first.chunks[0])}
        sizes = tuple(np.diff(sorted({0, *ends})).tolist())
        return DaskSource(*(one.rechunk({0: sizes}) for one in self.collections), paths=self._paths)

    def open(self, engine: Engine) -> None:
        with engine.planning():
            ready = [c.optimize(fuse=False) if self._is_frame else c for c in self.collections]
            graph = engines.materialize(ready)
            outputs = list(zip(*(flatten(c.__dask_keys__()) for c in ready), strict=True))
        graph = engines.cull(graph, itertools.chain.from_iterable(outputs))
        if kept := engines.worth_keeping(graph, outputs):
            graph.update(engine.keep(graph, kept))
        self._keys = [keys[0] for keys in outputs]
        if not self._is_frame:
            name = f"dtf-pair-{uuid.uuid4().hex}"
            self._keys = [(name, index) for index in range(len(outputs))]
            for key, keys in zip(self._keys, outputs, strict=True):
                graph[key] = Task(key, self._pair, *map(TaskRef, keys))
        self._graph = graph
        self.partitions = len(self._keys)

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        keys = [self._keys[index] for index in indices]
        return engines.cull(self._graph, keys), keys

    def close(self) -> None:
        self._graph = {}


def _known_chunks(array: Any) -> bool:
    return not any(math.isnan(size) for size in array.chunks[0])


def _measured(arrays: list[Any]) -> list[Any]:
    """Give each array the rows of its blocks. Columns of one table share one reading of it."""
    lengths = [
        a.chunks[0]
        if _known_chunks(a)
        else [dask.delayed(len)(block) for block in a.to_delayed(optimize_graph=False).ravel()]
        for a in arrays
    ]
    return [
        da.Array(a.dask, a.name, (tuple(rows), *a.chunks[1:]), a.dtype)
        for a, rows in zip(arrays, dask.compute(*lengths), strict=True)
    ]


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
    if len(arrays) == 1:
        return arrays
    # As many partitions need not mean the same rows in each, so they are counted.
    arrays = arrays if all(map(_known_chunks, arrays)) else _measured(arrays)
    if len({len(array) for array in arrays}) > 1:
        lengths = " and ".join(str(len(array)) for array in arrays)
        raise DataError(f"The paired arrays differ in length: {lengths} rows.")
    return [array.rechunk({0: arrays[0].chunks[0]}) for array in arrays]
