"""Find how a step reduces its rows to a loss, which is how a batch's parts must be combined."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from dtf_lab.common.overrides import replaced
from dtf_lab.networks import keras_internals
from dtf_lab.networks.tracing.data_flow import KNOWN_REDUCTION

_LEAST_WEIGHT = 1e-6  # A batch that is wholly masked still has its regularizers' gradients.


class Reductions:
    """Watches a trace. It patches Keras for the whole process, so only a node may use it.

    Attributes:
        batch_means: The `Mean` metrics that get one number for a whole batch, as the loss's does,
            each with whether it also gets that batch's weight.
    """

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._weights: list[Any] = []  # The divisors of losses that do not divide by the rows.
        self.batch_means: list[tuple[Any, bool]] = []
        self.is_by_rows = self.is_uniform = True

    @property
    def is_summed(self) -> bool:
        return self._kinds == {"sum"}

    def _note_loss(self, values: Any, weights: Any, mask: Any, reduction: str | None) -> None:
        if reduction in ("sum", "none", None):
            return self._kinds.add("sum")
        if reduction != "mean_with_sample_weight":
            weights = None
        if not tf.convert_to_tensor(values).shape.rank or (weights is None and mask is None):
            return self._kinds.add("rows")
        self._kinds.add(f"weighted {len(self._weights)}")
        self._weights.append(tf.reduce_sum(keras_internals.masked(weights, mask)))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        reduce = getattr(*keras_internals.REDUCES_LOSS)
        mean, update = keras.metrics.Mean, keras.metrics.Mean.update_state

        def reducing(values: Any, sample_weight: Any = None, mask: Any = None, **rest: Any) -> Any:
            self._note_loss(values, sample_weight, mask, rest.get("reduction", "mean"))
            with tf.name_scope(KNOWN_REDUCTION):
                return reduce(values, sample_weight=sample_weight, mask=mask, **rest)

        def updating(metric: Any, values: Any, sample_weight: Any = None) -> Any:
            is_new = not any(metric is known for known, _ in self.batch_means)
            if is_new and tf.is_tensor(values) and values.shape.rank == 0:
                self.batch_means.append((metric, sample_weight is not None))
            return update(metric, values, sample_weight)

        mean.update_state = updating
        try:
            with replaced(*keras_internals.REDUCES_LOSS, reducing):
                yield
        finally:
            mean.update_state = update

    def weight(self) -> Any:
        """Trace the weight of the batch's loss, or return None if that is its number of rows."""
        graph, weights = tf.compat.v1.get_default_graph(), self._weights
        self.is_by_rows = not weights
        is_here = all(getattr(one, "graph", graph) is graph for one in weights)
        self.is_uniform = not weights or (len(self._kinds) == 1 and is_here)
        self._weights = []
        return tf.maximum(weights[0], _LEAST_WEIGHT) if weights and self.is_uniform else None
