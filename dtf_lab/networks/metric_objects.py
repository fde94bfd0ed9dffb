"""Give the user's metric objects the values that their copies on the workers have reached."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import keras
import numpy as np

from dtf_lab.networks import keras_internals
from dtf_lab.networks.state import Tally


def leaves_of(model: Any) -> list[Any]:
    """Return the model's metrics, with those that Keras groups in place of their group."""
    every = [leaf for one in model.metrics for leaf in getattr(one, "metrics", None) or [one]]
    given = keras_internals.compile_arguments(model) or {}
    every += keras.tree.flatten([given.get("metrics"), given.get("weighted_metrics")])
    return [*{id(one): one for one in every if isinstance(one, keras.Metric)}.values()]


def show(model: Any, tally: Tally) -> None:
    """They are matched by name, since the user's model may never have grouped them."""
    own, found = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    for metric in leaves_of(model):
        metric.reset_state()
        own[metric.name] += metric.variables
    for name, values in zip(tally.owners, tally.values, strict=False):
        found[name].append(values)
    for name, arrays in found.items():
        if [tuple(one.shape) for one in own[name]] == [*map(np.shape, arrays)]:
            for variable, values in zip(own[name], arrays, strict=True):
                variable.assign(values)
