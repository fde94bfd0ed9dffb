"""The network behind `tabular`. It has only Keras's own layers, so it opens anywhere."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from dtf_lab.data.encoding.codecs.numbers import Number
from dtf_lab.data.encoding.ids import PADDING
from dtf_lab.data.encoding.spec import Encoding, Field

_FACTORS = 16
# Twice the noise in a label of variance 1, taken as 0.3.
_PRICE = 0.6
# A table's row gets a gradient seldom, so these make it move further with each.
_MEAN_GAIN, _SHARPNESS_GAIN = 6, 3.0
_MOST_EMBEDDED = 128
# Adam visits every row of a table in every step. Past this many, Adagrad visits only those in use.
_MOST_ADAM_ROWS = 50_000


def _layer_name(name: str, taken: set[str]) -> str:
    """Keras allows no slash in a name, and no name twice."""
    name = name.replace("/", "_")
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _joined(parts: list[Any]) -> Any:
    return layers.Concatenate()(parts) if len(parts) > 1 else parts[0]


def _number_runs(field: Field) -> list[slice]:
    """The stretches of a matrix that hold numbers, and no one-hot places."""
    runs: list[slice] = []
    start = 0
    for column in field.columns:
        if not column.ONE_HOT:
            stop = start + math.prod(column.shape)
            runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, stop))
        start += column.width
    return runs


def _waves(numbers: Any) -> Any:
    """Learnt sine waves of each number, which let a small network follow sharp turns in it."""
    count, waves, each = numbers.shape[1], 16, 8
    angles = layers.EinsumDense(
        "bn,nw->bnw",
        (count, waves),
        bias_axes="nw",
        kernel_initializer=keras.initializers.RandomNormal(stddev=4),
        bias_initializer=keras.initializers.RandomUniform(-math.pi, math.pi),
    )(numbers)
    mixing = keras.initializers.RandomNormal(stddev=waves**-0.5 * 0.5)
    mix = layers.EinsumDense("bnw,nwe->bne", (count, each), kernel_initializer=mixing)
    return layers.Flatten()(mix(ops.sin(angles)))


def _from_numbers(field: Field, tensor: Any) -> list[Any]:
    # This leaves usual values much as they are, and draws outliers in.
    flat = ops.arcsinh(ops.cast(_flat(tensor), "float32"))
    runs = _number_runs(field) if len(tensor.shape) == 2 else []
    if not 0 < sum(run.stop - run.start for run in runs) <= _MOST_EMBEDDED:
        return [flat]
    return [flat, _waves(_joined([flat[:, run] for run in runs]))]


def _flat(tensor: Any) -> Any:
    return layers.Reshape((math.prod(tensor.shape[1:]),))(tensor)


def _from_ids(field: Field, ids: Any, rows: int, large: bool) -> Any:
    """One vector for the id, or the mean of a list's. A window's come one after another.

    In training a vector is blurred by a learnt amount, and sharpness has a price, as in variational
    Bayes. So an id says as much as its rows bear out, and factors that are not needed die away.
    """
    (column,) = field.columns
    # A large table is charged for the rows that a step reads, so that the others are not visited.
    share = min(column.size / (rows * math.prod(ids.shape[1:])), 1) if large else 1 / rows
    price, charged = _PRICE * share, "activity_regularizer" if large else "embeddings_regularizer"

    def table(start: Any, penalty: Any) -> Any:
        return layers.Embedding(column.size, _FACTORS, start, **{charged: penalty})(ids)

    starts, penalties = keras.initializers, keras.regularizers
    mean = _MEAN_GAIN * table(
        starts.RandomNormal(stddev=0.02), penalties.L2(price * _MEAN_GAIN**2 / 2)
    )
    sharpness = _SHARPNESS_GAIN * table(
        starts.Constant(3 / _SHARPNESS_GAIN), penalties.L1(price * _SHARPNESS_GAIN)
    )
    vectors = mean + ops.exp(-ops.abs(sharpness)) * layers.GaussianNoise(1.0)(ops.zeros_like(mean))
    if column.shape:
        present = ops.expand_dims(ops.cast(ops.not_equal(ids, PADDING), "float32"), -1)
        count = ops.maximum(ops.sum(present, axis=-2), 1.0)
        vectors = ops.sum(vectors * present, axis=-2) / count
    return _flat(vectors)


def _pairs(vectors: list[Any]) -> Any:
    """The products of every two ids' vectors, added up, as in a matrix factorization."""
    earlier, products = vectors[0], []
    for vector in vectors[1:]:
        products.append(earlier * vector)
        earlier = earlier + vector
    return sum(products[1:], products[0])


