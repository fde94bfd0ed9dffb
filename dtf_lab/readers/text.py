"""Decode a text file and cut it into blocks of whole records."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dtf_lab.protocol.errors import DataError
from dtf_lab.readers.files import File

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
_READ_BYTES = 1024 * 1024


class NotUtf8(DataError):
    """The file was plain ASCII so far, and now has a byte that UTF-8 does not allow."""


@dataclass(frozen=True)
class Span:
    """Whole records between two byte offsets. `line` is the number of the first line."""

    start: int
    stop: int
    line: int


def detect_encoding(head: bytes, given: str | None) -> tuple[str, int]:
    """Return the encoding and the length of its byte-order mark."""
    for mark, name in _BOMS:
        if head.startswith(mark):
            return name, len(mark)
    if given and given not in ("utf-16", "utf-8-sig"):
        return given, 0
    odd, even = head[1:400:2], head[0:400:2]
    for zeros, name in ((odd, "utf-16-le"), (even, "utf-16-be")):
        if zeros.count(0) > 0.6 * len(zeros) > 0:
            return name, 0
    return "utf-8", 0


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def record_pattern(sep: str | None) -> re.Pattern[str]:
    """Matches one record and its line end. A quote only counts at the start of a field."""
    end = r"(?:\r\n|\n|\r(?=[^\n]))"
    if sep is None:
        return re.compile(rf"[^\r\n]*+{end}")
    mark = re.escape(" \t" if sep == " " else sep)
    field = rf'(?: *+"(?:[^"]++|"")*+"(?=[^"])[^{mark}\r\n]*+|(?! *+")[^{mark}\r\n]*+)'
    return re.compile(rf"{field}(?:[{mark}]{field})*+{end}")


def _whole_records(text: str, record: re.Pattern[str], quoted: bool) -> int:
    if not (quoted and '"' in text):
        return max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
    return re.compile(f"(?:{record.pattern})*+").match(text).end()  # type: ignore[union-attr]


def blocks(
    file: File, encoding: str, first: Span, sep: str | None, blocksize: int, max_record: int
) -> Iterator[tuple[Span, str]]:
    """Yield the text from `first.stop` on. With a `sep`, line breaks in quotes end no record."""
    record = record_pattern(sep)
    decoder = codecs.getincrementaldecoder(encoding)()
    start, line, rest, ascii_only = first.stop, first.line, "", True
    whole: list[str] = []
    held = 0
    with file.open() as content:
        content.seek(start)
        while True:
            data = content.read(min(max(blocksize, len(rest)), _READ_BYTES, max_record))
            try:
                text = rest + decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                before = error.object[: error.start]
                kind = (
                    NotUtf8
                    if encoding == "utf-8" and ascii_only and before.isascii()
                    else DataError
                )
                where = line + sum(
                    map(count_lines, [*whole, rest, before.decode(encoding, "ignore")])
                )
                raise kind(f"{file}, line {where}: not valid {encoding}. Pass encoding=.") from None
            ascii_only &= text.isascii()
            cut = _whole_records(text if data else text + "\n", record, sep is not None)
            ends = record.match(text) if len(text) > max_record else None
            too_long = len(text) - cut > max_record or (
                ends is not None and ends.end() > max_record
            )
            if too_long or "\0" in text or (not data and cut < len(text)):
                place = (
                    text.index("\0")
                    if "\0" in text
                    else cut
                    if len(text) - cut > max_record or not data
                    else 0
                )
                where = line + sum(map(count_lines, [*whole, text[:place]]))
                raise DataError(f"{file}, line {where}: {_problem(text, too_long, max_record)}")
            whole.append(text[:cut])
            held, rest = held + min(cut, len(text)), text[cut:]
            if held >= blocksize or (held and not data):
                block = "".join(whole)
                stop = start + len(block.encode(encoding))
                yield Span(start, stop, line), block
                start, line, whole, held = stop, line + count_lines(block), [], 0
            if not data:
                return


def _problem(text: str, too_long: bool, limit: int) -> str:
    if "\0" in text:
        return "a NUL byte. The file is corrupt, or is not text."
    if too_long:
        return (
            f"a record of more than {limit:,} bytes. Look for a quote that is never closed, or "
            "raise the setting dtf.read.max-record-bytes."
        )
    return "a quote that is never closed. The file may be truncated."
