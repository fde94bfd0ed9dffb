"""Predictions as frames, beside the columns that were kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.columns import Array
from dtf_lab.data.encoding.infer import require_columns
from dtf_lab.data.options import Name, column_list


def kept_columns(keep: Any, outputs: Sequence[str], template: Any) -> list[Name]:
    """`template` is a partition of the data, or None if none is known yet."""
    names = column_list("keep", keep)
    for name in (name for name in names if name in outputs):
        raise ArgumentError(f"keep names {name!r}, and so is a prediction called. Rename it first.")
    if names and isinstance(template, np.ndarray | tuple):
        raise ArgumentError("keep needs a dataframe, since arrays have no column names.")
    if isinstance(template, pd.DataFrame):
        require_columns(names, template.columns)
    return names


def prediction_frame(
    values: Array, columns: list[str], partition: Any, whole: Array | None, keep: list[Name]
) -> pd.DataFrame:
    """One row per row of `partition`. Those without a `whole` sliding window get NaN."""
    first = partition[0] if isinstance(partition, tuple) else partition
    index = first.index if isinstance(first, pd.DataFrame) else pd.RangeIndex(len(first))
    if whole is not None:
        placed = np.full((len(index), len(columns)), np.nan, np.float32)
        placed[whole], values = values, placed
    frame = pd.DataFrame(values, index, columns)
    for place, name in enumerate(keep):
        frame.insert(place, name, partition[name].array)  # By place: the index may repeat.
    return frame
