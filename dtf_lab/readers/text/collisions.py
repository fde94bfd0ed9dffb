"""Find texts that differ in a file and are equal once read, such as the codes 0042 and 42."""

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
    gaps: frozenset[str] = frozenset()  # The marks that were taken for gaps.

    def plus(self, raw: Any, cleaned: Any, seen: values.Evidence) -> Collisions:
        marks = raw.filter(cleaned.is_null()).unique() if cleaned.null_count else raw[:0]
        gaps = self.gaps | {mark.strip() for mark in marks.to_pylist()}
        reading = next((r for r in ("int", "point") if r in seen.readings), None)
        if self.numbers or reading is None:
            return Collisions((), self.numbers, gaps)
        return self._with(cleaned.unique().drop_null(), reading, gaps)

    def _with(self, new: Any, reading: str, gaps: frozenset[str]) -> Collisions:
        every = pa.concat_arrays([pa.array(self.spellings, new.type), new])
        odd = pc.match_substring_regex(every, _SURPLUS)
        some = (
            every.filter(odd)[:_KEPT].to_pylist() + every.filter(pc.invert(odd))[:_KEPT].to_pylist()
        )
        pair: tuple[str, ...] = ()
        if pc.any(odd).as_py():
            every = every.filter(pc.match_substring_regex(every, _PLAIN))
            pair = _pair(pc.replace_substring_regex(every, r"(\d)\.0+$", r"\1").unique(), reading)
        return Collisions(tuple(dict.fromkeys(some)), pair, gaps)


def equal_numbers(files: Iterable[Collisions], reading: str) -> tuple[str, ...]:
    total = Collisions()
    for one in files:
        total = total._with(pa.array(one.spellings, pa.string()), reading, frozenset())
        if pair := one.numbers or total.numbers:
            return pair
    return ()


def equal_gaps(files: Iterable[Collisions]) -> tuple[str, ...]:
    """In a column of text, a word such as NA or None may be a value like any other."""
    marks = {mark.lower(): mark for one in files for mark in sorted(one.gaps)}
    words = [marks[word] for word in ("na", "none", "null", "nan") if word in marks]
    others = [mark for mark in marks.values() if mark not in words[:1]]
    return (words[0], others[0]) if words and others else ()
