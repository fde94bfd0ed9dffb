"""CSV, TSV and their kin. One scan settles the types and the block borders for the whole file."""

from __future__ import annotations

import contextlib
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dtf_lab.common.errors import DataError, suggestion
from dtf_lab.readers import tables
from dtf_lab.readers.files import File
from dtf_lab.readers.options import ReadOptions
from dtf_lab.readers.text import collisions, decoding, dialect, totals, values
from dtf_lab.readers.text.collisions import Collisions
from dtf_lab.readers.text.values import Evidence, NearMiss

_SNIFF_BYTES = 256 * 1024


def _quick_columns(block: str, sep: str, width: int) -> list[Any] | None:
    """Arrow's parser, for blocks with nothing odd about them."""
    if sep == " " or not sep.isascii() or ' "' in block or block.startswith("\ufeff"):
        return None
    names = [str(number) for number in range(width)]
    content = block.encode()
    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO(content),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(content) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=sep, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if pc.any(pc.equal(pc.utf8_trim_whitespace(table[0]), "")).as_py():
        joined = pc.binary_join_element_wise(*table.columns, "")
        table = table.filter(pc.not_equal(pc.utf8_trim_whitespace(joined), ""))
    if re.search(f"{re.escape(sep)} |^ ", block, re.MULTILINE) and '"' in block:
        return None
    # As in the careful parser, spaces after a separator belong to no value.
    columns = [column.combine_chunks() for column in table.columns]
    return columns if '"' in block else [pc.utf8_ltrim(column, " ") for column in columns]


def _columns(block: str, file: File, line: int, form: dialect.Dialect, limit: int) -> list[Any]:
    width = len(form.names)
    block = decoding.unescaped(block, form.sep) if form.escaped else block
    if (quick := _quick_columns(block, form.sep, width)) is not None:
        return quick
    cells = []
    for row in dialect.rows(block, form.sep, limit):
        if not row.fits(width):
            found = len(row.cells)
            cause = "It may be truncated." if found < width else "A value may lack its quotes."
            raise DataError(
                f"{file}, line {line + row.line - 1}: {found} values where {width} were "
                f"expected. {cause}"
            )
        cells.append(row.cells)
    return [pa.array([row[number] for row in cells], pa.string()) for number in range(width)]


@dataclass(frozen=True)
class Scan:
    file: File
    spelling: decoding.Spelling
    form: dialect.Dialect
    spans: list[decoding.Span]
    evidence: list[Evidence]
    misses: list[NearMiss]
    collisions: list[Collisions]
    total: tuple[int, str] | None


def scan(file: File, options: ReadOptions) -> Scan:
    spelling = decoding.spelling_of(file, options.encoding, options.sep)
    start = decoding.Span(0, len(spelling.mark), 1)
    with contextlib.closing(
        decoding.blocks(file, spelling, start, None, _SNIFF_BYTES, options.max_record)
    ) as blocks:
        opening = next(blocks, (start, ""))[1]
    form = dialect.sniff(opening, file, options, spelling.escaped)
    stop = start.stop + spelling.size_of(opening[: form.characters])
    before = decoding.Span(0, stop, form.lines + 1)
    spans, evidence = [], [Evidence()] * len(form.names)
    misses, alike = [NearMiss()] * len(form.names), [Collisions()] * len(form.names)
    total = None
    for span, block in decoding.blocks(
        file, spelling, before, form.sep, options.blocksize, options.max_record
    ):
        columns = _columns(block, file, span.line, form, options.max_record)
        for number, column in enumerate(values.cleaned(c, options.na_values) for c in columns):
            evidence[number] = evidence[number].plus(column)
            misses[number] = misses[number].plus(column, evidence[number])
            alike[number] = alike[number].plus(columns[number], column, evidence[number])
        if len(columns[0]):
            total = totals.closing_label(columns)
        spans.append(span)
    return Scan(file, spelling, form, spans, evidence, misses, alike, total)


def _either(scan: Scan, first: str, second: str) -> str | None:
    """Which of two rival readings the file's unambiguous columns use, if they agree."""
    sure = {
        r for e in scan.evidence if len(both := e.readings & {first, second}) == 1 for r in both
    }
    return sure.pop() if len(sure) == 1 else None


def _reading(scan: Scan, number: int, options: ReadOptions) -> str:
    seen = scan.evidence[number]
    fitting = [reading for reading in values.READINGS if reading in seen.readings]
    if options.decimal and "int" not in fitting:
        fitting = [r for r in fitting if r != ("comma" if options.decimal == "." else "point")]
    if not seen.values or len(fitting) < 2 or fitting[0] == "int" or not seen.example:
        return fitting[0] if fitting else "text"
    if fitting[0] == "point":
        choice, remedy = _either(scan, "point", "comma"), "decimal='.' or decimal=','"
        if not choice and "," not in seen.example and scan.form.sep != ";":
            choice = "point"
    else:
        given = {None: None, True: "dayfirst", False: "monthfirst"}[options.dayfirst]
        choice = given or _either(scan, "dayfirst", "monthfirst")
        remedy = "dayfirst=True or dayfirst=False"
    if choice is None:
        raise DataError(
            f"{scan.file}: column {scan.form.names[number]!r} holds values such as "
            f"{seen.example!r}, which can be read in two ways. Pass {remedy}."
        )
    return choice


