"""Decide an encoding from the feed options, the column types and their statistics."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dtf_lab.data.encoding import Column, Encoding, Field, Form, Role
from dtf_lab.data.options import FeedOptions, Name, Selection, names_in
from dtf_lab.data.statistics import Summary
from dtf_lab.protocol.errors import ArgumentError, DataError, listing, suggestion


def require_columns(wanted: Iterable[Name], present: Iterable[Name]) -> None:
    present = list(present)
    known = set(present)
    for name in wanted:
        if name not in known:
            hint = suggestion(name, present)
            raise DataError(f"No column {name!r}.{hint} The columns are {listing(present)}.")


def _fields(role: Role, selection: Selection | None) -> list[Field]:
    if selection is None:
        return []
    named: Mapping[Any, Any] = selection if isinstance(selection, dict) else {None: selection}
    fields = []
    for name, columns in named.items():
        matrix = isinstance(columns, list) or (role == "x" and name is None)
        form: Form = "matrix" if matrix else "lone"
        blank = tuple(Column(column, "unknown") for column in names_in(columns))
        fields.append(Field(role, name, form, blank))
    return fields


def outline(options: FeedOptions, columns: list[Name], arrays: bool) -> Encoding:
    """Which columns go into which tensor, with their types still unknown."""
    label, weight, features = options.label, options.weight, options.features
    if arrays:
        label = "y" if label is None and "y" in columns else label
        weight = "w" if weight is None and "w" in columns else weight
    if weight is not None and label is None:
        raise ArgumentError("weight needs a label: batches are x, (x, y) or (x, y, w).")
    targets = names_in(label) + names_in(weight)
    require_columns(targets + names_in(features), columns)
    if features is None:
        features = [name for name in columns if name not in targets]
        if not features:
            raise DataError("No column is left to serve as a feature. Name some in features=.")
        for name in features:
            if not isinstance(name, str | int):
                raise DataError(f"The column name {name!r} is neither text nor a whole number.")
    fields = _fields("x", features) + _fields("y", label) + _fields("w", weight)
    return Encoding(tuple(fields), options.window)


def needs_vocabulary(field: Field) -> bool:
    """Text is one-hot in a matrix and a class number as a label; a lone feature stays text."""
    return field.form == "matrix" or field.role == "y"


def _sorted(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(sorted(values, key=lambda value: (isinstance(value, str), value)))


def _column(field: Field, name: Name, summary: Summary, normalize: bool) -> Column:
    kind = "float" if summary.type.kind == "unknown" else summary.type.kind
    column = Column(name, kind, summary.type.shape)
    if kind == "text":
        if field.role == "w" or (field.role == "y" and field.form == "matrix"):
            remedy = "Give text labels as a dict of output name → column."
            raise DataError(
                f"Column {name!r} holds text where numbers are needed. "
                + (remedy if field.role == "y" else "Choose a numeric weight column.")
            )
        if column.shape:
            raise DataError(f"Array {name!r} holds text. Pass it as a DataFrame instead.")
        return replace(column, vocabulary=_sorted(summary.distinct))
    if field.role == "w":
        return replace(column, kind="float")
    is_id = field.form == "lone" and kind == "int"
    if field.role == "x" and normalize and not is_id:
        moments = summary.moments
        mean, scale = np.asarray(moments.mean).tolist(), np.asarray(moments.scale).tolist()
        return replace(column, mean=mean, scale=scale)
    return column


def complete(blank: Encoding, summaries: Mapping[Name, Summary], normalize: bool) -> Encoding:
    """Fill an outline with types, vocabularies and, if asked, the numbers to normalise by."""
    typed = blank.map_columns(lambda f, c: _column(f, c.name, summaries[c.name], normalize))
    fields = [
        replace(f, form="classes") if f.role == "y" and f.columns[0].kind == "text" else f
        for f in typed.fields
    ]
    return replace(typed, fields=tuple(fields))
