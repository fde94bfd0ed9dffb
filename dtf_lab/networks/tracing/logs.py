"""Tell which of a step's logs are the results of metrics, whatever names the step gives them.

As in Keras, such a log covers the epoch so far, and any other has its value in the last batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dtf_lab.common.overrides import replaced
from dtf_lab.networks import keras_internals


def flat(logs: Any) -> dict[str, Any]:
    """Return the logs with the entries of any dict among them in its place, as Keras does."""
    found: dict[str, Any] = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        found |= flat(value) if isinstance(value, Mapping) else {name: value}
    return found


def as_in_keras(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the logs as callbacks get them: by name, and with arrays in place of lists."""
    return {k: np.array(v) if isinstance(v, list) else v for k, v in sorted(logs.items())}


def scalars(logs: Any) -> dict[str, Any]:
    return {name: tf.reduce_mean(tf.cast(value, tf.float64)) for name, value in flat(logs).items()}


def _results_of(metric: Any, result: Any) -> dict[str, Any]:
    return flat({metric.name: result})


def all_results(model: Any) -> dict[str, Any]:
    built = (one for one in model.metrics if getattr(one, "built", True))
    return {k: v for one in built for k, v in _results_of(one, one.result()).items()}


@contextlib.contextmanager
def weighing_losses_by_rows(model: Any, rows: Any) -> Iterator[None]:
    """Keras weighs each output's loss by the batch's rows only if their number is static."""

    def update(metric: Any, value: Any, sample_weight: Any = None) -> Any:
        return type(metric).update_state(metric, value, rows)

    def weigh() -> None:
        for metric in loss.metrics:
            patches.enter_context(replaced(metric, "update_state", partial(update, metric)))

    def build(*args: Any) -> None:
        type(loss).build(loss, *args)
        weigh()

    with contextlib.ExitStack() as patches:
        if (loss := keras_internals.compiled_loss(model)) is not None:
            patches.enter_context(replaced(loss, "build", build))
            weigh()
        yield


class LogSources:
    """Notes what the metrics return while a step is traced."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._returned: dict[int, tuple[Any, Any, str]] = {}  # By id: a value, its metric, its key.
        self.tracked: dict[str, tuple[Any, str]] = {}  # By log: a metric or None, and its key.

    def _noting(self, metric: Any, result: Callable[[], Any]) -> Any:
        value = result()
        for key, one in (_results_of(metric, value) if metric else value).items():
            self._returned.setdefault(id(one), (one, metric, key))
        return value

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        model = self._model
        with contextlib.ExitStack() as patches:
            for one in {id(metric): metric for metric in model.metrics}.values():
                patches.enter_context(
                    replaced(one, "result", partial(self._noting, one, one.result))
                )
            # This also covers the metrics that are only made during the trace.
            every = partial(self._noting, None, model.get_metrics_result)
            patches.enter_context(replaced(model, "get_metrics_result", every))
            yield

    def untracked(self, logs: Any) -> dict[str, Any]:
        """Sort the step's logs. Return those that no metric tracks, as single numbers."""
        keys, logs = set(logs or ()), flat(logs)
        known = {
            name: self._returned[id(v)][1:] for name, v in logs.items() if id(v) in self._returned
        }
        if len(known) < len(logs) and keys == all_results(self._model).keys():
            known = {name: (None, name) for name in logs}  # Keras then asks the metrics.
        self.tracked, self._returned = known, {}
        return scalars({name: value for name, value in logs.items() if name not in known})

    def results(self) -> dict[str, Any]:
        """Trace the tracked logs' values, from the metrics' present state."""
        metrics = {id(metric): metric for metric, _ in self.tracked.values()}
        found = {
            key: all_results(self._model) if one is None else _results_of(one, one.result())
            for key, one in metrics.items()
        }
        return {name: found[id(metric)][key] for name, (metric, key) in self.tracked.items()}
