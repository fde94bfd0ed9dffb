"""Predictions for blocks of rows."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data import nesting
from dtf_lab.data.blocks import Block, Mixture, Tensors, batches, chunks
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.predictions import KERAS_BATCH, Output
from dtf_lab.networks import hub, keras_internals, tensors
from dtf_lab.networks.sharded_embedding import raising_lookup_errors, sharded_layers
from dtf_lab.networks.tracing import id_reads, tracing

_BATCH_BYTES = 1024 * 1024
_LAYER_VALUES, _LEAST_ROWS = 2**20, 8  # A layer's output of more values would leave the cache.
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")


class VaryingShape(ArgumentError):
    """An output is not one array of a fixed shape for each row."""


def _outputs(model: Any, inputs: Encoding, batch: Sequence[Any]) -> Any:
    data = hub.preprocessed(model, tensors.for_model(model, inputs, list(batch)))
    with (
        tracing.without_cudnn_for_empty_lists(model, inputs),
        keras_internals.rematerializing(model),
    ):
        return model.predict_step(data)


def named_outputs(model: Any, inputs: Encoding, batch: Sequence[Any]) -> dict[str, Any]:
    return named(model, _outputs(model, inputs, batch))


def named(model: Any, outputs: Any) -> dict[str, Any]:
    if isinstance(outputs, dict):
        return {"_".join(map(str, path)): value for path, value in nesting.leaves(outputs)}
    flat = tf.nest.flatten(outputs)
    names = getattr(model, "output_names", None) if len(flat) > 1 else ["prediction"]
    numbered = [f"prediction_{number}" for number in range(len(flat))]
    return dict(zip(names or numbered, flat, strict=True))


def classes_of(encoding: Encoding, output: str, outputs: int) -> list[Any] | None:
    classes = encoding.classes
    return classes.get(output) if isinstance(classes, dict) else classes if outputs == 1 else None


def _widest(function: Any) -> int:
    """Return the most values that any op gives for a row."""
    shapes = (one.shape for op in function.graph.get_operations() for one in op.outputs)
    by_row = (shape[1:].num_elements() for shape in shapes if shape.rank and shape[0] is None)
    return max(filter(None, by_row), default=1)


def _written(function: Any) -> set[int]:
    """Return the ids of the handles of the variables that a traced function assigns to."""
    outer = {inner.name: handle for handle, inner in function.graph.captures}
    writes = (op for op in function.graph.get_operations() if op.type.startswith(_WRITES))
    return {id(outer[op.inputs[0].name]) for op in writes if op.inputs[0].name in outer}


def _agree(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.kind not in "fV":
        return np.array_equal(first, second)
    first, second = first.astype(float), second.astype(float)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=1e-5, atol=1e-5 * scale, equal_nan=True)


class Predictor:
    """Runs a network on blocks of encoded rows, and gives an array for each of its `outputs`.

    Attributes:
        draws: Whether it uses Keras's seed generators, as dropout that stays on does.
        keeps_state: Whether a batch leaves something behind for the next one.
    """

    def __init__(self, model: Any, encoding: Encoding, graph_seed: int | None = None) -> None:
        self._encoding = encoding.only("x")
        self._most = 32 if hub.preprocesses(model) else 4096  # It may make rows far larger.

        def step(*batch: Any) -> Any:
            if graph_seed is not None:
                tf.compat.v1.get_default_graph().seed = graph_seed
            given = _outputs(model, self._encoding, batch)
            outputs = named(model, given)
            for name, value in outputs.items():
                shape = value.shape if isinstance(value, tf.Tensor) else tf.TensorShape(None)
                if not shape.rank or shape[0] == 1 or None in shape[1:]:
                    raise VaryingShape(f"The output {name!r} has no fixed shape for each row.")
            places = {id(value): place for place, value in enumerate(outputs.values())}
            self._places = tf.nest.map_structure(lambda value: places[id(value)], given)
            self.outputs = [
                output(
                    n, tuple(value.shape[1:]), value.dtype.as_numpy_dtype, encoding, len(outputs)
                )
                for n, value in outputs.items()
            ]
            return list(outputs.values())

        self._step = tf.function(step, autograph=False)
        self._function = self._step.get_concrete_function(*tensors.specs(self._encoding))
        if not tf.config.list_logical_devices("GPU"):
            self._most = min(self._most, max(_LAYER_VALUES // _widest(self._function), _LEAST_ROWS))
        self._reads = id_reads.unchecked(id_reads.find(model, encoding))
        self._sharded = sharded_layers(model)
        written = _written(self._function)
        states = (one.state for one in keras_internals.seed_generators(model))
        self._seeds = [state for state in states if id(state.value.handle) in written]
        # Metrics, and a BatchNormalization that is told to train, write what no output reads.
        layers = keras_internals.all_layers(model)
        norms = (one for one in layers if isinstance(one, keras.layers.BatchNormalization))
        harmless = [*self._seeds, *(weight for one in norms for weight in one.weights)]
        harmless += [variable for metric in model.metrics for variable in metric.variables]
        self.keeps_state = bool(written - {id(one.value.handle) for one in harmless})
        self.draws = bool(self._seeds)
        self._drawing = threading.Lock()
        self._is_by_row: bool | None = None

    def as_outputs(self, values: list[Any]) -> Any:
        """Arrange a value for each of the `outputs` as the network would return them."""
        return tf.nest.map_structure(values.__getitem__, self._places)

    def _predict(self, batch: Tensors) -> list[NDArray[Any]]:
        for read in self._reads:
            read.check(batch)
        with raising_lookup_errors(self._sharded):
            return [values.numpy() for values in self._function(*map(tf.constant, batch))]

    def _in_batches(self, block: Block, size: int) -> list[NDArray[Any]]:
        runs = chunks([Mixture([block], None)], self._encoding, size)
        found = [self._predict(batch) for batch in batches(runs, size)]
        arrays = [np.concatenate(parts) for parts in zip(*found, strict=True)]
        if odd := [len(array) for array in arrays if len(array) != block.rows]:
            raise ArgumentError(
                f"The model gave {odd[0]:,} rows for {block.rows:,}, so its outputs cannot be "
                "matched with the rows. Pass a tf.data.Dataset, or use the model's own predict."
            )
        return arrays

    def _best_size(self, block: Block) -> int:
        """Return the fastest batch size if these rows show that it gives what Keras's does."""
        size = min(max(_BATCH_BYTES // max(self._encoding.row_bytes, 1), 32), self._most)
        if size == KERAS_BATCH or block.rows <= KERAS_BATCH or self.draws:
            return KERAS_BATCH
        if self._is_by_row is None:
            rows = min(block.rows, max(size, 2 * KERAS_BATCH))
            fast, is_telling = self._in_batches(block.cut(0, rows), size), False
            for start in (0, (rows - 1) // KERAS_BATCH * KERAS_BATCH):
                stop = min(start + KERAS_BATCH, rows)
                usual = self._in_batches(block.cut(start, stop), KERAS_BATCH)
                if not all(_agree(a[start:stop], b) for a, b in zip(fast, usual, strict=True)):
                    self._is_by_row = False
                    return KERAS_BATCH
                is_telling |= all((one != one[0]).any() for one in usual)
            if not is_telling:  # Rows that are all alike agree under any model.
                return size
            self._is_by_row = True
        return size if self._is_by_row else KERAS_BATCH

    def __call__(
        self, block: Block, batch_size: int | None = None, seed: Sequence[int] = ()
    ) -> list[NDArray[Any]]:
        """Predict a block. A `seed` settles its draws, on whichever node it is computed."""
        size = batch_size or self._best_size(block)
        if not (seed and self.draws):
            return self._in_batches(block, size)
        with self._drawing:
            rng = np.random.default_rng(seed)
            for state in self._seeds:
                state.assign(np.array([rng.integers(2**31), 0], state.dtype))
            return self._in_batches(block, size)


def output(
    name: str, shape: tuple[int, ...], dtype: Any, encoding: Encoding, outputs: int
) -> Output:
    classes = classes_of(encoding, name, outputs)
    width = math.prod(shape)
    units = classes if classes and len(classes) == width else range(width)
    columns = [f"{name}_{unit}" for unit in units] if width != 1 else [name]
    if len(encoding.quantile_columns) > 1:
        columns = encoding.quantile_columns
    return Output(shape, np.dtype(dtype), columns)
