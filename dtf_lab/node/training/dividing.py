"""Try a step on a real batch and on its parts, to see whether workers may divide its batches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common.overrides import replaced
from dtf_lab.data.blocks import Tensors
from dtf_lab.networks import keras_internals, tf_internals
from dtf_lab.networks.state import Division, Tally
from dtf_lab.networks.tracing import data_flow
from dtf_lab.networks.tracing.tracing import Trace
from dtf_lab.node.training import calls, steps

_COMPARED = 4096  # Of a larger array, only about so many values are compared.
_LEAST_ROWS, _MOST_ROWS = 8, 64
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 2e-3, 5e-2
_NO_SUM = "its gradient for a batch is not the sum of those for its rows"


def normalizing_layers(model: Any) -> list[Any]:
    kind = keras.layers.BatchNormalization
    return [
        one for one in keras_internals.all_layers(model) if isinstance(one, kind) and one.trainable
    ]


def _constant(value: float, shape: Any, *_: Any, dtype: Any = tf.float32, **__: Any) -> Any:
    return tf.fill(shape, tf.constant(value, dtype))


def _as_in_inference(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | {"training": False})


@contextlib.contextmanager
def _without_chance(model: Any) -> Iterator[None]:
    """Leave out the differences that are accepted: random draws, and batch normalization's."""
    with contextlib.ExitStack() as patches:
        for module, name, value in tf_internals.RANDOM_OPS:
            patches.enter_context(replaced(module, name, partial(_constant, value)))
        for layer in normalizing_layers(model):
            patches.enter_context(replaced(layer, "call", partial(_as_in_inference, layer.call)))
        yield


