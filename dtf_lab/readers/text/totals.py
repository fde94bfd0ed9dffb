"""Finds the row of totals that a spreadsheet puts under a table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import pyarrow.compute as pc

_LABEL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum) ?:?", re.IGNORECASE)


def closing_label(columns: Sequence[Any]) -> tuple[int, str] | None:
    """The place and text of a label such as "Total" that opens a block's last row of figures."""
    cells = [(place, column[-1].as_py()) for place, column in enumerate(columns)]
    filled = [(place, text) for place, text in cells if text.strip()]
    if len(filled) < 2:
        return None
    place, label = filled[0]
    if not _LABEL.fullmatch(label.strip()) or not any(re.search(r"\d", t) for _, t in filled[1:]):
        return None
    # Statistics often have "Total" as one category among others.
    if pc.sum(pc.equal(columns[place], label)).as_py() > 1:
        return None
    return place, label.strip()
