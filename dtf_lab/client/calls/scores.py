"""The result of `evaluate`, in the form that its caller asked for."""

from __future__ import annotations

from typing import Any

from dtf_lab.client.calls.arguments import EvaluateArguments
from dtf_lab.client.jobs.progress import log_texts
from dtf_lab.client.models.trained import TrainedModel
from dtf_lab.networks import keras_internals
from dtf_lab.networks.tracing.logs import as_in_keras


def _metric_names(network: Any, logs: dict[str, Any]) -> list[str]:
    metrics = network.metrics
    compiled = [one for one in metrics if one.name == "compile_metrics"]
    names = [each.name for one in metrics for each in (one.metrics if one in compiled else [one])]
    if all(one.built for one in [*compiled, keras_internals.compiled_loss(network)] if one):
        return names
    # Keras makes compiled metrics at their first batch, so only the workers know their order.
    # With several outputs, a metric's log has the output's name in front, and matches no metric.
    losses = [name for name in logs if name.endswith("_loss") and name not in names]
    has_several = len(getattr(network, "outputs", None) or losses) > 1
    are_named = compiled and not has_several
    return [name for name in logs if are_named or name in names or (has_several and name in losses)]


def _in_order(network: Any, logs: dict[str, Any]) -> list[Any]:
    """Return the values as Keras lists them: those of its metrics, then the others by name."""
    names = _metric_names(network, logs)
    found = as_in_keras(logs)
    return [found[name] for name in dict.fromkeys([*names, *found]) if name in found]


def as_asked(trained: Any, logs: dict[str, Any], given: EvaluateArguments) -> Any:
    if given.verbose in (1, 2):
        print(*log_texts(logs), sep=" - ", flush=True)
    if given.return_dict:
        return logs
    values = _in_order(trained.model if isinstance(trained, TrainedModel) else trained, logs)
    return values[0] if len(values) == 1 else values
