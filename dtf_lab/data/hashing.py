"""A hash of 64-bit integers that NumPy and TensorFlow compute alike. Saved models rely on it."""

from __future__ import annotations

from typing import Any

# SplitMix64's constants, as signed numbers, since TensorFlow has few ops for unsigned ones.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def mixed(numbers: Any) -> Any:
    for shift, factor in _ROUNDS:
        numbers = (numbers ^ (numbers // 2**shift & 2 ** (64 - shift) - 1)) * factor
    return numbers
