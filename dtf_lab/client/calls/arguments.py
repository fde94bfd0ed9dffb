"""Keras's arguments of `fit`, `evaluate` and `predict`: their order, and the values they take."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypedDict

import numpy as np

from dtf_lab.common.errors import ArgumentError
from dtf_lab.common.options.checks import whole_number
from dtf_lab.common.options.signatures import by_name, option, require_known
from dtf_lab.data.options import Name, ScoreKeywords, Transform
from dtf_lab.data.sources.kinds import as_source

# What Keras takes by position after x and y, or after x in `predict`.
FIT_ORDER = (
    *("batch_size", "epochs", "verbose", "callbacks", "validation_split", "validation_data"),
    *("shuffle", "class_weight", "sample_weight", "initial_epoch", "steps_per_epoch"),
    *("validation_steps", "validation_batch_size", "validation_freq"),
)
EVALUATE_ORDER = ("batch_size", "verbose", "sample_weight", "steps", "callbacks", "return_dict")
PREDICT_ORDER = ("batch_size", "verbose", "steps", "callbacks")
_TABLE_ORDER = ("keep", "transform", "as_array")


class EvaluateKeywords(ScoreKeywords, total=False):
    verbose: int | str | None
    sample_weight: Any
    steps: int | None
    callbacks: Sequence[Any] | None


class PredictKeywords(TypedDict, total=False):
    batch_size: int | None
    verbose: int | str | None
    steps: int | None
    callbacks: Sequence[Any] | None
    keep: Name | Sequence[Name] | None
    transform: Transform
    as_array: bool


@dataclass(frozen=True)
class EvaluateArguments:
    batch_size: int | None = option(None, "Rows in each batch. None chooses it.")
    verbose: int | str = option("auto", "1 or 2 prints the result as a line.")
    sample_weight: Any = option(None, "A weight for each row of the arrays.")
    steps: int | None = option(None, "The batches to take from a dataset or arrays. None is all.")
    callbacks: Sequence[Any] | None = option(None, "Keras callbacks. They run in this process.")
    return_dict: bool = option(True, "False gives a list in Keras's order, or the loss alone.")


@dataclass(frozen=True)
class PredictArguments:
    batch_size: int | None = option(None, "Rows in each batch. None gives the result of 32.")
    verbose: int | str = option("auto", "1 or 2 shows Keras's progress, if it runs here.")
    steps: int | None = option(None, "The batches to predict. None is all.")
    callbacks: Sequence[Any] | None = option(None, "Keras callbacks.")
    keep: Name | Sequence[Name] | None = option(
        None, "Columns to copy beside the prediction. A join fails where the index repeats."
    )
    transform: Transform = option(
        None, "A function of a partition to apply first. False waives that of the training."
    )
    as_array: bool = option(False, "True gives Dask arrays, shaped and nested as the outputs are.")


def inputs(data: Any, x: Any) -> Any:
    if data is not None and x is not None:
        raise ArgumentError("x is Keras's name for data. Give only one of them.")
    if data is None and x is None:
        raise ArgumentError("The data is missing.")
    return x if data is None else data


def _callbacks(given: Any) -> list[Any]:
    import keras

    is_list = isinstance(given, keras.callbacks.CallbackList)
    return list(given.callbacks) if is_list else keras.tree.flatten(given or [])


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with Python's values for NumPy's, and a flat list of callbacks."""
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
    if values.get("callbacks") is not None:
        values["callbacks"] = _callbacks(values["callbacks"])
    if (verbose := values.get("verbose", "auto")) != "auto":
        if verbose not in (None, 0, 1, 2):
            raise ArgumentError(f"verbose must be 'auto', 0, 1 or 2, not {verbose!r}.")
        values["verbose"] = int(verbose or 0)
    return values


def _with_counts(values: dict[str, Any]) -> dict[str, Any]:
    counts = (name for name in ("batch_size", "steps") if values.get(name) is not None)
    return values | {name: whole_number(name, values[name], 1) for name in counts}


def of_fit(
    data: Any, in_order: Sequence[Any], given: Mapping[str, Any], sample_weight: Any
) -> dict[str, Any]:
    """Return the options that were passed, by name. A continued fit inherits some others."""
    import keras

    given = given if sample_weight is None else {**given, "sample_weight": sample_weight}
    values = _plain(by_name("fit", FIT_ORDER, in_order, given))
    if isinstance(shuffle := values.get("shuffle", ""), str) and shuffle == "batch":
        # Keras then mixes the rows only within each batch, which changes no update. A PyDataset
        # takes any true value for True.
        values["shuffle"] = isinstance(data, keras.utils.PyDataset)
    elif shuffle is None or (isinstance(shuffle, int) and shuffle in (0, 1)):
        values["shuffle"] = bool(shuffle)
    for name in ("validation_split", "initial_epoch"):
        if values.get(name, 0) is None:
            values[name] = 0
    if values.get("validation_split") and values.get("validation_data") is not None:
        values["validation_split"] = 0.0  # In Keras the data overrides the split.
    if isinstance(values.get("validation_freq"), range | set | np.ndarray):
        values["validation_freq"] = sorted(values["validation_freq"])
    return values


def of_evaluate(
    in_order: Sequence[Any], given: Mapping[str, Any]
) -> tuple[EvaluateArguments, dict[str, Any]]:
    """Return Keras's arguments, and the feed options."""
    require_known(given, [*dict.fromkeys([*EVALUATE_ORDER, *ScoreKeywords.__annotations__])])
    values = _with_counts(_plain(by_name("evaluate", EVALUATE_ORDER, in_order, given)))
    own = EvaluateArguments(**{name: values[name] for name in EVALUATE_ORDER if name in values})
    return own, {name: values[name] for name in ScoreKeywords.__annotations__ if name in values}


def _starts_with_keep(data: Any, in_order: Sequence[Any]) -> bool:
    """Whether the positional arguments of `predict` are `keep, transform, as_array`."""
    first, second, third = (*in_order, None, None, None)[:3]
    if first is None:
        waives = second is False and len(in_order) == 2
        return callable(second) or waives or isinstance(third, bool)
    if isinstance(first, Integral):  # Columns may have numbers for names.
        table = as_source(data).meta if isinstance(data, str | os.PathLike) else data
        return first in list(getattr(table, "columns", ()))
    return not isinstance(first, float)


def of_predict(data: Any, in_order: Sequence[Any], given: Mapping[str, Any]) -> PredictArguments:
    require_known(given, [one.name for one in fields(PredictArguments)])
    is_keep = "keep" not in given and _starts_with_keep(data, in_order)
    named = by_name("predict", _TABLE_ORDER if is_keep else PREDICT_ORDER, in_order, given)
    return PredictArguments(**_with_counts(_plain(named)))
