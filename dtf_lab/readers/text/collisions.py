"""Find texts that differ in a file and are equal once read, such as 1.10 and 1.1."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dtf_lab.readers.text import values

_KEPT = 500
# No code is spelt with thousands separators, a decimal comma or ".0" at its end.
_PLAIN = r"(?i)^[-+]?\d*\.?\d+(?:e[-+]?\d+)?$"
_SURPLUS = r"(?i)^[-+]?0\d|^\+|\.\d*0$|e|\d{16}"


def _pair(spellings: Any, reading: str) -> tuple[str, ...]:
    numbers = pc.dictionary_encode(values.convert(spellings, reading))
    if len(numbers.dictionary) == len(spellings):
        return ()
    twice = pc.mode(numbers.indices)[0]["mode"]
    return tuple(spellings.filter(pc.equal(numbers.indices, twice))[:2].to_pylist())


@dataclass(frozen=True)
class Collisions:
    """A block is checked whole, and against some `spellings` from the blocks before it."""

    spellings: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()  # Two spellings of one number.

    def plus(self, new: Any, reading: str) -> Collisions:
        if self.numbers:
            return self
        every = pa.concat_arrays([pa.array(self.spellings, new.type), new])
        odd = pc.match_substring_regex(every, _SURPLUS)
        some = (
            every.filter(odd)[:_KEPT].to_pylist() + every.filter(pc.invert(odd))[:_KEPT].to_pylist()
        )
        pair: tuple[str, ...] = ()
        if pc.any(odd).as_py():
            every = every.filter(pc.match_substring_regex(every, _PLAIN))
            pair = _pair(pc.replace_substring_regex(every, r"(\d)\.0+$", r"\1").unique(), reading)
        return Collisions(tuple(dict.fromkeys(some)), pair)


def equal_numbers(files: Iterable[Collisions], reading: str) -> tuple[str, ...]:
    total = Collisions()
    for one in files:
        total = total.plus(pa.array(one.spellings, pa.string()), reading)
        if pair := one.numbers or total.numbers:
            return pair
    return ()