def _sample(values: Any) -> NDArray[np.float64]:
    """Return a few numbers that are linear in a gradient or a change."""
    if isinstance(values, tf.IndexedSlices):
        values = tf.math.unsorted_segment_sum(values.values, values.indices % 61, 61)
    flat = np.asarray(values).reshape(-1)
    return flat[:: (len(flat) // _COMPARED) | 1].astype(np.float64)


@dataclass(frozen=True)
class _Outcome:
    gradients: list[NDArray[np.float64]]
    changes: list[NDArray[np.float64]]  # Of the weights that the step writes.
    tally: Tally
    weight: float


def _agree(
    whole: Sequence[Any], parts: Sequence[Sequence[Any]], factors: Sequence[Any], tolerance: float
) -> bool:
    """Whether each array of `whole` is the sum of the `parts`' arrays, each times its factor."""
    errors, sizes = [], []
    for expected, *own in zip(whole, *parts, strict=True):
        terms = np.array([factor * one for factor, one in zip(factors, own, strict=True)])
        finite = np.isfinite(expected) & np.isfinite(terms).all(axis=0)  # A scaled loss overflows.
        errors.append(np.linalg.norm((terms.sum(axis=0) - expected)[finite]))
        sizes.append(np.linalg.norm(np.abs(terms).sum(axis=0)[finite]))
    # A gradient that should be zero, as that of a bias before a softmax, is only rounding.
    return bool(np.all(errors <= tolerance * (np.array(sizes) + 1e-2 * max(sizes, default=0))))


class _Trial:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._tracker = trace, steps.MetricTracker(trace)
        halves = any(
            "16" in str(one.compute_dtype) for one in keras_internals.all_layers(trace.model)
        )
        self._tolerance = _HALF_PRECISION_TOLERANCE if halves or calls.has_gpu() else _TOLERANCE

    def _run(self, batch: Tensors) -> _Outcome:
        self._tracker.begin(None)
        tensors = [
            tf.constant(one, s.dtype) for one, s in zip(batch, self._trace.specs, strict=True)
        ]
        gradients, changes, weight = self._tracker.step(tensors)
        tally = self._tracker.tally(len(batch[0]), (0, len(batch[0])))
        return _Outcome([*map(_sample, gradients)], [*map(_sample, changes)], tally, float(weight))

    def _merged(self, parts: list[_Outcome], factors: list[float]) -> Tally:
        """Return the tally as sync mode would have it after these parts."""
        tally = sum((part.tally for part in parts), Tally())
        for metric, is_weighted in self._tracker.batch_means:
            total, count = (self._tracker.place_of(one) for one in (metric.total, metric.count))
            counts = [part.tally.values[count] for part in parts]
            means = [
                part.tally.values[total] / (n or 1) for part, n in zip(parts, counts, strict=True)
            ]
            tally.values[count] = np.array(sum(counts) / (1 if is_weighted else len(parts)))
            tally.values[total] = np.array(np.dot(means, factors) * tally.values[count])
        return tally

    def division(self, batch: Tensors) -> Division:
        cut = max(len(batch[0]) // 3, 1)  # With equal parts, a wrong weight would not show.
        whole = self._run(batch)
        parts = [self._run([one[rows] for one in batch]) for rows in (slice(cut), slice(cut, None))]
        shares = [part.weight / sum(one.weight for one in parts) for part in parts]
        gradients, tolerance = [part.gradients for part in parts], self._tolerance
        for is_summed in (self._trace.reductions.is_summed, not self._trace.reductions.is_summed):
            factors = [1.0, 1.0] if is_summed else shares
            if _agree(whole.gradients, gradients, factors, tolerance):
                break
        else:
            return Division(obstacle=_NO_SUM)
        for place, variable in enumerate(self._trace.written):
            rows = [
                1 if steps.is_counter(variable) else p.tally.rows / len(batch[0]) for p in parts
            ]
            changes = [[part.changes[place]] for part in parts]
            if not _agree([whole.changes[place]], changes, rows, tolerance):
                return Division(
                    obstacle=f"it writes {variable.path} for a whole batch", in_order=True
                )
        expected, merged = map(
            self._tracker.results_of, (whole.tally, self._merged(parts, factors))
        )
        close = partial(np.allclose, rtol=tolerance, atol=1e-6, equal_nan=True)
        odd = (name for name, value in expected.items() if not close(merged[name], value))
        return Division(is_summed=is_summed, batch_metric=next(odd, ""))


def try_dividing(trace: Trace, batch: Tensors, workers: int) -> Division:
    """Return what the trial shows. The model is left as it was, but its metrics are not."""
    if len({len(one) for one in batch}) > 1 or len(batch[0]) < 2:
        return Division("its batches do not consist of several rows", has_one_row=True)
    # It takes no more rows than a worker must have room for anyway.
    rows = min(max(len(batch[0]) // workers, _LEAST_ROWS), _MOST_ROWS)
    batch = [tensor[:rows] for tensor in batch]
    model, ops = trace.model, calls.operations(trace.function)
    if any("clip_by_norm" in op.name or "clip_by_global_norm" in op.name for op in ops):
        return Division(obstacle="it clips by a norm, which the optimizer's clipnorm can do")
    if normalizing_layers(model) or any("Random" in op.op or "Truncated" in op.op for op in ops):
        with _without_chance(model):
            trace = trace.again()
    if data_flow.gradients_pool_rows(trace.function, len(trace.specs)):
        return Division(obstacle=_NO_SUM)
    # Weights that are all zero would hide whatever depends on them.
    blank = [one for one in trace.with_gradients if not tf_internals.read(one.value).any()]
    states = (seeds.state for seeds in keras_internals.seed_generators(model))
    before = [(variable, variable.numpy()) for variable in (*blank, *states)]
    try:
        for variable in blank:
            variable.assign(np.random.default_rng(0).normal(0, 0.1, variable.shape))
        return _Trial(trace).division(batch)
    except tf.errors.OpError:  # If the batch itself is at fault, the first step will say so.
        return Division(obstacle="it fails on a part of a batch", in_order=True)
    finally:
        for variable, value in before:
            variable.assign(value)
