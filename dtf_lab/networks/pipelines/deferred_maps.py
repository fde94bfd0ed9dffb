"""Maps that the workers apply to batches after the driver has put those in order.

Everything here is plain data, which `splitting.py` takes from a dataset.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common.pickling import Pickled
from dtf_lab.networks.pipelines import data_internals, python_functions

Function = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class SeedState:
    """The variable from which a Keras layer draws its seeds. Equal keys mean the same variable."""

    key: int
    values: NDArray[Any]


@dataclass(frozen=True)
class TracedMap:
    """The graph of a map's function. Its `inputs` are an element's tensors, then `captured`."""

    graph: bytes
    inputs: list[str]
    outputs: list[str]
    captured: list[NDArray[Any] | SeedState]
    functions: Pickled  # The Python functions that it calls.


@dataclass(frozen=True)
class ForEachRow:
    """The maps that came before a `batch`."""

    stages: Stages
    dtypes: list[str]  # Of their results.


@dataclass(frozen=True)
class Stage:
    """Replaces `count` of an element's tensors, from `start` on, with what `work` makes of them."""

    work: TracedMap | ForEachRow
    start: int
    count: int


Stages = tuple[Stage, ...]


class _Builder:
    """Rebuilds maps with seeds of their own. Equal seeds stay equal, as paired flips need."""

    def __init__(self, salt: Sequence[int]) -> None:
        self._salt = zlib.crc32(np.array(salt, np.int64).tobytes()) >> 1
        self._variables: dict[int, Any] = {}

    def _captured(self, value: NDArray[Any] | SeedState) -> Any:
        if not isinstance(value, SeedState):
            return tf.constant(value)
        if value.key not in self._variables:
            self._variables[value.key] = tf.Variable(value.values ^ np.array([self._salt, 0]))
        return self._variables[value.key].handle

    def _traced(self, work: TracedMap) -> Function:
        graph = tf.compat.v1.GraphDef.FromString(work.graph)
        for node in (*graph.node, *(n for one in graph.library.function for n in one.node_def)):
            if "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i):
                node.attr["seed2"].i ^= self._salt
        called = python_functions.attach(graph, work.functions)
        function = data_internals.function_of(graph, work.inputs, work.outputs)
        function.dtf_lab_functions = called
        captured = [*map(self._captured, work.captured)]
        return lambda tensors: list(function(*tensors, *captured))

    def _for_each_row(self, work: ForEachRow) -> Function:
        inner, dtypes = self.chain(work.stages), [*map(tf.as_dtype, work.dtypes)]
        # Rows that ran side by side would take their seeds in any order, and so break up pairs.
        return partial(tf.map_fn, inner, fn_output_signature=dtypes, parallel_iterations=1)

    def chain(self, stages: Stages) -> Function:
        functions = [
            self._traced(one.work)
            if isinstance(one.work, TracedMap)
            else self._for_each_row(one.work)
            for one in stages
        ]

        @tf.autograph.experimental.do_not_convert
        def apply(tensors: list[Any], keeps: Any = self._variables) -> list[Any]:
            tensors = list(tensors)
            for stage, function in zip(stages, functions, strict=True):
                own = slice(stage.start, stage.start + stage.count)
                tensors[own] = function(tensors[own])
            return tensors

        return apply


def compiled(stages: Stages, salt: Sequence[int]) -> Callable[[list[Any]], list[NDArray[Any]]]:
    """Return a function that applies the maps to a batch. Each `salt` gives other draws."""
    with tf.device("CPU:0"):
        apply = _Builder(salt).chain(stages)
    traced: list[Any] = []  # A second trace would draw the first one's numbers again.

    def call(batch: list[Any]) -> list[NDArray[Any]]:
        with tf.device("CPU:0"):
            tensors = [
                tf.constant(one, tf.string if one.dtype == object else None) for one in batch
            ]
            if not traced:
                specs = [tf.TensorSpec(None, one.dtype) for one in tensors]
                function = tf.function(lambda *given: apply([*given]), autograph=False)
                traced.append(function.get_concrete_function(*specs))
            return [data_internals.array_of(one) for one in traced[0](*tensors)]

    return call
