"""Work out a delimited file's separator, title rows and header from its first lines."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from dtf_lab.common.errors import DataError
from dtf_lab.readers.options import ReadOptions
from dtf_lab.readers.text import amounts, values
from dtf_lab.readers.text.decoding import unescaped

# On a tie the comma comes last, since it is also a decimal mark.
_SEPARATORS = "\t;|,"
_SAMPLE_ROWS = 200
_VALUE = re.compile("|".join(f"(?:{p})" for p in values.READINGS.values()), re.IGNORECASE)
_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*(?:\r\n|\n|\r)', re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """`line` is its first line and `end` its last, both counted from 1 within the text."""

    cells: list[str]
    line: int
    end: int

    @property
    def filled(self) -> int:
        """The width without empty cells at the end."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    def fits(self, width: int) -> bool:
        return len(self.cells) == width or self.filled <= width <= len(self.cells)


@dataclass(frozen=True)
class Dialect:
    """The data begins after `lines` lines, which are `characters` long."""

    sep: str
    names: list[Any]
    lines: int
    characters: int
    escaped: bool


def rows(text: str, sep: str, limit: int) -> Iterator[Row]:
    """The rows that hold anything. A space as `sep` stands for runs of spaces and tabs."""
    csv.field_size_limit(max(csv.field_size_limit(), min(limit, 2**31 - 1)))
    lines: Any = io.StringIO(text, newline="")
    if sep == " ":
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True)
    before = 0
    for cells in reader:
        if "".join(cells).strip():
            yield Row(cells, before + 1, reader.line_num)
        before = reader.line_num


def _sample(text: str, sep: str, limit: int) -> list[Row]:
    return [row for _, row in zip(range(_SAMPLE_ROWS), rows(text, sep, limit), strict=False)]


def _usual_width(sample: list[Row]) -> tuple[int, int]:
    """The number of columns, and how many rows agree with it."""
    counts = Counter(len(row.cells) for row in sample)
    # A short table under a long title must not be taken for a single column.
    if len(counts) > 1 and len(sample[-1].cells) > 1 and counts[1] < 10:
        counts.pop(1, None)
    usual = max(counts, key=lambda width: (counts[width], width))
    width = max(row.filled for row in sample if len(row.cells) == usual)
    for row in sample[:10]:  # A header may name a last column that is empty all through.
        width = max(width, row.filled) if row.filled <= usual and row.fits(usual) else width
    return width, sum(row.fits(width) for row in sample)


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


def _figures(cells: list[str]) -> list[bool]:
    """Whether each is a value, with a currency or a unit too."""
    bare = amounts.parts(pa.array([cell.strip() for cell in cells], pa.string()))[0]
    return [
        _is_value(one) or _is_value(cell) for one, cell in zip(bare.to_pylist(), cells, strict=True)
    ]


def _separator(text: str, limit: int) -> str:
    scores = {}
    for sep in _SEPARATORS + " ":
        sample = _sample(text, sep, limit)
        if not sample:
            continue
        width, agreeing = _usual_width(sample)
        if width > 1 and agreeing >= (len(sample) - 10) / 2:
            cells = [cell for row in sample if row.fits(width) for cell in row.cells]
            # Words are also parted by spaces; only numbers make it a table.
            tabular = any(map(_is_value, cells)) and agreeing > 1 and sample[-1].fits(width)
            if sep != " " or (tabular and not any(c in ",;|" or c[-1:] in ",;" for c in cells)):
                scores[sep] = (agreeing, sep != " ")
    if " " in scores and len(scores) > 1:
        spaced = [cell for row in _sample(text, " ", limit)[-5:] for cell in row.cells]
        if not all(_is_value(cell) or not set(cell) & set(_SEPARATORS) for cell in spaced):
            del scores[" "]
    return max(scores, key=lambda sep: scores[sep], default=",")


def _looks_like_header(first: list[str], below: list[list[str]]) -> bool | None:
    """None where every column is text, and so nothing sets the first row apart."""
    votes = []
    for number, cell in enumerate(cell.strip() for cell in first):
        column = [row[number].strip() for row in below]
        column = [value for value in column if value.lower() not in values.GAPS]
        if cell.lower() in values.GAPS or not column:
            continue
        if sum(map(_is_value, column)) > 0.9 * len(column):
            votes.append(not _is_value(cell))
        elif sum(_figures(column)) > 0.9 * len(column):
            votes.append(not _figures([cell])[0])
    if any(votes):
        return True
    numbers = [int(cell) for cell in first if cell.strip().isdecimal() and len(cell) < 9]
    counting = len(numbers) > 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    fractions = any("." in cell for row in below for cell in row)
    if counting and (
        1900 < numbers[0] < 2100 or (numbers[0] == 0 and fractions and len(numbers) > 2)
    ):
        return True  # Years, or pandas's own 0, 1, 2.
    if votes or (not below and all(map(_is_value, first))):
        return False
    recurs = [
        any(row[n].strip() == cell.strip() != "" for row in below) for n, cell in enumerate(first)
    ]
    return False if all(recurs) and first not in below else None


