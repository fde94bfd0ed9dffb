"""Parts that every mode's step is made of: flat vectors and metric totals."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dtf_lab.networks import metric_objects, tf_internals
from dtf_lab.networks.state import LastBatch, Patch, Tally
from dtf_lab.networks.tracing.tracing import Trace

_RECENT_REPORTS = 4


def size_of(variable: Any) -> int:
    return math.prod(variable.shape)


def is_counter(variable: Any) -> bool:
    """Whether the workers' changes to a weight are added up rather than averaged."""
    return bool(variable.aggregation == "sum" or "float" not in variable.dtype)


def wire_dtype(variables: Sequence[Any]) -> str:
    """Return the type of a flat vector of these variables: float32, unless that would round one."""
    wide = any(variable.dtype in ("float64", "int32", "int64") for variable in variables)
    return "float64" if wide else "float32"


def row_specs(width: int, dtype: str) -> list[Any]:
    """Return the specs of a table's sparse gradient: the ids, and a row for each."""
    return [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, width], dtype)]


def flatten(tensors: Sequence[Any], dtype: str) -> Any:
    pieces = [tf.reshape(tf.cast(tf.convert_to_tensor(t), dtype), [-1]) for t in tensors]
    return tf.concat(pieces, 0) if pieces else tf.zeros([0], dtype)


def unflatten(vector: Any, variables: Sequence[Any]) -> list[Any]:
    if not variables:
        return []
    pieces = tf.split(vector, [size_of(variable) for variable in variables])
    pairs = zip(pieces, variables, strict=True)
    return [tf.cast(tf.reshape(piece, v.shape), v.dtype) for piece, v in pairs]


def assign(variables: Mapping[str, Any], patches: Sequence[Patch]) -> None:
    """Apply patches that each cover a whole variable, or some rows of one."""
    for patch in patches:
        if patch.rows is None:
            tf_internals.write(variables[patch.name].value, patch.values)
        else:
            variables[patch.name].value.scatter_update(tf.IndexedSlices(patch.values, patch.rows))


def _once(function: Callable[[], Any]) -> Callable[[], Any]:
    """Trace at the first call. A plain tf.function would warn of retracing after a few fits."""
    traced = functools.cache(tf.function(function, autograph=False).get_concrete_function)
    return lambda: traced()()


class MetricTracker:
    """Runs the traced step inside a larger graph, and keeps the totals of its metrics."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._plain = tf.Variable(tf.zeros(len(trace.plain_logs), tf.float64))
        self._variables = [variable.value for one in trace.metrics for variable in one.variables]
        leaves = metric_objects.leaves_of(trace.model)
        names = {id(variable.value): one.name for one in leaves for variable in one.variables}
        self._owners = tuple(names.get(id(variable), "") for variable in self._variables)
        self._start = Tally()
        own = {*map(id, self._variables)}
        self.batch_means = [p for p in trace.reductions.batch_means if id(p[0].total.value) in own]
        self._earlier: deque[Tally] = deque(maxlen=_RECENT_REPORTS)
        self._results, self._reset = _once(trace.metric_results), _once(trace.model.reset_metrics)

    def place_of(self, variable: Any) -> int:
        """Return where a tally has a metric's variable."""
        return next(n for n, own in enumerate(self._variables) if own is variable.value)

    def run(self, batch: Sequence[Any]) -> tuple[list[Any], Any]:
        """Trace the step, and return its gradients and the weight of its loss."""
        trace = self.trace
        gradients, logs, weight = trace.function(*batch)
        if trace.plain_logs:
            self._plain.assign(tf.stack([logs[name] for name in trace.plain_logs]))
        return list(gradients), tf.shape(batch[0])[0] if weight is None else weight

    def step(self, batch: Sequence[Any]) -> tuple[list[Any], list[Any], Any]:
        """Trace the step and undo its writes to weights. Return gradients, changes and weight."""
        trace = self.trace
        before = [tf.identity(variable.value) for variable in trace.written]
        gradients, weight = self.run(batch)
        changes = [v.value - old for v, old in zip(trace.written, before, strict=True)]
        for variable, old in zip(trace.written, before, strict=True):
            variable.value.assign(old)  # The change comes back once it is shared.
        return gradients, changes, weight

    def begin(self, start: Tally | None) -> None:
        """Go on from a tally, or else from nothing.

        One worker goes on from the totals, so that a lone worker's metrics need not be sums.
        """
        self._start = start or Tally()
        self._earlier.clear()
        if self._start.values:
            self._assign(self._start)
            self._earlier.append(self._start)
        else:
            self._reset()

    def tally(self, rows: int, last: tuple[int, int]) -> Tally:
        """Return the totals after so many more rows. `last` has a batch's number and size."""
        values = [np.array(tf_internals.read(variable)) for variable in self._variables]
        latest = replace(self._start.last, number=-1)
        if rows:
            latest = LastBatch(*last, tuple(tf_internals.read(self._plain).tolist()))
        return Tally(self._start.rows + rows, values, latest, self._owners)

    def recent(self, rows: int) -> dict[str, Any]:
        """Return the metrics over the last few reports. An epoch's mean would lag, then jump."""
        now = self.tally(rows, (0, 1))
        is_later = self._earlier and self._earlier[0].rows < now.rows
        is_due = len(self._earlier) == _RECENT_REPORTS or self._start.rows
        results = self.results_of(now - self._earlier[0] if is_later and is_due else now)
        self._earlier.append(now)
        self._assign(now)
        return results

    def _assign(self, tally: Tally) -> None:
        self._reset()  # Also the metrics that only the model's other step changes.
        for variable, value in zip(self._variables, tally.values, strict=True):
            tf_internals.write(variable, np.asarray(value, variable.dtype.as_numpy_dtype))

    def results_of(self, tally: Tally) -> dict[str, Any]:
        """Return the logs: floats, or lists where a metric has several values."""
        self._assign(tally)
        values = {name: np.asarray(one, float).tolist() for name, one in self._results().items()}
        values.update(zip(self.trace.plain_logs, tally.last.logs, strict=False))
        return dict(sorted(values.items(), key=lambda item: item[0] != "loss"))
