"""Estimate a traced step's work from its graph. Nothing is timed, so that a seeded fit repeats."""

from __future__ import annotations

import math
from typing import Any

from dtf_lab.networks import tf_internals

_UNKNOWN_SIZE = 32  # Stands for a length that is left open, and for the turns of a loop.
_ELEMENT_COST = 8  # Writing a value takes about as long as so many multiplications in a matrix.
_FREE = {"Const", "Identity", "Placeholder", "ReadVariableOp", "Reshape", "ExpandDims", "Squeeze"}


def _size(tensor: Any, rows: int, skipped: int = 0) -> int:
    """The first size that is left open is taken for the batch's."""
    sizes = [] if tensor.shape.rank is None else tensor.shape.as_list()
    sizes = sizes[: len(sizes) - skipped]
    unknown = sizes.count(None)
    return math.prod(filter(None, sizes)) * (
        rows * _UNKNOWN_SIZE ** (unknown - 1) if unknown else 1
    )


def _cost(op: Any, rows: int) -> float:
    if op.type in _FREE or not op.outputs:
        return 0
    result = _size(op.outputs[0], rows)
    if "MatMul" in op.type or op.type == "Einsum":
        # Each of the three sizes of a product occurs in two of its three tensors.
        return math.sqrt(result * math.prod(_size(one, rows) for one in op.inputs[:2]))
    if "Conv" in op.type and "Backprop" not in op.type:  # Each of its gradients costs as much.
        return 3 * result * _size(op.inputs[1], rows, skipped=2 if "Depthwise" in op.type else 1)
    return _ELEMENT_COST * result


def _graph_cost(graph: Any, rows: int) -> float:
    total = 0.0
    for op in graph.get_operations():
        if "PyFunc" in op.type:
            return math.inf
        if inner := tf_internals.called_graphs(op):
            turns = _UNKNOWN_SIZE if "While" in op.type else 1
            total += turns * sum(_graph_cost(one, rows) for one in inner)
        else:
            total += _cost(op, rows)
    return total


def per_row(function: Any) -> float:
    """Return the multiplications that each further row adds to a step. Python code may cost any."""
    few, many = (_graph_cost(function.graph, rows) for rows in (1, 101))
    return math.inf if math.isinf(few) else (many - few) / 100
