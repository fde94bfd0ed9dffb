"""What a date says beside its day count: the time of day, the weekday and the time of year."""

from __future__ import annotations

import math
from typing import Any

import pandas as pd

from dtf_lab.data.columns import Array, Type, Values, numbers, type_of
from dtf_lab.data.options import Name
from dtf_lab.protocol.errors import DataError

WIDTH = 11
_DAYS_IN_A_YEAR = 365.2425
_FIRST_WEEKDAY = 3  # 1 January 1970 was a Thursday, and Monday is 0.


def days(name: Name, values: Values) -> Array:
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


def parts(day_counts: Any, library: Any) -> list[Any]:
    """`WIDTH` columns. `library` is NumPy or TensorFlow's `math`, so that exports agree."""
    whole = library.floor(day_counts)
    angles = [math.tau * (day_counts - whole), math.tau * day_counts / _DAYS_IN_A_YEAR]
    time, year = ([library.sin(angle), library.cos(angle)] for angle in angles)
    weekday = (whole + _FIRST_WEEKDAY) % 7
    return [*time, *(library.maximum(1 - abs(weekday - day), 0) for day in range(7)), *year]
