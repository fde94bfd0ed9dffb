"""Shuffle one raw column among encoded rows, for permutation importances."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dtf_lab.data.blocks import Tensors
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import Name

REPEATS = 5


def _places(encoding: Encoding, name: Name) -> Iterator[tuple[int, slice]]:
    """Each tensor that holds the column, and its places on that tensor's last axis."""
    for number, field in enumerate(encoding.role("x")):
        start = 0
        for column in field.columns:
            if column.name == name:
                alone = len(field.columns) == 1
                yield number, slice(None) if alone else slice(start, start + column.width)
            start += column.width


def shuffled(encoding: Encoding, rows: Tensors, name: Name) -> Iterator[Tensors]:
    tensors, places = list(rows), list(_places(encoding, name))
    for number, _ in places:
        tensors[number] = rows[number].copy()
    for repeat in range(REPEATS):
        order = np.random.default_rng(repeat).permutation(len(rows[0]))
        for number, own in places:
            tensors[number][..., own] = rows[number][..., own][order]
        yield tensors
