"""Find in a traced step what no trial on one batch is sure to show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

_REDUCTIONS = {"Sum", "Mean", "Max", "Min", "Prod", "EuclideanNorm"}
_READS_NO_VALUE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
KNOWN_REDUCTION = "dtf_known_reduction"  # The name scope of Keras's own reduction of a loss.


def _sources(tensors: Iterable[Any]) -> Iterator[Any]:
    """Yield the operations on whose values these tensors depend."""
    pending, seen = [tensor.op for tensor in tensors], set()
    while pending:
        if (op := pending.pop()) not in seen and op.type not in _READS_NO_VALUE:
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs]
            yield op


def _pools_rows(op: Any) -> bool:
    if op.type not in _REDUCTIONS or "gradient" in op.name or KNOWN_REDUCTION in op.name:
        return False
    shape, axes = op.inputs[0].shape, tf.get_static_value(op.inputs[1])
    if not shape.rank or axes is None:
        return shape.rank != 0 and op.outputs[0].shape.rank == 0
    return shape[0] is None and any(axis % shape.rank == 0 for axis in axes.flat)


def gradients_pool_rows(function: Any, inputs: int) -> bool:
    """Whether a row's gradient depends on a total over the batch, as under the root of a mean.

    `function` takes so many `inputs`, and returns the gradients first.
    """
    batch = {tensor.op for tensor in function.inputs[:inputs]}
    count = len(tf.nest.flatten(function.structured_outputs[0], expand_composites=True))
    totals = (op.inputs[0] for op in _sources(function.outputs[:count]) if _pools_rows(op))
    return not batch.isdisjoint(_sources(totals))


def touches(graph: Any, first: int, variables: Sequence[Any]) -> bool:
    """Whether any operation from the `first` on reads or writes one of the variables."""
    handles = {id(variable.value.handle) for variable in variables}
    inner = {id(inside) for outside, inside in graph.captures if id(outside) in handles}
    return any(id(one) in inner for op in graph.get_operations()[first:] for one in op.inputs)