def _warn_of_near_miss(scans: list[Scan], numbers: list[int], name: Any) -> None:
    """Such a column would be one-hot encoded without a word."""
    for one, number in zip(scans, numbers, strict=True):
        miss = one.misses[number]
        if miss.spoiler and miss.numbers > 0.6 * one.evidence[number].values:
            return warnings.warn(
                f"{one.file}: column {name!r} looks numeric but is read as text, because of values "
                f"such as {miss.spoiler[:40]!r}. Correct them, or pass na_values= or skiprows=. "
                f"If it is text, pass dtype={{{name!r}: str}}.",
                stacklevel=4,
            )


def _warn_of_collisions(
    scans: list[Scan], numbers: list[int], name: Any, readings: list[str]
) -> None:
    found = [one.collisions[number] for one, number in zip(scans, numbers, strict=True)]
    if {*readings} == {"text"}:
        pair, result = collisions.equal_gaps(found), "a gap"
    elif numeric := {*readings} & {"int", "point"}:
        pair, result = collisions.equal_numbers(found, max(numeric)), "the same number"
    else:
        return
    if pair:
        warnings.warn(
            f"{scans[0].file}: in column {name!r}, both {pair[0]!r} and {pair[1]!r} are read as "
            f"{result}. If they differ, pass dtype={{{name!r}: str}}.",
            stacklevel=4,
        )


def _warn_of_totals(scans: list[Scan], numbers: list[int], name: Any) -> None:
    """One such row would outweigh all the others in a regression."""
    for one, number in zip(scans, numbers, strict=True):
        if one.total and one.total[0] == number:
            return warnings.warn(
                f"{one.file}: the last row has {one.total[1]!r} in column {name!r} and looks like "
                "a row of totals, but is read as data. Delete it from the file, or filter it out. "
                f"If it is data, pass dtype={{{name!r}: str}}.",
                stacklevel=4,
            )


def _dtype(readings: set[str], evidence: Sequence[Evidence]) -> Any:
    gaps = any(seen.gaps for seen in evidence)
    if readings == {"int"}:
        return (
            "int64" if not gaps else "Int64" if any(seen.long for seen in evidence) else "float64"
        )
    if readings <= {"int", "point", "comma"}:
        return "float64"
    if readings == {"bool"}:
        return "boolean" if gaps else "bool"
    return "datetime64[us]" if readings <= set(values.DATES) else _TEXT


_TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True)
class TextBlock:
    """`plan` gives each column's place in the file, its reading, and its dtype."""

    file: File
    spelling: decoding.Spelling
    form: dialect.Dialect
    span: decoding.Span
    plan: dict[Any, tuple[int, str, Any]]
    options: ReadOptions


def _load(piece: TextBlock, columns: list[Any] | None = None) -> pd.DataFrame:
    span, options = piece.span, piece.options
    block = piece.spelling.decode(piece.file.read(span.start, span.stop))
    raw = _columns(block, piece.file, span.line, piece.form, options.max_record)
    frame = {}
    for name in piece.plan if columns is None else columns:
        place, reading, dtype = piece.plan[name]
        try:
            column = raw[place]
            if reading != "verbatim":
                column = values.convert(values.cleaned(column, options.na_values), reading)
            if not isinstance(column, pd.Series):
                column = column.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
            frame[name] = column.astype(dtype)
        except (ValueError, TypeError) as error:
            raise DataError(
                f"{piece.file}, from line {span.line}: column {name!r} cannot be read as "
                f"{dtype}: {error}"
            ) from None
    return pd.DataFrame(frame, index=pd.RangeIndex(len(raw[0])))


def _wanted_types(options: ReadOptions, names: list[Any]) -> dict[Any, Any]:
    if not isinstance(options.dtype, Mapping):
        return {} if options.dtype is None else dict.fromkeys(names, options.dtype)
    for name in options.dtype.keys() - set(names):
        raise DataError(f"dtype names {name!r}, which is no column.{suggestion(name, names)}")
    return dict(options.dtype)


def read(files: list[File], options: ReadOptions) -> dd.DataFrame:
    scans: list[Scan] = tables.each(scan, files, options)
    names = scans[0].form.names
    places = []
    for one in scans:
        renamed = tables.renames(names, one.form.names, one.file, files[0])
        places.append({renamed[name]: number for number, name in enumerate(one.form.names)})
    wanted = _wanted_types(options, names)
    plans: list[dict[Any, tuple[int, str, Any]]] = [{} for _ in scans]
    for name in names:
        numbers = [place[name] for place in places]
        if wanted.get(name) in (str, "str", "string", object, "object"):
            readings, dtype = ["verbatim"] * len(scans), _TEXT
        else:
            readings = [_reading(one, n, options) for one, n in zip(scans, numbers, strict=True)]
            evidence = [one.evidence[n] for one, n in zip(scans, numbers, strict=True)]
            dtype = _dtype(
                {r for r, e in zip(readings, evidence, strict=True) if e.values}, evidence
            )
            readings = [
                "text" if dtype is _TEXT or not seen.values else reading
                for reading, seen in zip(readings, evidence, strict=True)
            ]
            if dtype is _TEXT and name not in wanted:
                _warn_of_near_miss(scans, numbers, name)
                _warn_of_totals(scans, numbers, name)
            if name not in wanted and not (dtype is _TEXT and options.na_values):
                _warn_of_collisions(scans, numbers, name, readings)
            dtype = wanted.get(name, dtype)
        for plan, number, reading in zip(plans, numbers, readings, strict=True):
            plan[name] = (number, reading, dtype)
    pieces = [
        TextBlock(one.file, one.spelling, one.form, span, plan, options)
        for one, plan in zip(scans, plans, strict=True)
        for span in one.spans
    ]
    meta = pd.DataFrame({name: pd.Series([], dtype=plans[0][name][2]) for name in names})
    return tables.collection(_load, pieces, meta)
