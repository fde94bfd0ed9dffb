"""Wrappers for the private names of `tf.data` and of Keras's data adapters that dtf_lab uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from keras.src.trainers.data_adapters import get_data_adapter as data_adapter
from keras.src.trainers.epoch_iterator import EpochIterator
from numpy.typing import NDArray
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, execute, wrap_function
from tensorflow.python.eager.cancellation import CancellationManager
from tensorflow.python.framework import op_def_registry
from tensorflow.python.ops import script_ops

from dtf_lab.networks import tf_internals

__all__ = ["CancellationManager", "data_adapter"]


def epoch_iterator(adapter: Any, open_pass: Callable[[], Any], steps: int | None) -> Any:
    """Return Keras's iterator of epochs, which takes its batches from `open_pass`."""
    epochs = EpochIterator(adapter, steps_per_epoch=steps)
    epochs._get_iterator = open_pass
    return epochs


def executions(epochs: Any) -> Iterator[Any]:
    """Yield the iterator of batches once for each execution of an epoch."""
    return (batches for _, _, batches in epochs._enumerate_iterator())


def skip_epoch(epochs: Any) -> None:
    """Call an epoch's hooks and begin its passes, but read no batch."""
    for _ in epochs._enumerate_iterator():
        if epochs.num_batches is None:
            return epochs.data_adapter.on_epoch_end()


def element_reader(iterator: Any, cancellation: Any) -> Callable[[], list[NDArray[Any]]]:
    """Return a quick `next` for a dataset's iterator, which `cancellation` can interrupt."""
    types = [one.as_datatype_enum for one in iterator._flat_output_types]
    attributes = "output_types", types, "output_shapes", [None] * len(types)

    def read() -> list[NDArray[Any]]:
        inputs, eager = [iterator._iterator_resource], context.context()
        found = execute.execute_with_cancellation(
            b"IteratorGetNext", len(types), inputs, attributes, eager, cancellation
        )
        return [*map(array_of, found)]

    return read


def array_of(tensor: Any) -> NDArray[Any]:
    """A single text would otherwise become an array of fixed width, and lose trailing zeros."""
    is_one_text = tensor.dtype == tf.string and not tensor.shape.rank
    return tf_internals.view(tensor[None]).reshape(()) if is_one_text else tf_internals.view(tensor)


def dataset_kind(dataset: Any) -> str:
    """Return the name of a dataset's last step, such as "Shuffle", or "" for the user's own."""
    kind = type(dataset)
    is_own = kind.__module__.startswith("tensorflow.python.data.ops.")
    return kind.__name__.strip("_").removesuffix("Dataset") if is_own else ""


def dataset_inputs(dataset: Any) -> list[Any]:
    return list(dataset._inputs())


def map_function(dataset: Any) -> Any:
    return dataset._map_func.function


def batch_size(dataset: Any) -> int:
    return int(dataset._batch_size) if dataset_kind(dataset).endswith("Batch") else 0


def shuffle_settings(dataset: Any) -> tuple[list[int], bool] | None:
    """Return a shuffle's seeds and whether it shuffles anew in each pass. Other steps give None."""
    if dataset_kind(dataset) != "Shuffle":
        return None
    return [int(dataset._seed), int(dataset._seed2)], bool(dataset._reshuffle_each_iteration)


def _shuffled(step: Any, source: Any, seeds: Any) -> Any:
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=source._variant_tensor,
        buffer_size=step._buffer_size,
        seed=step._seed,
        seed2=step._seed2,
        seed_generator=seeds,
        reshuffle_each_iteration=step._reshuffle_each_iteration,
        **source._flat_structure,
    )
    shuffled = object.__new__(type(step))
    vars(shuffled).update(vars(step), _input_dataset=source, _variant_tensor_attr=variant)
    return shuffled


# The steps that never look at their elements, and how to apply each to another source.
REPEATABLE_STEPS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "Shuffle": _shuffled,
    "Batch": lambda step, source, _: source.batch(step._batch_size, step._drop_remainder),
    "ParallelBatch": lambda step, source, _: source.batch(step._batch_size, step._drop_remainder),
    "Repeat": lambda step, source, _: source.repeat(step._count),
    "Take": lambda step, source, _: source.take(step._count),
    "Skip": lambda step, source, _: source.skip(step._count),
    "Shard": lambda step, source, _: source.shard(step._num_shards, step._index),
    "Prefetch": lambda step, source, _: source.prefetch(step._buffer_size),
    "Options": lambda step, source, _: source.with_options(step.options()),
}


def is_stateful(op: str) -> bool:
    return bool(op_def_registry.get(op).is_stateful)


def function_of(graph: Any, inputs: list[str], outputs: list[str]) -> Any:
    return wrap_function.function_from_graph_def(graph, inputs, outputs)


def graph_of(dataset: Any) -> bytes:
    """Serialise a dataset's graph, with the current values of its variables and tables."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
    return dataset._as_serialized_graph(None, True, ignore).numpy()


def dataset_of(graph: bytes, specs: Any) -> Any:
    return tf.data.experimental.from_variant(tf.raw_ops.DatasetFromGraph(graph_def=graph), specs)


def python_function(token: bytes) -> Any:
    """Return the function that a `py_function` op of this process calls."""
    return script_ops._py_funcs._funcs[token.decode()]


def wrapped_function(called: Any) -> Any:
    """Return the user's function behind what `python_function` returns."""
    return called._func if isinstance(called, script_ops.EagerFunc) else called


def register_python_function(function: Any) -> bytes:
    return script_ops._py_funcs.insert(function).encode()


def autograph_module() -> Any:
    """Return the module that AutoGraph's converted functions know as `ag__`."""
    return autograph._TRANSPILER.get_extra_locals()["ag__"]
