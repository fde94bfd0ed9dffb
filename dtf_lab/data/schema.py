"""Decide an encoding from the feed options, the column types and their statistics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dtf_lab.data.columns import Type, plain_value
from dtf_lab.data.encoding import Column, Encoding, Field, Form, Role
from dtf_lab.data.ids import FIRST, Vocabulary
from dtf_lab.data.options import FeedOptions, Name, Selection, names_in
from dtf_lab.data.statistics import FEW, Question, Summary
from dtf_lab.protocol.errors import ArgumentError, DataError, listing, suggestion
from dtf_lab.protocol.logs import caution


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


def _with_ids(fields: list[Field], names: list[Name]) -> list[Field]:
    """Give each id column an input of its own. The other features become the input "features"."""
    if not names:
        return fields
    result, placed = [], set()
    for field in fields:
        rest = tuple(column for column in field.columns if column.name not in names)
        if field.role != "x":
            continue
        if field.form == "lone" and not rest:
            placed.add(field.columns[0].name)
            result.append(replace(field, form="ids"))
        elif rest:
            result.append(replace(field, name=field.name or "features", columns=rest))
    result += [Field("x", str(n), "ids", (Column(n, "unknown"),)) for n in names if n not in placed]
    for name, count in Counter(field.name for field in result).items():
        if count > 1:
            raise ArgumentError(f"Two inputs would be called {name!r}. Rename the id column.")
    return result + [field for field in fields if field.role != "x"]


def outline(options: FeedOptions, columns: list[Name], arrays: bool) -> Encoding:
    """Which columns go into which tensor, with their types still unknown."""
    label, weight, features = options.label, options.weight, options.features
    if arrays:
        label = "y" if label is None and "y" in columns else label
        weight = "w" if weight is None and "w" in columns else weight
    if weight is not None and label is None:
        raise ArgumentError("weight needs a label: batches are x, (x, y) or (x, y, w).")
    targets, ids = names_in(label) + names_in(weight), names_in(options.ids)
    widened = names_in(options.categories) + names_in(options.calendar)
    treated = [*widened, *(options.max_length if isinstance(options.max_length, dict) else ())]
    named = [*targets, *names_in(features), *ids, *treated, *names_in(options.window_by)]
    require_columns(named, columns)
    for name in {*ids, *names_in(options.calendar)} & {*targets}:
        raise ArgumentError(f"{name!r} is the label or weight, so ids and calendar cannot name it.")
    if features is None:
        features = [name for name in columns if name not in targets]
        if not features:
            raise DataError("No column is left to serve as a feature. Name some in features=.")
        for name in features:
            if not isinstance(name, str | int):
                raise DataError(f"The column name {name!r} is neither text nor a whole number.")
    for name in {*treated} - {*names_in(features), *ids, *targets}:
        raise ArgumentError(f"Column {name!r} has an option of its own, but is not in features.")
    inputs = [
        replace(field, form="matrix") if field.columns[0].name in widened else field
        for field in _fields("x", features)
    ]
    fields = _with_ids(inputs + _fields("y", label) + _fields("w", weight), ids)
    return Encoding(tuple(fields), options.window, options.window_by, options.transform is not None)


def questions(
    blank: Encoding, options: FeedOptions, limit: int, automatic: bool
) -> dict[Name, Question]:
    """`automatic` leaves it to the data which columns are ids, and what the label is."""
    found = {}
    # A column may serve twice. The last word is that of the field which needs a vocabulary.
    for field in sorted(blank.fields, key=_needs_vocabulary):
        for name in (column.name for column in field.columns):
            question = Question("plain", limit if _needs_vocabulary(field) else None)
            if field.role == "x" or isinstance(options.max_length, dict):
                question = replace(question, length=options.length_of(name))
            if field.form == "ids":
                question = replace(question, use="ids")
            elif name in names_in(options.categories):
                question = replace(question, use="category")
            elif name in names_in(options.calendar):
                question = replace(question, use="calendar")
            elif isinstance(options.max_length, dict) and question.length:
                question = replace(question, use="padded")
            elif automatic and field.role != "w":
                question = replace(question, use="any" if field.role == "x" else "target")
            found[name] = question
    return found


def _needs_vocabulary(field: Field) -> bool:
    """Text is one-hot in a matrix and a class number as a label; a lone feature stays text."""
    return field.form == "matrix" or field.role == "y"


def _sorted(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(sorted(values, key=lambda value: (isinstance(value, str), value)))


def _column(field: Field, name: Name, summary: Summary, asked: Question, normalize: bool) -> Column:
    kind = "float" if summary.type.kind == "unknown" else summary.type.kind
    column = Column(name, kind, summary.type.shape, padded=summary.uneven)
    if field.form == "ids":
        if summary.type.kind == "unknown":
            raise DataError(f"The id column {name!r} has no values. Leave it out.")
        return replace(
            column, kind="id", gaps=summary.gaps, padded=bool(column.shape and asked.length)
        )
    if asked.use == "padded" and not column.padded:
        raise DataError(f"max_length names {name!r}, which holds no lists.")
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
    if asked.use == "calendar":
        column = replace(column, kind="date", calendar=True)
    moments = summary.cut if summary.uneven else summary.moments
    mean, scale = np.asarray(moments.mean).tolist(), np.asarray(moments.scale).tolist()
    if field.role == "y" and asked.use == "target":
        return replace(column, spread=[mean, scale])
    is_id = field.form == "lone" and kind == "int"
    if field.role == "x" and normalize and not is_id:
        return replace(column, mean=mean, scale=scale)
    return column


def _as_classes(name: Name, summary: Summary, task: str) -> Summary:
    """A label of two values, or of the whole numbers from 0 to a few, names classes."""
    values, type_ = summary.distinct, summary.type
    if type_.kind == "text" and task == "number":
        raise DataError(f"task='number' needs a label of numbers, and {name!r} holds text.")
    if type_.kind == "text" or task == "number":
        return summary
    countable = len(values) <= FEW and type_.kind in ("bool", "int", "float") and not type_.shape
    counted = type_.kind == "int" and values == set(range(len(values)))
    if task == "classes" and not countable:
        raise DataError(f"The label {name!r} has many values. Pass categories=[{name!r}].")
    if not countable or not (task == "classes" or counted or len(values) == 2):
        return summary
    if task != "classes" and len(values) > 2:
        caution(
            f"The label {name!r} holds the numbers 0 to {len(values) - 1}, which are taken as "
            "classes. Pass tabular(task='number') if they are amounts, or task='classes'."
        )
    return Summary(Type("text"), distinct=frozenset(v for v in values if v == v))


def complete(
    blank: Encoding,
    summaries: Mapping[Name, Summary],
    asked: Mapping[Name, Question],
    vocabularies: Mapping[Name, Vocabulary],
    normalize: bool,
    task: str | None,
) -> Encoding:
    """Fill an outline with types, vocabularies and, if asked, the numbers to normalise by."""
    summaries, vocabularies = dict(summaries), dict(vocabularies)
    for name, question in asked.items():
        summary, ids = summaries[name], vocabularies.get(name)
        if question.use == "any" and ids and len(ids) <= (question.limit or 0):
            if not summary.type.shape:
                words = map(plain_value, vocabularies.pop(name).values.to_pylist())
                summaries[name] = Summary(Type("text"), distinct=frozenset(words))
        elif task and question.use == "target" and blank.role("y")[0].form == "lone":
            summaries[name] = _as_classes(name, summary, task)
    if promoted := [name for name in vocabularies if asked[name].use == "any"]:
        blank = replace(blank, fields=tuple(_with_ids(list(blank.fields), promoted)))

    def typed(field: Field, blank_column: Column) -> Column:
        name = blank_column.name
        column = _column(field, name, summaries[name], asked[name], normalize)
        return (
            replace(column, size=len(vocabularies[name]) + FIRST) if column.kind == "id" else column
        )

    fields = [
        replace(f, form="classes") if f.role == "y" and f.columns[0].kind == "text" else f
        for f in blank.map_columns(typed).fields
    ]
    return replace(blank, fields=tuple(fields), vocabularies=vocabularies)
