"""One codec for each kind of column. To add a kind, write its class and list it here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from dtf_lab.data.encoding.codecs.base import Column, ColumnRequest, Sample
from dtf_lab.data.encoding.codecs.calendar import Calendar
from dtf_lab.data.encoding.codecs.categories import Category, ClassLabel, Strings
from dtf_lab.data.encoding.codecs.ids import HashedIds, Ids
from dtf_lab.data.encoding.codecs.image import Image
from dtf_lab.data.encoding.codecs.ngrams import Ngrams
from dtf_lab.data.encoding.codecs.numbers import Fractions, Number, PaddedNumbers, RobustNumber
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.columns import Values
from dtf_lab.data.encoding.statistics import Summary
from dtf_lab.data.options import Name

# Each is asked in turn whether a column is its own. The last takes whatever is left.
# Saved models and checkpoints hold these names.
_BY_NAME: dict[str, type[Column]] = {
    "image": Image,
    "ngrams": Ngrams,
    "hashed": HashedIds,
    "ids": Ids,
    "padded": PaddedNumbers,
    "calendar": Calendar,
    "classes": ClassLabel,
    "strings": Strings,
    "category": Category,
    "tensor": Tensor,
    "fractions": Fractions,
    "robust": RobustNumber,
    "number": Number,
}
CODECS = tuple(_BY_NAME.values())


def likely_option(name: Name, values: Values, literal: bool) -> str:
    """Return the feed option that one partition's values suggest for a column, or ""."""
    sample = Sample(name, values, ColumnRequest(literal=literal))
    return next((codec.OPTION for codec in CODECS if codec.is_likely(sample)), "")


def needs_no_pass(option: str) -> bool:
    return any(codec.NEEDS_NO_PASS and option == codec.OPTION for codec in CODECS)


def summarise(name: Name, values: Values, question: ColumnRequest) -> Summary:
    sample = Sample(name, values, question)
    return next(filter(None, (codec.summarise(sample) for codec in CODECS)))


def learn(name: Name, summary: Summary, question: ColumnRequest) -> Column:
    return next(filter(None, (codec.learn(name, summary, question) for codec in CODECS)))


def to_json(column: Column) -> dict[str, Any]:
    """Return a column's codec and those of its fields that differ from their defaults."""
    (name,) = (name for name, codec in _BY_NAME.items() if type(column) is codec)
    own = {f.name: v for f in fields(column) if (v := getattr(column, f.name)) != f.default}
    return {"codec": name, **own}


def from_json(stored: Mapping[str, Any]) -> Column:
    codec, own = _BY_NAME[stored["codec"]], dict[str, Any]()
    for one in (one for one in fields(codec) if one.name in stored):
        own[one.name] = tuple(stored[one.name]) if one.default == () else stored[one.name]
    return codec(**own)
