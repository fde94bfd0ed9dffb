"""Tell the row of totals that a spreadsheet puts under a table, by its arithmetic."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dtf_lab.common.errors import DataError
from dtf_lab.readers.text import values
from dtf_lab.readers.text.profiles import Profile

_LABEL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|totalt|sum|summe|summa|suma|gesamt\w*"
    r"|итого|合计|合計) ?:?",
    re.IGNORECASE,
)
# Few or small numbers add up by chance.
_MANY_ROWS, _LARGE = 8, 10


def _is_sum(cell: str, above: Profile) -> bool:
    """Each value may have been rounded, but few errors fall on the same side."""
    decimals = len(found[1]) if (found := re.search(r"[.,](\d+)\D*$", cell)) else 0
    rounding = 0.5 * 10.0**-decimals * (above.summed**0.5 + 1) if above.fractions else 0.0
    return any(
        abs(above.sums[mark] - amount) <= min(rounding, 0.01 * abs(amount)) + 1e-9 * abs(amount)
        for mark, amount in above.amounts_in(cell).items()
        if amount
    )


def is_total(row: Sequence[str], above: Sequence[Profile], file: object) -> bool:
    """`above` are the columns without this, the last row."""
    cells = [(cell.strip(), column) for cell, column in zip(row, above, strict=True)]
    figures = [(cell, one) for cell, one in cells if one.is_numeric and one.amounts_in(cell)]
    sums = [(cell, one) for cell, one in figures if _is_sum(cell, one)]
    words = [cell for cell, _ in cells if cell.lower() not in values.GAPS]
    label = next((cell for cell in words if cell not in dict(figures)), "")
    is_named = bool(figures and _LABEL.fullmatch(label))
    if is_named and sums:
        return True
    telling = [(cell, one) for cell, one in sums if one.summed > 1]
    # A word or a blank where all other rows have a number or a value sets the row apart.
    stands_out = any(
        (one.plain.readings and cell == label != "" and one.is_numeric) or not (cell or one.gaps)
        for cell, one in cells
    )
    rows = max((one.summed for _, one in telling), default=0)
    large = [cell for cell, one in telling if abs(max(one.sums.values())) >= _LARGE]
    signs = len({cell for cell, _ in telling}) + (rows >= _MANY_ROWS) + stands_out
    if (large or stands_out) and telling and signs > 1 and (label or stands_out or rows > 2):
        return True
    if is_named or (large and rows > 2):
        why = "is the sum of those above" if sums else "is not the sum of those above"
        raise DataError(
            f"{file}: the last row, which begins with {words[0][:40]!r}, has a figure that {why}. "
            "Pass totals=True if it is a row of totals, or totals=False if it is data."
        )
    return False
