"""A history as a DataFrame whose columns are indexed like the lists in Keras's `History`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd


class Curve(pd.Series):
    """One metric by epoch. `[0]`, `[-1]` and slices count by position, and `.loc` by epoch."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return Curve(self.iloc[key])
        return self.iloc[key] if isinstance(key, int | np.integer) else super().__getitem__(key)


class HistoryFrame(pd.DataFrame):
    """Its columns are `Curve`s. What pandas derives from it is a plain DataFrame or Series."""

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Curve(found) if isinstance(found, pd.Series) else found

    def items(self) -> Iterator[tuple[Hashable, pd.Series]]:
        return ((name, Curve(column)) for name, column in super().items())


def history_frame(rows: list[dict[str, Any]], epochs: Sequence[int] | None = None) -> pd.DataFrame:
    """Return a row for each epoch. Unless they are given, the epochs are numbered from 1."""
    index = pd.Index(range(1, len(rows) + 1) if epochs is None else epochs, name="epoch")
    return HistoryFrame(rows, index=index)
