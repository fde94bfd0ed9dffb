"""Wrappers for the private names of TensorFlow that dtf_lab uses. Each has a contract test."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python import _pywrap_tfe, pywrap_tfe
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.context import Context
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2

__all__ = ["Context", "pywrap_tfe"]

# The class and the method by which MultiWorkerMirroredStrategy starts its server.
JOINS_WORKERS = CollectiveAllReduceExtended, "_initialize_multi_worker"

# The functions that make random ops, each with the constant that can stand in for its numbers.
RANDOM_OPS = (
    (gen_random_ops, "random_uniform", 0.999),
    (gen_random_ops, "random_standard_normal", 0.5),
    (gen_random_ops, "truncated_normal", 0.5),
    (gen_stateless_random_ops_v2, "stateless_random_uniform_v2", 0.999),
    (gen_stateless_random_ops_v2, "stateless_random_normal_v2", 0.5),
    (gen_stateless_random_ops_v2, "stateless_truncated_normal_v2", 0.5),
)


def is_initialized(eager: Any = None) -> bool:
    return bool((eager or context.context())._initialized)


def reset_context() -> None:
    context._reset_context()


def eager_library() -> ctypes.CDLL:
    """Return the library that holds the C interface of eager execution."""
    return ctypes.CDLL(_pywrap_tfe.__file__)


def register_kernels() -> None:
    """Register XLA's kernels before nodes fork. Each would otherwise spend 12 MB on doing so."""
    folder = os.path.dirname(tf.__file__)
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL(os.path.join(folder, "libtensorflow_cc.so.2"))
        library["_ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv"]()


def view(tensor: Any) -> NDArray[Any]:
    """Return a tensor's values without the copy that `numpy` makes."""
    return np.asarray(tensor._numpy())


def read(variable: Any) -> NDArray[Any]:
    """Return a view of a `tf.Variable`'s values, at a tenth of the usual cost in Python."""
    kind = "dtype", variable.dtype.as_datatype_enum
    return view(
        execute.quick_execute(b"ReadVariableOp", 1, [variable.handle], kind, context.context())[0]
    )


def write(variable: Any, values: NDArray[Any]) -> None:
    """Assign values of the same shape to a `tf.Variable`, at a tenth of the usual cost."""
    eager, kind = context.context(), variable.dtype.as_datatype_enum
    inputs = [variable.handle, tf.__internal__.EagerTensor(values, eager.device_name, kind)]
    execute.quick_execute(
        b"AssignVariableOp", 0, inputs, ("dtype", kind, "validate_shape", True), eager
    )


def _attributes(executor_name: str) -> tuple[Any, ...]:
    config = context.context().function_call_options.config_proto_serialized
    return "executor_type", executor_name, "config_proto", config


def optimize_graph(concrete: Any, executor_name: str) -> None:
    """Optimize a function's graph without running it, so that a `caller`'s first call is quick.

    TensorFlow optimizes before it checks the arguments, so wrong ones stop it just after. A
    batch of no rows would not do: some kernels, such as 3D pooling's, crash the process on one.
    """
    if wrong := [tf.constant(1j) for _ in concrete.structured_input_signature[0]]:
        name, inputs = concrete.name, wrong + concrete.captured_inputs
        attributes, outputs = _attributes(executor_name), len(concrete.outputs)
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            execute.quick_execute(name, outputs, inputs, attributes, context.context())


def caller(concrete: Any, executor_name: str) -> Callable[..., list[NDArray[Any]]]:
    """Return a function that calls `concrete` on arrays, at a tenth of the usual cost in Python."""
    eager, attributes = context.context(), _attributes(executor_name)
    name, outputs, captured = concrete.name, len(concrete.outputs), concrete.captured_inputs
    types = [spec.dtype.as_datatype_enum for spec in concrete.structured_input_signature[0]]
    tensor, device = tf.__internal__.EagerTensor, eager.device_name

    def call(*arrays: Any) -> list[NDArray[Any]]:
        inputs = [tensor(array, device, kind) for array, kind in zip(arrays, types, strict=True)]
        results = execute.quick_execute(name, outputs, inputs + captured, attributes, eager)
        return [view(result) for result in results or ()]

    call.owner = concrete  # type: ignore[attr-defined]  # This keeps the function registered.
    return call


def called_graphs(op: Any) -> list[Any]:
    """Return the graphs of the functions that an op calls, such as a loop's body."""
    if not op.type.endswith(("If", "While", "Case", "PartitionedCall")):
        return []
    values = op.node_def.attr.values()
    names = (one.name for value in values for one in (value.func, *value.list.func) if one.name)
    graphs = (getattr(op.graph._get_function(name), "graph", None) for name in names)
    return [graph for graph in graphs if graph is not None]
