"""Checks of arguments that several processes make alike."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from dtf_lab.common.errors import ArgumentError

_MOST_QUANTILES = 99


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def quantile_levels(given: Any) -> tuple[float, ...]:
    levels = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if len(levels) > _MOST_QUANTILES or not all(
        isinstance(q, Real) and 0 < float(q) < 1 for q in levels
    ):
        raise ArgumentError(
            f"quantiles must be up to {_MOST_QUANTILES} numbers between 0 and 1, such as "
            f"[0.1, 0.9], not {given!r:.80}."
        )
    return tuple(sorted({round(float(level), 6) for level in levels}))


def positive_number(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ArgumentError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def learning_rate_of(rate: Any) -> float | None:
    return None if rate is None else positive_number("learning_rate", rate)