def _head(field: Field, hidden: Any, pairs: Any, name: str) -> tuple[Any, str, float, list[Any]]:
    """The output for one label, with its loss, the loss's weight and its metrics."""
    classes = len(field.classes)
    units = math.prod(field.shape) if not classes else 1 if classes <= 2 else classes
    raw = layers.Dense(units, kernel_initializer="zeros")(hidden)
    if pairs is not None:
        start = keras.initializers.RandomUniform(0, 0.2)
        raw = raw + layers.Dense(units, use_bias=False, kernel_initializer=start)(pairs)
    if classes > 2:
        output = layers.Activation("softmax", name=name)(raw)
        return output, "sparse_categorical_crossentropy", 1.0, ["accuracy"]
    if classes:
        return (
            layers.Activation("sigmoid", name=name)(raw),
            "binary_crossentropy",
            1.0,
            ["accuracy"],
        )
    labels = [column for column in field.columns if isinstance(column, Number)]
    mean, scale = (
        np.concatenate([np.broadcast_to(c.spread[part], c.shape).ravel() for c in labels])
        for part in (0, 1)
    )
    if len(field.shape) > 1:
        raw = layers.Reshape(field.shape)(raw)
        mean, scale = mean.reshape(field.shape), scale.reshape(field.shape)
    output = layers.Rescaling(scale.tolist(), mean.tolist(), name=name)(raw)
    error = keras.metrics.RootMeanSquaredError("rmse")
    return output, "mse", float(1 / np.mean(scale**2)), [error]


def _optimizer(learning_rate: float | None, steps: int, large: bool) -> Any:
    peak = learning_rate or (0.05 if large else 0.005)
    warm = steps // 20
    rate = keras.optimizers.schedules.CosineDecay(
        peak / 10, max(steps - warm, 1), 0.02, warmup_target=peak, warmup_steps=warm or 1
    )
    return keras.optimizers.Adagrad(rate, 1e-4) if large else keras.optimizers.Adam(rate)


def build(
    encoding: Encoding, width: int, learning_rate: float | None, steps: int, rows: int
) -> Any:
    inputs, parts, vectors, taken = {}, [], [], set[str]()
    large = sum(encoding.sizes.values()) > _MOST_ADAM_ROWS
    for field in encoding.role("x"):
        name = _layer_name(field.name or "features", taken)
        inputs[field.name] = keras.Input(encoding.row_shape(field), dtype=field.dtype, name=name)
        if field.form == "ids":
            vectors.append(_from_ids(field, inputs[field.name], rows, large))
        else:
            parts += _from_numbers(field, inputs[field.name])
    hidden = _joined([*parts, *(v * 0.3 for v in vectors)])
    for _ in range(2):
        hidden = layers.Dropout(0.1)(
            layers.Dense(
                width,
                "relu",
                kernel_regularizer=keras.regularizers.L2(4 / rows),
            )(hidden)
        )
    pairs = _pairs(vectors) if len(vectors) > 1 else None
    labels = encoding.role("y")
    heads = {
        field.name: _head(field, hidden, pairs, _layer_name(field.name or "prediction", taken))
        for field in labels
    }

    def nested(by_name: dict[Any, Any]) -> Any:
        return by_name.get(None, by_name)

    outputs, losses, weights, metrics = (
        nested({name: head[part] for name, head in heads.items()}) for part in range(4)
    )
    model = keras.Model(nested(inputs), outputs, name="tabular")
    model.compile(
        _optimizer(learning_rate, steps, large), losses, loss_weights=weights, metrics=metrics
    )
    return model
