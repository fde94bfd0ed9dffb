"""Apply an encoding to one partition."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from dtf_lab.data import calendar, lists
from dtf_lab.data.columns import Array, Type, Values, changed, factorize, numbers, row_count
from dtf_lab.data.encoding import Arrays, Column, Encoding, Field
from dtf_lab.data.options import Name
from dtf_lab.data.schema import require_columns
from dtf_lab.data.statistics import Moments, refuse_infinities
from dtf_lab.protocol import memory
from dtf_lab.protocol.errors import DataError, listing

_EXACT_IN_FLOAT32 = 2**24
# Rows are interleaved in runs that fit the CPU's cache: several times faster than whole columns.
_RUN_BYTES = 512 * 1024


class MeanNeeded(DataError):
    """A gap turned up in a column whose mean has not been computed."""


def _fill_gaps(field: Field, column: Column, values: Array) -> Array:
    if field.role != "x":
        what = "label" if field.role == "y" else "weight"
        raise DataError(
            f"The {what} column {column.name!r} has missing values. Drop those rows with "
            f"dropna(subset=[{column.name!r}]) or fill them."
        )
    if field.dtype == "int64":
        raise DataError(
            f"The id column {column.name!r} has missing values. Pass ids=[{column.name!r}], or "
            "fill them with an id of their own."
        )
    if column.mean is None:
        raise MeanNeeded(f"Column {column.name!r} has missing values and no mean to fill them.")
    return np.where(np.isnan(values), column.mean, values)


def _refuse_lossy(field: Field, column: Column, values: Array) -> None:
    """Refuse values that the field's dtype would change by more than rounding a fraction."""
    name = column.name
    if field.dtype == "int64":
        fractions = values.dtype.kind == "f" and (values != np.floor(values)).any()
        if fractions or (values.dtype == np.uint64 and values.max() >= 2**63):
            raise DataError(
                f"Column {name!r} was taken for int64 but holds values that are not. "
                "Give it one type with astype."
            )
        return
    whole = column.kind == "int" or values.dtype.kind in "iu"
    if values.dtype == np.float32 or values.dtype.itemsize < 4:
        return
    largest = max(abs(float(values.min())), abs(float(values.max())))
    if largest > float(np.finfo(np.float32).max):
        raise DataError(f"Column {name!r} holds {largest:g}, too large for float32. Rescale it.")
    if whole and column.scale is None and largest > _EXACT_IN_FLOAT32:
        bad = values[(values.astype(np.float32).astype(values.dtype) != values)]
        bad = bad[bad == np.floor(bad)]
        if bad.size:
            raise DataError(
                f"Column {name!r} holds the integer {int(bad[0])}, which float32 would corrupt. "
                f"If it holds ids, pass ids=[{name!r}]; for a "
                "quantity, pass normalize=True or cast it with astype('float64')."
            )


def _numbers(field: Field, column: Column, raw: Values, seen: dict[Name, Moments]) -> Array:
    if column.padded:
        return _padded(field, column, raw)
    if column.calendar:
        days = calendar.days(column.name, raw)
        parts = np.nan_to_num(np.stack(calendar.parts(days, np), axis=1))
        return np.column_stack([_checked(field, column, days, seen), parts])
    values = numbers(column.name, raw, Type(column.kind, column.shape))  # type: ignore[arg-type]
    return _checked(field, column, values, seen)


def _padded(field: Field, column: Column, raw: Values) -> Array:
    values = lists.padded_numbers(column.name, raw, column.shape[0], field.dtype == "int64")
    refuse_infinities(column.name, values)
    if column.scale is not None:
        values = (values - np.asarray(column.mean)) / np.asarray(column.scale)
    values = np.nan_to_num(values)
    if values.size:
        _refuse_lossy(field, column, values)
    return values


