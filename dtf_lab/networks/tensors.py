"""An encoding's batches in TensorFlow's terms."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.data.blocks import Tensors
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.networks import hub, keras_internals, tf_internals

_SECONDS_PER_HANDOVER = 0.05


def current(variable: Any) -> NDArray[Any]:
    """Return a Keras variable's values without a copy. Only read them; `assign` leaves them be."""
    return tf_internals.read(variable.value)


def specs(encoding: Encoding) -> list[Any]:
    """Return one `tf.TensorSpec` per field."""
    return [
        tf.TensorSpec((encoding.batch_rows, *encoding.row_shape(f)), f.dtype)
        for f in encoding.fields
    ]


def layer_names(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Return the names made legal for Keras, which allows no slash and no duplicate."""
    found: list[str] = []
    for name in (name.replace("/", "_") for name in names):
        while name in found or name in taken:
            name += "_"
        found.append(name)
    return found


def _widened(model: Any, x: Any) -> Any:
    """Turn one number per row into a matrix of one column, if the first layer needs a matrix."""
    first = model.layers[0] if isinstance(model, keras.Sequential) and model.layers else None
    needs_matrix = isinstance(first, keras.layers.Dense | keras.layers.Flatten)
    if needs_matrix and tf.is_tensor(x) and x.dtype != tf.string:
        # An `Input` casts to its own type, and a detour through floats would round large ids.
        if not (x.dtype.is_floating or getattr(model, "inputs", None)):
            x = tf.cast(x, keras.config.floatx())
        return x[:, None] if x.shape.rank == 1 else x
    return x


def for_model(model: Any, encoding: Encoding, tensors: list[Any]) -> Any:
    """Pack a batch, in the structure that the model's inputs and outputs ask for."""
    batch: Any = encoding.pack(tensors)
    if all(field.role == "x" for field in encoding.fields):
        batch = (batch,)  # A tuple of inputs is no (x, y).
    x, *rest = list(batch)
    if encoding.fields[0].nested:
        x = _widened(model, x)
    inputs = keras_internals.input_structure(model)
    fields = encoding.role("x")
    takes_one = isinstance(inputs, keras.KerasTensor) or isinstance(model, keras.Sequential)
    if len(fields) == 1 and fields[0].name and not fields[0].nested:
        is_image_or_text = fields[0].form == "image" or fields[0].dtype == "string"
        if hub.preprocesses(model) or (takes_one and is_image_or_text):
            x = x[fields[0].name]
    if isinstance(x, dict) and inputs is not None and not isinstance(inputs, dict):
        names = [tensor.name for tensor in model.inputs]
        if set(names) == set(x):
            x = tf.nest.pack_sequence_as(inputs, [x[name] for name in names])
    outputs = keras_internals.output_structure(model)
    # A table's columns are dealt out to the outputs. Arrays come as the user arranged them.
    has_columns = any(not field.nested for field in encoding.role("y"))
    if has_columns and isinstance(outputs, list | tuple) and len(outputs) > 1:
        y, labels = rest[0], encoding.role("y")[0]
        if isinstance(y, dict) and set(y) == set(model.output_names):
            rest[0] = type(outputs)(y[name] for name in model.output_names)
        elif not isinstance(y, dict) and labels.shape == (len(outputs),):
            rest[0] = type(outputs)(tf.split(y, len(outputs), axis=1))
    # Keras would take a bare list of inputs for (x, y).
    return (x, *rest) if rest or isinstance(x, list | tuple) else x


def dataset(
    reader: Callable[[], AbstractContextManager[Callable[[int], Tensors | None]]],
    encoding: Encoding,
    batch_size: int,
) -> Any:
    """Return a dataset that takes several batches at a time from Python, and splits them.

    Each iteration enters `reader()`, which gives a function that reads up to a given number of
    rows.
    """

    def generate() -> Iterator[tuple[Any, ...]]:
        # A slow consumer gets few batches at a time, so that its progress is not overstated.
        size = batch_size
        with reader() as read:
            while piece := read(size):
                before = time.perf_counter()
                yield tuple(piece)
                if time.perf_counter() - before > _SECONDS_PER_HANDOVER:
                    size = max(size // batch_size // 2, 1) * batch_size
                elif len(piece[0]) == size:
                    size *= 2

    def cut(*run: Any) -> Any:
        return tf.data.Dataset.from_tensors(encoding.pack(list(run))).rebatch(batch_size)

    source = tf.data.Dataset.from_generator(generate, output_signature=tuple(specs(encoding)))
    options = tf.data.Options()
    # Each consumer has rows of its own already; a strategy that sharded them would drop some.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    options.experimental_optimization.inject_prefetch = False
    unconverted = tf.autograph.experimental.do_not_convert(cut)
    return source.flat_map(unconverted).with_options(options)
