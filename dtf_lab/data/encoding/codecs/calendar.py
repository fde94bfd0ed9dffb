"""A date's count of days, and then its time of day, its weekday and its time of year."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dtf_lab.common.errors import DataError
from dtf_lab.data.encoding.codecs.base import Column, Place, Question, Sample
from dtf_lab.data.encoding.codecs.numbers import Number
from dtf_lab.data.encoding.columns import Array, Type, Values, numbers, type_of
from dtf_lab.data.encoding.statistics import Moments, Summary
from dtf_lab.data.options import Name

_DAYS_IN_A_YEAR = 365.2425
_FIRST_WEEKDAY = 3  # 1 January 1970 was a Thursday, and Monday is 0.


def _days(name: Name, values: Values) -> Array:
    """Days since 1970. Of text, only the ISO form is taken, since 01/02 has two readings."""
    if type_of(name, values).kind == "text":
        try:
            values = pd.to_datetime(pd.Series(values).astype(object), utc=True, format="ISO8601")
        except (ValueError, TypeError):
            raise DataError(
                f"calendar names {name!r}, whose text is not of the form 2024-12-31. Convert it "
                "with to_datetime and its format."
            ) from None
    return numbers(name, values, Type("date"))


@dataclass(frozen=True)
class Calendar(Number):
    OPTION, FORM = "calendar", "matrix"

    @classmethod
    def is_likely(cls, sample: Sample) -> bool:
        return sample.type == Type("date")

    @classmethod
    def summarise(cls, sample: Sample) -> Summary | None:
        if sample.question.option != cls.OPTION or sample.empty:
            return None
        if sample.type not in (Type("date"), Type("text")):
            raise DataError(f"calendar names {sample.name!r}, which must hold dates and does not.")
        return Summary(Type("date"), Moments.of(sample.name, _days(sample.name, sample.values)))

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: Question) -> Column | None:
        named = question.option == cls.OPTION
        return cls(name, "date").scaled_by(summary.moments, question) if named else None

    @property
    def width(self) -> int:
        return 12

    def read(self, raw: Values, place: Place) -> Array:
        return _days(self.name, raw)

    def features(self, values: Any, xp: Any, gaps: bool = True) -> Any:
        whole = xp.floor(values)
        angles = [math.tau * (values - whole), math.tau * values / _DAYS_IN_A_YEAR]
        time, year = ([xp.sin(angle), xp.cos(angle)] for angle in angles)
        weekday, zero = (whole + _FIRST_WEEKDAY) % 7, np.float64(0)
        parts = [*time, *(xp.maximum(1 - abs(weekday - day), zero) for day in range(7)), *year]
        parts = [xp.where(xp.isnan(values), zero, part) for part in parts] if gaps else parts
        return xp.stack([super().features(values, xp, gaps), *parts], axis=-1)
