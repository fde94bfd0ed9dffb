"""Per-column statistics that merge across partitions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dtf_lab.data.columns import Array, Type, Values, factorize, numbers, type_of
from dtf_lab.data.options import Name
from dtf_lab.protocol.errors import DataError

_NUMERIC = ("bool", "int", "float")


@dataclass(frozen=True)
class Moments:
    """Count, mean and summed squared deviation; arrays for a tensor column."""

    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def of(cls, name: Name, values: Array) -> Moments:
        refuse_infinities(name, values)
        wide = values.astype(np.float64)
        count = (~np.isnan(wide)).sum(axis=0)
        mean = np.nansum(wide, axis=0) / np.maximum(count, 1)
        return cls(count, mean, np.nansum((wide - mean) ** 2, axis=0))

    def __add__(self, other: Moments) -> Moments:
        count = self.count + other.count
        gap = other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        squares = self.squares + other.squares + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, squares)

    @property
    def scale(self) -> Any:
        """The standard deviation, or 1 where the column is constant."""
        deviation = np.sqrt(self.squares / np.maximum(self.count, 1))
        return np.where(deviation > 1e-12 * np.abs(self.mean), deviation, 1.0)


def refuse_infinities(name: Name, values: Array) -> None:
    if values.dtype.kind == "f" and np.isinf(values).any():
        raise DataError(
            f"Column {name!r} holds an infinity. Replace it, for example with "
            "df.replace([np.inf, -np.inf], np.nan), or drop those rows."
        )


@dataclass(frozen=True)
class Summary:
    type: Type = Type("unknown")  # noqa: RUF009 (it is frozen)
    moments: Moments = Moments()
    distinct: frozenset[Any] = frozenset()

    @classmethod
    def of(cls, name: Name, values: Values, limit: int | None) -> Summary:
        """`limit` caps the vocabulary of a text column; None gathers no vocabulary."""
        type_ = type_of(name, values)
        if type_.kind == "unknown":
            return cls()
        if type_.kind != "text":
            moments = Moments.of(name, numbers(name, values, type_))
            # A column of gaps alone reads as float whatever the other partitions hold.
            return cls(type_, moments) if np.any(moments.count) else cls()
        distinct = frozenset(factorize(values)[1] if limit is not None else ())
        check_vocabulary(name, distinct, limit)
        return cls(type_, distinct=distinct)

    def merge(self, other: Summary, name: Name, limit: int | None) -> Summary:
        distinct = self.distinct | other.distinct
        check_vocabulary(name, distinct, limit)
        type_ = common_type(name, self.type, other.type)
        return Summary(type_, self.moments + other.moments, distinct)


def common_type(name: Name, first: Type, second: Type) -> Type:
    if "unknown" in (first.kind, second.kind):
        return second if first.kind == "unknown" else first
    if first.shape != second.shape:
        raise DataError(
            f"Column {name!r} holds ragged lists (shape {first.shape} in one partition, "
            f"{second.shape} in another). Pad or cut them to one length."
        )
    if first.kind in _NUMERIC and second.kind in _NUMERIC:
        return max(first, second, key=lambda type_: _NUMERIC.index(type_.kind))
    if first.kind != second.kind:
        raise DataError(
            f"Column {name!r} holds {first.kind} values in one partition and {second.kind} "
            "values in another. Give it one type with astype."
        )
    return first


def check_vocabulary(name: Name, distinct: frozenset[Any], limit: int | None) -> None:
    if limit is None or len(distinct) <= limit:
        return
    remedy = (
        "Leave it out of features, feed it as its own input (features={'name': column}) to a "
        "Hashing or StringLookup layer, or raise the setting dtf.feed.max-categories."
    )
    if str(next(iter(distinct))).startswith(("[", "{")):
        remedy = (
            "It looks like lists that Dask turned into text: make the dataframe under "
            "dask.config.set({'dataframe.convert-string': False}), or use dtf_lab.read."
        )
    raise DataError(f"Text column {name!r} has more than {limit:,} distinct values. {remedy}")
