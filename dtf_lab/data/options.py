"""The feed options, checked once for every call that takes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, TypedDict

from dtf_lab.protocol.checks import whole_number
from dtf_lab.protocol.errors import ArgumentError
from dtf_lab.protocol.signatures import option, require_known

Name = str | int
Selection = Name | list[Name] | dict[str, Name | list[Name]]


def _selection(option: str, value: Any, nested: bool = False) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, Mapping) and value and not nested:
        return {str(key): _selection(option, item, True) for key, item in value.items()}
    if hasattr(value, "tolist") and not hasattr(value, "iloc"):
        value = value.tolist()
    named = isinstance(value, list | tuple) and all(isinstance(v, str | int) for v in value)
    if named and value and len(set(value)) == len(value):
        return list(value)
    raise ArgumentError(
        f"{option} must be a column name, a list of distinct names or a dict of those, "
        f"not {repr(value)[:80]}."
    )


def names_in(selection: Selection | None) -> list[Name]:
    if selection is None:
        return []
    if isinstance(selection, dict):
        return [name for item in selection.values() for name in names_in(item)]
    return list(selection) if isinstance(selection, list) else [selection]


class ScoreKeywords(TypedDict, total=False):
    label: Selection | None
    weight: Name | None
    features: Selection | None
    batch_size: int
    seed: int | None
    transform: Callable[..., Any] | None


class FeedKeywords(ScoreKeywords, total=False):
    epochs: int
    shuffle: bool
    normalize: bool
    window: int | None


@dataclass(frozen=True)
class FeedOptions:
    label: Selection | None = option(
        None, "The column to predict, a list of them, or a dict of output name → column."
    )
    weight: Name | None = option(None, "The column of sample weights.")
    features: Selection | None = option(
        None, "A list of columns, or a dict of input name → columns. The default is all the others."
    )
    batch_size: int = option(256, "Rows for each worker in each step.")
    epochs: int = option(1, "Passes over the data.")
    shuffle: bool = option(True, "Whether each epoch has a new order.")
    seed: int | None = option(None, "Makes the order, the transform and new weights repeatable.")
    normalize: bool = option(False, "Whether to standardise the numeric features.")
    transform: Callable[..., Any] | None = option(
        None, "A function from partition to partition, run on Dask in each epoch."
    )
    window: int | None = option(
        None, "Feed sliding windows of this many rows, labelled by their last row."
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any], allowed: tuple[str, ...] = ()) -> FeedOptions:
        """Check `given`; `allowed` narrows the options to those that the caller can honour."""
        require_known(given, allowed or [field.name for field in fields(cls)])
        values = dict(given)
        for key, value in given.items():
            if key in ("batch_size", "epochs") or (key == "window" and value is not None):
                values[key] = whole_number(key, value, 1)
            elif key in ("shuffle", "normalize") and not isinstance(value, bool):
                raise ArgumentError(f"{key} must be True or False, not {value!r}.")
            elif value is None:
                continue
            elif key == "seed":
                values[key] = whole_number(key, value, 0)
            elif key in ("label", "features", "weight"):
                values[key] = _selection(key, value)
            elif key == "transform" and not callable(value):
                raise ArgumentError(f"transform must be a function of a partition, not {value!r}.")
        if isinstance(values.get("weight"), list | dict):
            raise ArgumentError("weight must be the name of one column.")
        return cls(**values)
