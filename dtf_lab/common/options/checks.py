"""Checks of arguments that several processes make alike."""

from __future__ import annotations

from numbers import Integral

from dtf_lab.common.errors import ArgumentError


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)
