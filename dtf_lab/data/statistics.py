"""Per-column statistics that merge across partitions."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from dtf_lab.data import calendar, ids, lists
from dtf_lab.data.columns import (
    Array,
    Kind,
    Ragged,
    Type,
    Values,
    factorize,
    numbers,
    ragged,
    type_of,
)
from dtf_lab.data.options import Name
from dtf_lab.protocol.errors import DataError

_NUMERIC = ("bool", "int", "float")
_TIMES = ("date", "duration")
FEW = 32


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
class Question:
    """What the pass over the data must find out about a column.

    `limit` caps a vocabulary for one-hot; None gathers none. Lists are cut to `length` if they are
    uneven, and always for the use "padded". "any" takes text as ids, and "target" counts a
    label's values while they are few.
    """

    use: Literal["plain", "ids", "any", "category", "calendar", "padded", "target"] = "plain"
    limit: int | None = None
    length: int | None = None


@dataclass(frozen=True)
class Summary:
    """Lists that have been cut to one length are summed up in `cut`; `uneven` ones only there."""

    type: Type = Type("unknown")  # noqa: RUF009 (it is frozen)
    moments: Moments = Moments()
    distinct: frozenset[Any] = frozenset()
    ids: bool = False
    gaps: int = 0
    cut: Moments = Moments()
    uneven: bool = False

    @classmethod
    def of(cls, name: Name, values: Values, question: Question) -> tuple[Summary, Any]:
        """Return the summary and, for an id column, its distinct ids."""
        if question.use == "ids" or (question.use == "any" and _suits_ids(name, values, question)):
            flat, items = ids.read(name, values, question.length)
            type_ = Type(ids.kind_of(flat), items.taken.shape[1:] if items else ())
            distinct = flat[:0] if type_.kind == "unknown" else flat.unique().drop_null()
            return cls(type_, ids=True, gaps=flat.null_count), distinct
        if question.length and lists.holds_lists(values):
            return cls._of_lists(name, values, question), None
        return cls._of_plain(name, values, question), None

    @classmethod
    def _of_lists(cls, name: Name, values: Values, question: Question) -> Summary:
        assert question.length
        items = lists.to_arrow(name, values).flatten()
        if lists.is_list(items) and question.use != "padded":
            return cls._of_plain(name, values, question)
        cut = Moments.of(name, lists.padded_numbers(name, values, question.length))
        if question.use != "padded" and len(items):
            with contextlib.suppress(Ragged):
                return replace(cls._of_plain(name, values, question), cut=cut)
        whole = pa.types.is_integer(items.type)
        kind: Kind = "unknown" if not len(items) else "int" if whole else "float"
        return cls(Type(kind, (question.length,)), cut=cut, uneven=True)

    @classmethod
    def _of_plain(cls, name: Name, values: Values, question: Question) -> Summary:
        type_, use = type_of(name, values), question.use
        if type_.kind == "unknown" or (use != "plain" and pd.isna(values).all(axis=None)):
            return cls()
        if use == "calendar" and type_ in (Type("date"), Type("text")):
            return cls(Type("date"), Moments.of(name, calendar.days(name, values)))
        if use == "calendar" or (use == "category" and (type_.shape or type_.kind in _TIMES)):
            option, fits = ("calendar", "dates") if use == "calendar" else ("categories", "numbers")
            raise DataError(f"{option} names {name!r}, which must hold {fits} and does not.")
        if type_.kind == "text" or use == "category":
            distinct = frozenset(factorize(values)[1] if question.limit is not None else ())
            check_vocabulary(name, distinct, question.limit)
            return cls(replace(type_, kind="text"), distinct=distinct)
        found = numbers(name, values, type_)
        moments = Moments.of(name, found)
        few = pd.unique(found)[: FEW + 1].tolist() if use == "target" and not type_.shape else ()
        # A column of gaps alone reads as float whatever the other partitions hold.
        return cls(type_, moments, frozenset(few)) if np.any(moments.count) else cls()

    def merge(self, other: Summary, name: Name, question: Question) -> Summary:
        distinct = self.distinct | other.distinct
        first, second = self.type, other.type
        uneven = self.uneven or other.uneven
        if question.length and len(first.shape) == len(second.shape) == 1:
            uneven |= first.shape != second.shape
        if uneven:
            first, second = (replace(t, shape=(question.length or 0,)) for t in (first, second))
        type_ = common_type(name, first, second)
        if type_.kind == "text":
            check_vocabulary(name, distinct, question.limit)
        else:
            distinct = frozenset(itertools.islice(distinct, FEW + 1))
        return Summary(
            type_,
            Moments() if uneven else self.moments + other.moments,
            distinct,
            self.ids or other.ids,
            self.gaps + other.gaps,
            self.cut + other.cut,
            uneven,
        )


def _suits_ids(name: Name, values: Values, question: Question) -> bool:
    if lists.holds_lists(values):
        items = lists.to_arrow(name, values).flatten()
        return not (items.type == pa.null() or lists.is_numeric(items) or lists.is_list(items))
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.dtype.categories.dtype.kind in "OUiu" and not any(
            isinstance(value, pd.Interval) for value in values.dtype.categories[:1]
        )
    return type_of(name, values) == Type("text")


def common_type(name: Name, first: Type, second: Type) -> Type:
    if "unknown" in (first.kind, second.kind):
        return second if first.kind == "unknown" else first
    if first.shape != second.shape:
        raise ragged(name, f"shape {first.shape} in one partition, {second.shape} in another")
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
        f"If they are ids, pass ids=[{name!r}]. Otherwise leave it out of features, or raise the "
        "setting dtf.feed.max-categories."
    )
    if str(next(iter(distinct))).startswith(("[", "{")):
        remedy = (
            "It looks like lists that Dask turned into text: make the dataframe under "
            "dask.config.set({'dataframe.convert-string': False}), or use dtf_lab.read."
        )
    raise DataError(f"Column {name!r} has more than {limit:,} distinct values. {remedy}")
