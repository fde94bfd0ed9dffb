"""A source whose partitions are joined or cut up, to a size that is worth a task."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat

from dtf_lab.common.dask_internals import GraphNode, Task, TaskRef
from dtf_lab.data import nesting
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine
from dtf_lab.data.sources.graphs import Graph


def _joined(*partitions: Any) -> Any:
    if isinstance(partitions[0], pd.DataFrame):
        return concat([one for one in partitions if len(one)] or [partitions[0]], ignore_order=True)
    return nesting.mapped(lambda *arrays: np.concatenate(arrays), *partitions)


def _slice(partition: Any, number: int, of: int) -> Any:
    if isinstance(partition, tuple | dict):
        return nesting.mapped(lambda array: _slice(array, number, of), partition)
    rows = slice(len(partition) * number // of, len(partition) * (number + 1) // of)
    return partition.iloc[rows] if isinstance(partition, pd.DataFrame) else partition[rows]


class Regrouped(Source):
    """Either so many neighbours are `joined`, or each partition is cut into `slices`."""

    def __init__(self, source: Source, joined: int = 1, slices: int = 1) -> None:
        self._source, self._joined, self._slices = source, joined, slices
        self.meta, self.collections = source.meta, source.collections
        self.repeatable = source.repeatable
        self.partitions = math.ceil(source.partitions / joined) * slices

    def twin(self) -> Source:
        return Regrouped(self._source.twin(), self._joined, self._slices)

    def open(self, engine: Engine) -> None:
        self._source.open(engine)

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        name = f"dtf-rows-{uuid.uuid4().hex}"
        keys = [(name, index) for index in indices]
        if self._slices > 1:
            wholes = list(dict.fromkeys(index // self._slices for index in indices))
            graph, own = self._source.graph(wholes)
            for key in keys:
                whole, number = divmod(key[1], self._slices)
                cut = partial(_slice, number=number, of=self._slices)
                graph[key] = Task(key, cut, TaskRef(own[wholes.index(whole)]))
            return graph, keys
        graph = {}
        for key in keys:
            first = key[1] * self._joined
            part, own = self._source.graph(
                range(first, min(first + self._joined, self._source.partitions))
            )
            # As one task, since it is Dask's work for each that makes small partitions slow.
            inner = [part.pop(k) for k, node in list(part.items()) if isinstance(node, GraphNode)]
            graph |= part | {
                key: Task.fuse(*inner, Task(key, _joined, *map(TaskRef, own)), key=key)
            }
        return graph, keys

    def hold(self, engine: Engine, most_bytes: int) -> None:
        self._source.hold(engine, most_bytes)

    def forget(self) -> None:
        self._source.forget()

    def close(self) -> None:
        self._source.close()
