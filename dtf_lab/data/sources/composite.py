"""Sources that are made of others: chained, or with their partitions joined or cut up."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from dtf_lab.common.dask_internals import GraphNode, Task, TaskRef
from dtf_lab.common.errors import DataError
from dtf_lab.data import nesting
from dtf_lab.data.options import Name
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine, Graph


class _Composite(Source):
    """A source that is made of other sources."""

    def __init__(self, parts: list[Source]) -> None:
        self.parts = parts
        self.repeatable = all(source.repeatable for source in parts)
        self.collections = [one for source in parts for one in source.collections]

    def twin(self) -> Source:
        twin = copy.copy(self)
        twin.parts = [source.twin() for source in self.parts]
        return twin

    def open(self, engine: Engine) -> None:
        for source in self.parts:
            source.open(engine)

    def hold(self, engine: Engine, most_bytes: int) -> None:
        for source in self.parts:
            source.hold(engine, most_bytes // len(self.parts))

    def forget(self) -> None:
        for source in self.parts:
            source.forget()

    def close(self) -> None:
        for source in self.parts:
            source.close()


class ListSource(_Composite):
    """Several sources, one after another."""

    def __init__(self, sources: list[Source]) -> None:
        super().__init__(sources)
        self._starts: list[int] = []
        self.has_index = all(source.has_index for source in sources)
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

    def open(self, engine: Engine) -> None:
        super().open(engine)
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


def joined(*partitions: Any) -> Any:
    if isinstance(partitions[0], pd.DataFrame):
        return concat([one for one in partitions if len(one)] or [partitions[0]], ignore_order=True)
    return nesting.mapped(lambda *arrays: np.concatenate(arrays), *partitions)


def _slice(partition: Any, number: int, of: int) -> Any:
    if isinstance(partition, tuple | dict):
        return nesting.mapped(lambda array: _slice(array, number, of), partition)
    rows = slice(len(partition) * number // of, len(partition) * (number + 1) // of)
    return partition.iloc[rows] if isinstance(partition, pd.DataFrame) else partition[rows]


class Regrouped(_Composite):
    """A source with neighbouring partitions joined, or each cut up, to a size worth a task."""

    def __init__(self, source: Source, joined: int = 1, slices: int = 1) -> None:
        super().__init__([source])
        self.meta, self._joined, self._slices = source.meta, joined, slices
        self.partitions = math.ceil(source.partitions / joined) * slices

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        (source,) = self.parts
        name = f"dtf-rows-{uuid.uuid4().hex}"
        keys = [(name, index) for index in indices]
        if self._slices > 1:
            wholes = list(dict.fromkeys(index // self._slices for index in indices))
            graph, own = source.graph(wholes)
            for key in keys:
                whole, number = divmod(key[1], self._slices)
                cut = partial(_slice, number=number, of=self._slices)
                graph[key] = Task(key, cut, TaskRef(own[wholes.index(whole)]))
            return graph, keys
        graph = {}
        for key in keys:
            first = key[1] * self._joined
            part, own = source.graph(range(first, min(first + self._joined, source.partitions)))
            # As one task, since it is Dask's work for each that makes small partitions slow.
            inner = [part.pop(k) for k, node in list(part.items()) if isinstance(node, GraphNode)]
            graph |= part | {key: Task.fuse(*inner, Task(key, joined, *map(TaskRef, own)), key=key)}
        return graph, keys
