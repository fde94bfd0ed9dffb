"""Split a dataset into the steps that fix its order and the costly maps that can come after them.

A map of single elements commutes with every step that only orders, picks or groups elements without
looking at them. So the driver can run those steps on the map's inputs, such as file names, and get
the very batches that the whole dataset would have. A step that is on no list here ends the search,
and it runs in the driver with all that comes before it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dtf_lab.networks.pipelines import data_internals, graphs, python_functions
from dtf_lab.networks.pipelines.deferred_maps import (
    ForEachRow,
    SeedState,
    Stage,
    Stages,
    TracedMap,
)

# Ops with state that another process may run: they read files, draw numbers or call functions.
_PORTABLE = re.compile(
    r"ReadFile|Assert|PrintV2|.*Random.*|TruncatedNormal|Multinomial|SampleDistortedBoundingBox.*"
    r"|(Read|Assign)VariableOp|.*PyFunc.*|If|While|Case|StatefulPartitionedCall"
)
_COSTLY = re.compile(
    r"ReadFile|Decode(?!CSV|Raw|Base64).*|Resize.*|ScaleAndTranslate|ImageProjectiveTransform.*"
    r"|CropAndResize|Adjust.*|.*Conv.*|.*FFT.*|.*MatMul.*|Einsum|Matrix(Inverse|Solve)|Svd|.*While"
    r"|AudioSpectrogram|Mfcc|.*PyFunc.*"
)
_MANY_OPS = 100


class Split(NamedTuple):
    head: Any  # The dataset that the driver reads.
    maps: Stages = ()


def _ops(graph: Any) -> Iterator[str]:
    yield from (node.op for node in graph.node)
    yield from (node.op for function in graph.library.function for node in function.node_def)


def _is_portable(op: str) -> bool:
    is_own = hasattr(tf.raw_ops, op) and "Dataset" not in op
    return is_own and (not data_internals.is_stateful(op) or bool(_PORTABLE.fullmatch(op)))


def _specs(dataset: Any) -> list[Any]:
    return tf.nest.flatten(dataset.element_spec)


def _is_dense(dataset: Any) -> bool:
    return all(isinstance(spec, tf.TensorSpec) for spec in _specs(dataset))


def _traced(function: Any, may_be_steered: bool) -> TracedMap | None:
    """Return a map's function as data, unless it reads something that only this process has."""
    graph = function.graph.as_graph_def()
    seeds = {id(v.handle): v for v in function.graph.variables if "seed_generator_state" in v.name}
    captured: list[Any] = []
    for tensor in function.captured_inputs:
        if (variable := seeds.get(id(tensor))) is not None:
            captured.append(SeedState(id(tensor), variable.numpy()))
        elif tensor.dtype in (tf.resource, tf.variant):  # Such as a variable or a lookup table.
            return None
        else:
            captured.append(np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype))
    called = python_functions.called_by(graph).values()
    is_contained = all(python_functions.is_self_contained(one, may_be_steered) for one in called)
    if not (is_contained and all(map(_is_portable, _ops(graph)))):
        return None
    inputs, outputs = ([one.name for one in some] for some in (function.inputs, function.outputs))
    return TracedMap(
        graph.SerializeToString(), inputs, outputs, captured, python_functions.pack(graph)
    )


def _map(dataset: Any, source: Any, may_be_steered: bool) -> Split:
    function = data_internals.map_function(dataset)
    if not (
        _is_dense(source) and _is_dense(dataset) and (traced := _traced(function, may_be_steered))
    ):
        return Split(dataset)
    before, ops = _split(source, may_be_steered), list(_ops(function.graph.as_graph_def()))
    is_costly = before.maps or len(ops) >= _MANY_OPS or any(map(_COSTLY.fullmatch, ops))
    if not is_costly:
        return Split(dataset)
    return Split(before.head, (*before.maps, Stage(traced, 0, len(_specs(source)))))


def _zip(dataset: Any, sources: list[Any], parts: list[Split]) -> Split:
    if not (_is_dense(dataset) and any(part.maps for part in parts)):
        return Split(dataset)
    maps: list[Stage] = []
    start = 0
    for part, source in zip(parts, sources, strict=True):
        maps += [replace(stage, start=stage.start + start) for stage in part.maps]
        start += len(_specs(source))
    return Split(tf.data.Dataset.zip(tuple(part.head for part in parts)), tuple(maps))


def _split(dataset: Any, may_be_steered: bool) -> Split:
    kind, sources = data_internals.dataset_kind(dataset), data_internals.dataset_inputs(dataset)
    if kind in ("Map", "ParallelMap"):
        return _map(dataset, sources[0], may_be_steered)
    if kind == "Zip":
        return _zip(dataset, sources, [_split(one, may_be_steered) for one in sources])
    if (
        kind not in data_internals.REPEATABLE_STEPS
        or not (before := _split(sources[0], may_be_steered)).maps
    ):
        return Split(dataset)
    head, maps = before.head, before.maps
    if kind in ("Batch", "ParallelBatch"):
        if not all(spec.shape.is_fully_defined() for spec in _specs(head)):
            return Split(dataset)
        rows = ForEachRow(maps, [spec.dtype.name for spec in _specs(dataset)])
        maps = (Stage(rows, 0, len(_specs(head))),)
    seeds = graphs.seed_generator(dataset) if kind == "Shuffle" else None
    return Split(data_internals.REPEATABLE_STEPS[kind](dataset, head, seeds), maps)


def split(dataset: Any, may_be_steered: bool = True) -> Split:
    """Return the split, which has no `maps` if nothing costly can be left to the workers.

    Args:
        may_be_steered: Whether the user's code runs during the fit, as a callback's does.
    """
    try:
        return _split(dataset, may_be_steered)
    except (tf.errors.OpError, ValueError, KeyError):  # Such as a graph of over 2 GB.
        return Split(dataset)
