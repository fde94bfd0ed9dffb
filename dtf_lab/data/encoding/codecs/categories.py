"""Text, and numbers that name things: one-hot as a feature, numbered as a label, or as it is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dtf_lab.common.errors import DataError, listing
from dtf_lab.common.logs import warn
from dtf_lab.data.encoding.codecs.base import (
    Column,
    Drift,
    Form,
    Place,
    Question,
    Sample,
    missing_target,
    unseen,
)
from dtf_lab.data.encoding.columns import Array, Type, Values, changed, factorize, plain_value
from dtf_lab.data.encoding.statistics import FEW, Summary, check_vocabulary
from dtf_lab.data.options import Name


def _sorted(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(sorted(values, key=lambda value: (isinstance(value, str), value)))


def _kinds(values: Iterable[Any]) -> set[str]:
    return {"text" if isinstance(value, str) else "float" for value in values}


@dataclass(frozen=True)
class Category(Column):
    """It has one place more than its vocabulary, for gaps and unseen values."""

    OPTION, ONE_HOT = "categories", True
    FORM: ClassVar[Form] = "matrix"

    kind: str = "text"
    vocabulary: tuple[Any, ...] = ()

    @classmethod
    def summarise(cls, sample: Sample) -> Summary | None:
        name, question = sample.name, sample.question
        named = question.option == Category.OPTION
        if sample.empty or not (named or sample.type.kind == "text"):
            return None
        if named and (sample.type.shape or sample.type.kind in ("date", "duration")):
            raise DataError(f"categories names {name!r}, which must hold numbers and does not.")
        distinct = Counter[Any]()
        if question.limit is not None:
            codes, values = factorize(sample.values)
            for value, count in zip(values, np.bincount(codes[codes >= 0]).tolist(), strict=True):
                distinct[value] += count
        check_vocabulary(name, distinct, question.limit)
        return Summary(replace(sample.type, kind="text"), distinct=distinct)

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: Question) -> Column | None:
        if summary.vocabulary:  # Too few to be ids.
            words = map(plain_value, summary.vocabulary.values.to_pylist())
            return cls(name, vocabulary=_sorted(set(words)))
        if summary.type.kind != "text":
            return None
        if question.role == "w" or (question.role, question.form) == ("y", "matrix"):
            remedy = "Give text labels as a dict of output name → column."
            raise DataError(
                f"Column {name!r} holds text where numbers are needed. "
                + (remedy if question.role == "y" else "Choose a numeric weight column.")
            )
        if summary.type.shape:
            raise DataError(f"Array {name!r} holds text. Pass it as a DataFrame instead.")
        return cls(name, vocabulary=_sorted(summary.distinct))

    @property
    def read_as(self) -> str:
        return f"category of {len(self.vocabulary):,} values"

    @property
    def width(self) -> int:
        return len(self.vocabulary) + 1

    def encode(self, raw: Values, place: Place) -> Array:
        codes, distinct = factorize(raw)
        other = len(self.vocabulary)
        places = {value: number for number, value in enumerate(self.vocabulary)}
        found = [places.get(value, other) for value in distinct]
        if set(found) == {other} and self.vocabulary:
            trained, given = _kinds(self.vocabulary), _kinds(distinct)
            if not trained & given:
                raise changed(self.name, trained.pop(), given.pop())
        # The appended entry is where a gap's code of -1 lands.
        return np.array([*found, other], np.int32)[codes]

    def drift(self, raw: Values, place: Place) -> Drift | None:
        (codes, distinct), known = factorize(raw), {*self.vocabulary}
        present = [distinct[code] for code in codes if code >= 0]
        return unseen(len(present), [v for v in present if v not in known], known.__contains__)

    def raw_dtype(self, place: Place) -> str:
        if not self.vocabulary or "text" in _kinds(self.vocabulary):
            return "string"
        return "int64" if any(abs(value) >= 2**53 for value in self.vocabulary) else "float64"

    def export(self, raw: Any, place: Place, tf: Any) -> Any:
        values = [*map(str, self.vocabulary)] if raw.dtype == tf.string else self.vocabulary
        known = tf.constant(np.array(values, raw.dtype.as_numpy_dtype), raw.dtype)
        matches = tf.equal(raw[..., None], known)
        other = ~tf.reduce_any(matches, axis=-1, keepdims=True)
        return tf.cast(tf.concat([matches, other], axis=-1), tf.float32)


@dataclass(frozen=True)
class ClassLabel(Category):
    """For a model that asks, `counts` are the rows of each class."""

    FORM, ONE_HOT = "classes", False

    counts: tuple[int, ...] = ()

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: Question) -> Column | None:
        if (question.role, question.form) != ("y", "lone"):
            return None
        if summary.type.kind == "text":
            if question.automatic and question.task == "number":
                raise DataError(f"task='number' needs a label of numbers, and {name!r} holds text.")
            super().learn(name, summary, question)  # It refuses an array of text.
        elif not (question.automatic and _names_classes(name, summary, question.task)):
            return None
        classes, asked = _sorted(summary.distinct), question.task and question.normalize == "robust"
        return cls(
            name, vocabulary=classes, counts=tuple(summary.distinct[c] for c in classes if asked)
        )

    def encode(self, raw: Values, place: Place) -> Array:
        codes = super().encode(raw, place).astype(np.int64)
        if (unknown := codes == len(self.vocabulary)).any():
            if (odd := pd.Series(raw)[unknown]).isna().any():
                raise missing_target(self.name, place.role)
            raise DataError(
                f"The label column {self.name!r} holds {factorize(odd)[1][0]!r}, which is not "
                f"among the classes {listing(self.vocabulary)}. Correct or drop such rows."
            )
        return codes


def _names_classes(name: Name, summary: Summary, task: str | None) -> bool:
    """A label of two values, or of the whole numbers from 0 to a few, names classes."""
    values, type_ = set(summary.distinct), summary.type
    countable = len(values) <= FEW and type_.kind in ("bool", "int", "float") and not type_.shape
    if task == "classes" and not countable:
        raise DataError(f"The label {name!r} has many values. Pass categories=[{name!r}].")
    if task != "auto" or not countable:
        return countable and task != "number"
    classes = len(values) == 2 or (type_.kind == "int" and values == set(range(len(values))))
    if len(values) > 1 and values != {0, 1} and all(float(v).is_integer() for v in values):
        chosen, other = ("classes", "number") if classes else ("amounts", "classes")
        warn(
            f"The label {name!r} holds only the whole numbers {listing(map(int, sorted(values)))}, "
            f"which are taken as {chosen}. Pass tabular(task={other!r}) if that is wrong, or "
            f"task={'classes' if classes else 'number'!r} to confirm it."
        )
    return classes


@dataclass(frozen=True)
class Strings(Column):
    """Text that is an input by itself reaches the model as it is."""

    kind: str = "text"

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: Question) -> Column | None:
        alone = (question.role, question.form) == ("x", "lone")
        return cls(name) if alone and summary.type == Type("text") else None

    @property
    def dtype(self) -> str:
        return "string"

    def encode(self, raw: Values, place: Place) -> Array:
        codes, distinct = pd.Series(raw).factorize()
        table = [v if isinstance(v, bytes) else str(v).encode() for v in distinct.tolist()]
        return np.array([*table, b""], dtype=object)[codes]

    def raw_dtype(self, place: Place) -> str:
        return "string"

    def export(self, raw: Any, place: Place, tf: Any) -> Any:
        return raw