def _checked(field: Field, column: Column, values: Array, seen: dict[Name, Moments]) -> Array:
    if not values.size:
        return values
    # One sum finds gaps and infinities, and yields the mean for later gaps at no further cost.
    with np.errstate(invalid="ignore", over="ignore"):
        total = values.sum(axis=0, dtype=np.float64)
    if not np.isfinite(total).all():
        refuse_infinities(column.name, values)
        if np.isnan(values).any():
            values = _fill_gaps(field, column, values)
    elif column.mean is None and field.role == "x":
        seen[column.name] = Moments(len(values), total / len(values))
    if column.scale is not None:
        values = (values - np.asarray(column.mean, dtype=np.float64)) / np.asarray(column.scale)
    _refuse_lossy(field, column, values)
    return values


def _kinds(values: Iterable[Any]) -> set[str]:
    return {"text" if isinstance(value, str) else "float" for value in values}


def _codes(field: Field, column: Column, raw: Values) -> Array:
    codes, distinct = factorize(raw)
    other = len(column.vocabulary)
    places = {value: place for place, value in enumerate(column.vocabulary)}
    found = np.array([places.get(value, -1) for value in distinct], np.int64)
    if (found < 0).all() and distinct and column.vocabulary:
        trained, given = (_kinds(values) for values in (column.vocabulary, distinct))
        if not trained & given:
            raise changed(column.name, trained.pop(), given.pop())
    if field.form == "classes":
        if (codes < 0).any():
            _fill_gaps(field, column, codes)
        if (found < 0).any():
            raise DataError(
                f"The label column {column.name!r} holds {distinct[int(found.argmin())]!r}, which "
                f"is not among the classes {listing(column.vocabulary)}. Correct or drop such rows."
            )
    # The appended entry is where a gap's code of -1 lands.
    return np.append(np.where(found < 0, other, found), other).astype(np.int32)[codes]


def _text(raw: Values) -> Array:
    codes, distinct = pd.Series(raw).factorize()
    table = [v if isinstance(v, bytes) else str(v).encode() for v in distinct.tolist()]
    return np.array([*table, b""], dtype=object)[codes]


def _matrix(columns: list[Array], rows: int, dtype: Any) -> Array:
    if not columns or not rows:
        width = sum(int(np.prod(column.shape[1:])) for column in columns)
        return np.empty((rows, width), dtype=dtype)
    if len(columns) == 1 or any(column.ndim > 1 for column in columns):
        flat = [column.reshape(rows, -1) for column in columns]
        return np.concatenate(flat, axis=1, dtype=dtype, casting="unsafe")
    matrix = memory.empty((rows, len(columns)), dtype)
    # A power of two would clash in the cache.
    run = max(_RUN_BYTES // (4 * len(columns)), 256) | 16
    scratch = memory.empty((len(columns), run), dtype)
    for start in range(0, rows, run):
        piece = scratch[:, : min(run, rows - start)]
        for line, column in zip(piece, columns, strict=True):
            line[:] = column[start : start + run]
        matrix[start : start + run] = piece.T
    return matrix


def encode(encoding: Encoding, table: dict[Name, Values]) -> tuple[Arrays, dict[Name, Moments]]:
    """Return the arrays to store, and the moments of the features that have no mean yet."""
    require_columns(encoding.column_names, table)
    rows = row_count(table)
    arrays: Arrays = {}
    seen: dict[Name, Moments] = {}
    for field in encoding.fields:
        if field.form == "ids":
            (c,) = field.columns
            vocabulary = encoding.vocabularies[c.name]
            arrays[field.key] = vocabulary.codes(c.name, table[c.name], c.shape, c.padded)
            continue
        texts = [c for c in field.columns if c.kind == "text"]
        others = [
            _numbers(field, c, table[c.name], seen) for c in field.columns if c.kind != "text"
        ]
        if field.form == "matrix":
            arrays[field.key] = _matrix(others, rows, np.float32)
            if texts:
                codes = [_codes(field, column, table[column.name]) for column in texts]
                arrays[field.codes_key] = _matrix(codes, rows, np.int32)
        elif field.form == "classes":
            arrays[field.key] = _codes(field, texts[0], table[texts[0].name]).astype(np.int64)
        elif texts:
            arrays[field.key] = _text(table[texts[0].name])
        else:
            arrays[field.key] = np.ascontiguousarray(others[0], dtype=field.dtype)
    return arrays, seen
