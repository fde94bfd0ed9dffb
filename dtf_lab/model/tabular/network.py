"""The network behind `tabular`. It has only Keras's own layers, so it opens anywhere."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from dtf_lab.data.encoding.codecs.ngrams import Ngrams
from dtf_lab.data.encoding.codecs.robust import RobustNumber
from dtf_lab.data.encoding.ids import PADDING
from dtf_lab.data.encoding.spec import Encoding, Field
from dtf_lab.model.tabular import parts

_DEPTH, _DROPOUT, _RATE, _DECAY, _SCALE_PRICE = 3, 0.1, 0.006, 0.1, 3
_BINS, _BIN_FACTORS, _LEAST_KNOTS, _MOST_BINNED = 24, 8, 7, 128
# These make a weight move so many times as far in a step.
_SCALE_GAIN, _TEXT_GAIN = 6.0, 3.0
_TEXT_FACTORS, _TEXT_DROPOUT = 8, 0.3


def _ranks(field: Field) -> list[slice]:
    """The places in a matrix that hold the ranks of numbers with many values, in few slices."""
    found: list[slice] = []
    start = 0
    for column in field.columns:
        if isinstance(column, RobustNumber) and len(column.knots) >= _LEAST_KNOTS:
            follows = found and found[-1].stop == start
            found.append(slice(found.pop().start if follows else start + 1, start + 2, 2))
        start += column.width
    return found


def _binned(ranks: Any) -> Any:
    """A learnt vector for each number, which bends at every bin's edge as a tree's splits would."""
    places = (ops.expand_dims(ranks, -1) + 1) * (_BINS / 2)
    filled = ops.clip(places - np.arange(_BINS, dtype="float32"), 0, 1) - 0.5
    start = keras.initializers.RandomNormal(stddev=0.5 * _BINS**-0.5)
    shape = ranks.shape[1], _BIN_FACTORS
    bends = layers.EinsumDense("bnk,nkd->bnd", shape, "relu", kernel_initializer=start)
    return parts.flat(bends(filled))


def _from_numbers(field: Field, tensor: Any, rows: int) -> list[Any]:
    values = ops.cast(parts.flat(tensor), "float32")
    if not all(column.ONE_HOT or isinstance(column, RobustNumber) for column in field.columns):
        values = ops.arcsinh(values)  # This leaves usual values much as they are.
    # Each input has a learnt scale, at a price, so those that say nothing are turned down.
    scale = layers.EinsumDense(
        "bn,n->bn",
        values.shape[1:],
        kernel_initializer=keras.initializers.Constant(1 / _SCALE_GAIN),
        kernel_regularizer=keras.regularizers.L1(_SCALE_PRICE * _SCALE_GAIN / rows),
    )
    found = [_SCALE_GAIN * scale(values)]
    ranks = [tensor[:, own] for own in _ranks(field)] if len(tensor.shape) == 2 else []
    if 0 < sum(rank.shape[1] for rank in ranks) <= _MOST_BINNED:
        found.append(_binned(parts.joined(ranks)))
    return found


def _from_text(field: Field, tokens: Any) -> Any:
    start = keras.initializers.RandomNormal(stddev=0.01 / _TEXT_GAIN)
    vectors = layers.Embedding(field.columns[0].size, _TEXT_FACTORS, start)(tokens)
    present = ops.expand_dims(ops.cast(ops.not_equal(tokens, PADDING), "float32"), -1)
    total = ops.sum(vectors * layers.Dropout(_TEXT_DROPOUT)(present), axis=-2)
    return parts.flat(_TEXT_GAIN * total * ops.rsqrt(ops.sum(present, axis=-2) + 1))


def _optimizer(rate: float | None, steps: int | None, large: bool) -> Any:
    if large:
        return keras.optimizers.Adagrad(parts.falling_rate(rate or 0.05, steps), 1e-4)
    return keras.optimizers.AdamW(parts.falling_rate(rate or _RATE, steps), _DECAY, beta_2=0.95)


def build(encoding: Encoding, width: int, rate: float | None, steps: int | None, rows: int) -> Any:
    large = parts.has_large_tables(encoding)

    def body(inputs: dict[Field, Any]) -> tuple[Any, list[Any]]:
        found, vectors = [], []
        for field, tensor in inputs.items():
            if isinstance(field.columns[0], Ngrams):
                found.append(_from_text(field, tensor))
            elif field.form == "ids":
                vectors.append(parts.from_ids(field, tensor, rows, large))
            else:
                found += _from_numbers(field, tensor, rows)
        hidden = parts.joined([*found, *(vector * 0.3 for vector in vectors)])
        penalty = keras.regularizers.L2(4 / rows) if large else None  # Adagrad has no decay.
        for _ in range(_DEPTH):
            dense = layers.Dense(
                width, "silu", kernel_initializer="lecun_normal", kernel_regularizer=penalty
            )
            hidden = layers.Dropout(_DROPOUT)(dense(hidden))
        return hidden, vectors

    model = parts.assemble(encoding, body, _optimizer(rate, steps, large), log_loss=True)
    scales_and_biases = [weight for weight in model.weights if len(weight.shape) == 1]
    model.optimizer.exclude_from_weight_decay(scales_and_biases, ["embeddings"])
    return model
