"""The feed options, checked once for every call that takes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from dtf_lab.protocol.errors import ArgumentError, listing, suggestion

Name = str | int
Selection = Name | list[Name] | dict[str, Name | list[Name]]


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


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


@dataclass(frozen=True)
class FeedOptions:
    label: Selection | None = None
    weight: Name | None = None
    features: Selection | None = None
    batch_size: int = 256
    epochs: int = 1
    shuffle: bool = True
    seed: int | None = None
    normalize: bool = False
    transform: Callable[..., Any] | None = None
    window: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], allowed: tuple[str, ...] = ()) -> FeedOptions:
        """Check `given`; `allowed` narrows the options to those that the caller can honour."""
        known = allowed or tuple(field.name for field in fields(cls))
        values = dict(given)
        for key, value in given.items():
            if key not in known:
                hint = suggestion(key, known) or f" The options are {listing(known)}."
                raise ArgumentError(f"Unknown option {key!r}.{hint}")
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