def _goes_on_with_header(second: list[str], below: list[list[str]]) -> bool:
    """A row of units or of further names has a word above numbers, and no number of its own."""
    over_numbers, over_text = list[str](), list[str]()
    for number, cell in enumerate(cell.strip() for cell in second):
        column = [row[number] for row in below if row[number].strip().lower() not in values.GAPS]
        (over_numbers if column and all(_figures(column)) else over_text).append(cell)
    words = [cell for cell in over_numbers if cell.lower() not in values.GAPS]
    if not words or any(_figures(words)):
        return False
    all_units = all(map(amounts.is_unit, words))
    return all_units or len({*words}) > 1 or (bool(over_text) and not any(over_text))


def _joined(first: list[str], second: list[str]) -> list[str]:
    """The first row's names if they will do. Otherwise each also names the cells to its right."""
    first = [cell.strip() for cell in first]
    if all(first) and len({*first}) == len(first):
        return first
    groups: Iterator[str] = itertools.accumulate(first, lambda left, cell: cell or left)
    return [f"{group} {cell.strip()}".strip() for group, cell in zip(groups, second, strict=True)]


def _names(header: list[str], where: str) -> list[Any]:
    names = [cell.strip() or f"Unnamed: {number}" for number, cell in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{where}: the column {twice[0]!r} appears twice. Pass names=[...].")
    return names


def sniff(text: str, file: object, options: ReadOptions, escaped: bool) -> Dialect:
    lines = io.StringIO(text, newline="").readlines()
    skipped = options.skiprows
    sep = options.sep
    if hint := _HINT.match("".join(lines[skipped : skipped + 1])):
        sep, skipped = sep or hint[1], skipped + 1
    body = "".join(lines[skipped:])
    if escaped:
        body = unescaped(body, sep or _SEPARATORS)
    sep = sep or _separator(body, options.max_record)
    sample = _sample(body, sep, options.max_record)
    if not sample:
        raise DataError(f"{file} has no rows.")
    width = _usual_width(sample)[0]

    def is_title(row: Row) -> bool:
        remark = row.cells[0].startswith("#") and not row.fits(width)
        lone = row.filled == 1 < width and not _is_value(row.cells[0]) and row is not sample[-1]
        return remark or lone or not row.fits(width)

    start = next((n for n, row in enumerate(sample) if not is_title(row)), 0)
    table = [row.cells[:width] for row in sample[start:] if row.fits(width)]
    first, header = sample[start], options.header
    where = f"{file}, line {skipped + first.line}"
    if header is None:
        header = _looks_like_header(table[0], table[1:])
        header = not options.names if header is None else header
    doubtful = [r for r in sample[:start] if r.filled > 1 and not r.cells[0].startswith("#")]
    doubtful = [r for r in doubtful if not header or (sep != " " and r.filled > max(width / 2, 2))]
    if doubtful and not (sep == " " and options.names):
        raise DataError(
            f"{file}, line {skipped + doubtful[0].line}: {doubtful[0].filled} values, but the rows "
            f"below have {width}. If it is a title, pass skiprows=; otherwise check sep=."
        )
    split_number = (
        sep == "," and width == 2 and all(c.lstrip("-").isdecimal() for r in table for c in r)
    )
    if start and not header and split_number and not options.sep:
        raise DataError(
            f"{where}: two columns, or one with decimal commas? Pass sep=',' or sep=';'."
        )
    fitting, last = [row for row in sample[start:] if row.fits(width)], first
    if header and len(table) > 2 and _goes_on_with_header(table[1], table[2:]):
        table[0], last = _joined(table[0], table[1]), fitting[1]
    names = (
        _names(table[0], where)
        if header and not options.names
        else list(options.names or range(width))
    )
    if len(names) < width or len(names) > len(first.cells):
        raise DataError(f"{where}: {width} columns, but names= has {len(names)}.")
    consumed = skipped + (last.end if header else first.line - 1)
    return Dialect(sep, names, consumed, sum(map(len, lines[:consumed])), escaped)
