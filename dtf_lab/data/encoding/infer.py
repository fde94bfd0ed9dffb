"""Decide an encoding from the feed options, the column types and their statistics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dtf_lab.common.errors import ArgumentError, DataError, listing, suggestion
from dtf_lab.data.encoding import codecs
from dtf_lab.data.encoding.codecs.base import Column, ColumnRequest, Form, Role
from dtf_lab.data.encoding.codecs.numbers import Fractions, Number
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.spec import Encoding, Field, array_field
from dtf_lab.data.encoding.statistics import Summary
from dtf_lab.data.options import DataNeeds, FeedOptions, Name, Selection, names_in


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
        draft = tuple(Column(column) for column in names_in(columns))
        fields.append(Field(role, name, form, draft))
    return fields


def _with_own_inputs(
    fields: list[Field], names: dict[Name, Column], form: Form = "ids"
) -> list[Field]:
    """Give each of these columns an input. The other features become the input "features"."""
    if not names:
        return fields
    result, placed = [], set()
    for field in fields:
        rest = tuple(column for column in field.columns if column.name not in names)
        if field.role != "x":
            continue
        if field.form == "lone" and not rest:
            placed.add(field.columns[0].name)
            result.append(replace(field, form=form))
        elif rest:
            result.append(replace(field, name=field.name or "features", columns=rest))
    result += [Field("x", str(n), form, (c,)) for n, c in names.items() if n not in placed]
    for name, count in Counter(field.name for field in result).items():
        if count > 1:
            raise ArgumentError(f"Two inputs would be called {name!r}. Rename the id column.")
    return result + [field for field in fields if field.role != "x"]


def _named_for(options: FeedOptions, form: Form) -> list[Name]:
    """Return the columns that an option names, if that option's codec needs this form."""
    needing = [codec.OPTION for codec in codecs.CODECS if form == codec.FORM]
    return [name for name, option in options.kinds.items() if option in needing]


def outline(
    options: FeedOptions, columns: list[Name], arrays: bool, split_by: list[Name]
) -> Encoding:
    """Decide which columns go into which tensor. Those in `split_by` are no features by default."""
    label, weight, features = options.label, options.weight, options.features
    if arrays:
        label = "y" if label is None and "y" in columns else label
        weight = "w" if weight is None and "w" in columns else weight
    if weight is not None and label is None:
        raise ArgumentError("weight needs a label: batches are x, (x, y) or (x, y, w).")
    targets = names_in(label) + names_in(weight)
    images, widened = _named_for(options, "image"), _named_for(options, "matrix")
    ids = [*_named_for(options, "ids"), *images]
    if images and options.window:
        raise ArgumentError("window cannot be used with images.")
    treated = [*widened, *(options.max_length if isinstance(options.max_length, dict) else ())]
    named = [*targets, *names_in(features), *ids, *treated, *names_in(options.window_by)]
    require_columns(named, columns)
    for name in {*ids, *names_in(options.calendar)} & {*targets}:
        raise ArgumentError(
            f"{name!r} is the label or weight, so {options.kinds[name]} cannot name it."
        )
    if features is None:
        left_out = {*targets, *({*split_by} - {*treated})}
        features = [name for name in columns if name not in left_out]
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
    fields = inputs + _fields("y", label) + _fields("w", weight)
    fields = _with_own_inputs(fields, {name: Column(name) for name in ids if name not in images})
    fields = _with_own_inputs(fields, {name: Column(name) for name in images}, "image")
    return Encoding(tuple(fields), options.window, options.window_by)


def outline_of_arrays(types: Mapping[Name, Any], natives: Mapping[Name, str]) -> Encoding:
    """Give each array a tensor as Keras would, but number a text label."""
    fields = []
    for name, type_ in types.items():
        if isinstance(type_, DataError):
            raise type_
        is_feature, native = str(name)[0] == "x", natives.get(name)
        if native and str(name)[0] != "w" and (is_feature or native != "string"):
            fields.append(array_field(Tensor(name, native, type_.shape)))
        else:
            column = Column(name) if native or str(name)[0] == "w" else Fractions(name)
            fields.append(array_field(column, "matrix" if is_feature and type_.shape else "lone"))
    return Encoding(tuple(fields))


def column_requests(
    draft: Encoding, options: FeedOptions, limit: int, needs: DataNeeds, likely: Mapping[Name, str]
) -> dict[Name, ColumnRequest]:
    """Return the request for each column. `likely` has the options that their values suggest."""
    found = {}
    common = ColumnRequest(
        normalize=needs.normalize or options.normalize,
        task=needs.task,
        literal=needs.literal,
        positive=needs.positive,
        quantiles=needs.quantiles,
    )
    by_name = isinstance(options.max_length, dict)
    # A column may serve twice. The last word is that of the field which needs a vocabulary.
    for field in sorted(draft.fields, key=_needs_vocabulary):
        for name in (column.name for column in field.columns if not isinstance(column, Tensor)):
            length = options.length_of(name) if field.role == "x" or by_name else None
            guess = likely.get(name, "") if (field.role, field.form) == ("x", "matrix") else ""
            option = (
                options.kinds.get(name) or guess or ("max_length" if by_name and length else "")
            )
            length = None if option == "text" and not by_name else length
            found[name] = replace(
                common,
                role=field.role,
                form=field.form,
                option=option,
                limit=limit if _needs_vocabulary(field) else None,
                length=length,
                size=options.size_of(name),
            )
    return found


def _needs_vocabulary(field: Field) -> bool:
    """Return whether a field's text is numbered. Only a lone feature stays text."""
    return field.form == "matrix" or field.role == "y"


def complete(
    draft: Encoding, summaries: Mapping[Name, Summary], requests: Mapping[Name, ColumnRequest]
) -> Encoding:
    """Return the encoding that an outline becomes, given the statistics of its columns."""

    def learnt(field: Field, column: Column) -> Column:
        if isinstance(column, Tensor):
            return column
        question = replace(requests[column.name], role=field.role, form=field.form)
        found = codecs.learn(column.name, summaries[column.name], question)
        is_as_given = isinstance(column, Fractions) and type(found) is Number and not question.task
        return Fractions(**vars(found)) if is_as_given else found

    typed = draft.map_columns(learnt)
    found_ids = {
        column.name: column
        for field in typed.fields
        for column in field.columns
        if column.FORM == "ids" != field.form
    }
    fields = [
        replace(field, form="classes") if field.columns[0].FORM == "classes" else field
        for field in _with_own_inputs(list(typed.fields), found_ids)
    ]
    own_inputs = {field.columns[0].name for field in fields if field.form == "ids"}
    vocabularies = {
        n: s.vocabulary for n, s in summaries.items() if s.vocabulary and n in own_inputs
    }
    return replace(draft, fields=tuple(fields), vocabularies=vocabularies)
