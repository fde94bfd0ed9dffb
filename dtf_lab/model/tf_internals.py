"""TensorFlow's private names on the path of every step. Each has a contract test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.eager import context, execute


def view(tensor: Any) -> NDArray[Any]:
    """A tensor's values, without the copy that `numpy` makes."""
    return np.asarray(tensor._numpy())


def caller(concrete: Any, executor_name: str) -> Callable[..., list[NDArray[Any]]]:
    """Call a concrete function on arrays, at a tenth of the usual call's cost in Python."""
    eager = context.context()
    config = eager.function_call_options.config_proto_serialized
    attributes = ("executor_type", executor_name, "config_proto", config)
    name, outputs, captured = concrete.name, len(concrete.outputs), concrete.captured_inputs
    types = [spec.dtype.as_datatype_enum for spec in concrete.structured_input_signature[0]]
    tensor, device = tf.__internal__.EagerTensor, eager.device_name

    def call(*arrays: Any) -> list[NDArray[Any]]:
        inputs = [tensor(array, device, kind) for array, kind in zip(arrays, types, strict=True)]
        results = execute.quick_execute(name, outputs, inputs + captured, attributes, eager)
        return [view(result) for result in results or ()]

    call.owner = concrete  # type: ignore[attr-defined]  # TensorFlow forgets a function with it.
    return call
