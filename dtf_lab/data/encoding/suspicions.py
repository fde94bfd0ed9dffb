"""Warn of encodings that are legal, and seldom what was meant."""

from __future__ import annotations

import re

from dtf_lab.common.logs import warn
from dtf_lab.data.encoding.codecs.base import Column
from dtf_lab.data.encoding.codecs.categories import Category
from dtf_lab.data.encoding.codecs.ids import Ids
from dtf_lab.data.encoding.columns import CONVERSIONS, plain_value, spelt_as
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.encoding.statistics import FEW
from dtf_lab.data.encoding.windows import Steps
from dtf_lab.data.options import FeedOptions, Name, names_in
from dtf_lab.readers.files import has_image_suffix

_ENTITIES = "user|item|movie|film|customer|product|account|session|device|store|shop|ad|order"
_LIKE_AN_ID = re.compile(
    rf"(?i:({_ENTITIES})(id)?|(.*[\W_])?(id|key|uid|sku|zip|zipcode|postcode)|id[\W_].*)|.*[a-z]I[dD]"
)


_SAMPLED, _ENOUGH_ROWS, _HARDLY_REPEATS = 200, 100, 0.9


def _warn_of_text(column: Column, encoding: Encoding, named: bool, rows: int) -> None:
    if isinstance(column, Category):
        count, some = len(column.vocabulary), column.vocabulary
    elif isinstance(column, Ids) and not column.shape:
        words, rows = encoding.vocabularies[column.name].values, rows - column.gaps
        count, some = len(words), tuple(words[:_SAMPLED].to_pylist())
    else:
        return
    name = column.name
    if not named and count > FEW and all(has_image_suffix(plain_value(value)) for value in some):
        warn(
            f"Column {name!r} holds the names of images, and the model gets only those names. To "
            f"give it the images, pass images={{{name!r}: (224, 224)}}."
        )
    elif not named and count > FEW and (spelt := spelt_as(some)):
        warn(
            f"Column {name!r} holds {spelt} as text, such as {plain_value(some[0])!r:.40}, so the "
            f"model cannot tell near values from far ones. {CONVERSIONS[spelt]} If they are codes, "
            "name the column in ids= or categories=."
        )
    elif rows >= _ENOUGH_ROWS and count > _HARDLY_REPEATS * rows:
        warn(
            f"Column {name!r} has {count:,} distinct values in {rows:,} rows. One that hardly ever "
            "repeats teaches the model nothing: leave the column out of features."
        )


def warn_of_disorder(steps: Steps, encoding: Encoding) -> None:
    """Other dates, such as birthdays, may be in any order if one date shows the right one."""
    names = {name for name, _ in steps}
    if names and all(steps[name, False] for name in names):
        name = max(names, key=lambda name: abs(steps[name, True] - steps[name, False]))
        how = "are out of order" if steps[name, True] else "run backwards"
        by = [*names_in(encoding.window_by), name]
        remedy = f"Sort them with sort_values({by!r})"
        remedy += "" if len(by) > 1 else ", or pass window_by= if they are several series"
        warn(f"The rows {how} in {name!r}, so a window sees the future. {remedy}.")


def warn_of_leaks(names: list[Name]) -> None:
    for name in names:
        warn(
            f"Column {name!r} gives the label away all by itself. If it is not known at the time "
            "of a prediction, leave it out of features."
        )


def warn_about(encoding: Encoding, options: FeedOptions, rows: int) -> None:
    """`rows` are those of the whole data, or 0 if they have not been counted."""
    features = [(field, column) for field in encoding.role("x") for column in field.columns]
    for field, column in features:
        _warn_of_text(column, encoding, column.name in options.kinds, rows)
        is_number = field.form == "matrix" and column.kind == "int" and len(features) > 1
        if is_number and _LIKE_AN_ID.fullmatch(str(column.name)):
            warn(
                f"Column {column.name!r} looks like an id, and is fed as a number. Name it in ids= "
                "or categories=, leave it out of features, or cast it to float to keep it so."
            )
    labels = {column.name for field in encoding.role("y") for column in field.columns}
    for name in labels & {column.name for _, column in features} if encoding.window else ():
        warn(
            f"The last row of each window holds its own label, {name!r}, so the model can copy "
            "it. To forecast, use the next row's value as the label, made with shift(-1)."
        )
