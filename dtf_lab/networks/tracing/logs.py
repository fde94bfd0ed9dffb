"""Tell which of a step's logs are the results of metrics, whatever names the step gives them.

As in Keras, such a log covers the epoch so far, and any other has its value in the last batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import tensorflow as tf

from dtf_lab.common.overrides import replaced


def flat(logs: Any) -> dict[str, Any]:
    """Return the logs with the entries of any dict among them in its place, as Keras does."""
    found: dict[str, Any] = {}
    for name, value in logs.items() if isinstance(logs, Mapping) else ():
        found |= flat(value) if isinstance(value, Mapping) else {name: value}
    return found


def scalars(logs: Any) -> dict[str, Any]:
    return {name: tf.reduce_mean(tf.cast(value, tf.float64)) for name, value in flat(logs).items()}


def _results_of(metric: Any, result: Any) -> dict[str, Any]:
    return flat({metric.name: result})


def all_results(model: Any) -> dict[str, Any]:
    built = (one for one in model.metrics if getattr(one, "built", True))
    return {k: v for one in built for k, v in _results_of(one, one.result()).items()}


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
