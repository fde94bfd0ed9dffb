"""The parts of `tabular`'s network for ids and for labels, and how the whole is put together."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, losses, ops

from dtf_lab.data.encoding.codecs.categories import ClassLabel
from dtf_lab.data.encoding.codecs.numbers import Number
from dtf_lab.data.encoding.ids import PADDING
from dtf_lab.data.encoding.spec import Encoding, Field
from dtf_lab.model import tensors

_FACTORS = 16
# Twice the noise in a label of variance 1, taken as 0.3.
_PRICE = 0.6
# A table's row gets a gradient seldom, so these make it move further with each.
_MEAN_GAIN, _SHARPNESS_GAIN = 6, 3.0
# Adam visits every row of a table in every step. Past this many, Adagrad visits only those in use.
_MOST_ADAM_ROWS = 50_000


def has_large_tables(encoding: Encoding) -> bool:
    return sum(encoding.sizes.values()) > _MOST_ADAM_ROWS


def joined(parts: list[Any]) -> Any:
    return layers.Concatenate()(parts) if len(parts) > 1 else parts[0]


def flat(tensor: Any) -> Any:
    return layers.Reshape((math.prod(tensor.shape[1:]),))(tensor)


def from_ids(field: Field, ids: Any, rows: int, large: bool) -> Any:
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
    return flat(vectors)


def _pairs(vectors: list[Any]) -> Any:
    """The products of every two ids' vectors, added up, as in a matrix factorization."""
    earlier, products = vectors[0], []
    for vector in vectors[1:]:
        products.append(earlier * vector)
        earlier = earlier + vector
    return sum(products[1:], products[0])


def _first_guess(field: Field, units: int) -> Any:
    """Rare classes start as rare, so that no steps go into learning that."""
    counts = field.columns[0].counts if isinstance(field.columns[0], ClassLabel) else ()
    if len(counts) < 2:
        return "zeros"
    odds = np.log(counts) - math.log(counts[0])
    return keras.initializers.Constant(odds[-units:].tolist())


def _head(field: Field, hidden: Any, pairs: Any, name: str) -> tuple[Any, str, float, list[Any]]:
    """The output for one label, with its loss, the loss's weight and its metrics."""
    classes = len(field.classes)
    units = math.prod(field.shape) if not classes else 1 if classes <= 2 else classes
    raw = layers.Dense(
        units, kernel_initializer="zeros", bias_initializer=_first_guess(field, units)
    )(hidden)
    if pairs is not None:
        start = keras.initializers.RandomUniform(0, 0.2)
        raw = raw + layers.Dense(units, use_bias=False, kernel_initializer=start)(pairs)
    if classes:
        kind = "sparse_categorical_crossentropy" if classes > 2 else "binary_crossentropy"
        output = layers.Activation("softmax" if classes > 2 else "sigmoid", name=name)(raw)
        return output, kind, 1.0, ["accuracy"]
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


def falling_rate(peak: float, steps: int | None) -> Any:
    """Without a number of steps, it is the driver that lowers the rate."""
    if steps is None:
        return peak
    warm = steps // 20
    return keras.optimizers.schedules.CosineDecay(
        peak / 10, max(steps - warm, 1), 0.02, warmup_target=peak, warmup_steps=warm or 1
    )


def assemble(
    encoding: Encoding,
    body: Callable[[dict[Field, Any]], tuple[Any, list[Any]]],
    optimizer: Any,
    log_loss: bool = False,
) -> Any:
    """`body` takes the inputs to the last hidden layer, and to the ids' vectors.

    The metric `log_loss` is the loss without the penalties on the weights.
    """
    features, labels = encoding.role("x"), encoding.role("y")
    wanted = [f.name or "features" for f in features] + [f.name or "prediction" for f in labels]
    names = dict(zip([*features, *labels], tensors.layer_names(wanted), strict=True))
    inputs = {f: keras.Input(encoding.row_shape(f), dtype=f.dtype, name=names[f]) for f in features}
    hidden, vectors = body(inputs)
    pairs = _pairs(vectors) if len(vectors) > 1 else None
    heads = {field: _head(field, hidden, pairs, names[field]) for field in labels}

    for field, (_, loss, _, own) in heads.items():
        if log_loss and field.classes:
            binary, many = losses.BinaryCrossentropy, losses.SparseCategoricalCrossentropy
            by_row = (binary if loss == "binary_crossentropy" else many)(reduction=None)
            own.append(keras.metrics.MeanMetricWrapper(by_row, "log_loss"))

    def nested(by_field: dict[Field, Any]) -> Any:
        by_name = {field.name: value for field, value in by_field.items()}
        return by_name.get(None, by_name)

    outputs, kinds, weights, metrics = (
        nested({field: head[part] for field, head in heads.items()}) for part in range(4)
    )
    model = keras.Model(nested(inputs), outputs, name="tabular")
    model.compile(optimizer, kinds, loss_weights=weights, metrics=metrics)
    return model
