"""Predictions as frames, beside the columns that were kept."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from dtf_lab.common.errors import ArgumentError, listing
from dtf_lab.common.pickling import Travelling
from dtf_lab.data import nesting
from dtf_lab.data.blocks import Block
from dtf_lab.data.encoding import drift, readings, suspicions, windows
from dtf_lab.data.encoding.columns import Array, Table, as_table, row_count, rows_of
from dtf_lab.data.encoding.infer import require_columns
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed import tasks
from dtf_lab.data.options import FeedOptions, Name, column_list
from dtf_lab.readers.images.opening import Opening

_IMAGE_BYTES = 2**25  # Images are opened so many bytes at a time.


def transform_for(encoding: Encoding, given: Any, call: str) -> Travelling | None:
    """The transform for rows that a trained model is to see. False says that they need none."""
    if given is None and (altered := encoding.altered_columns):
        raise ArgumentError(
            f"In training, a transform changed {listing(altered)}. Pass {call} that transform= "
            "again, or transform=False if these rows need none."
        )
    return FeedOptions.parse({"transform": given}).travelling


def kept_columns(keep: Any, outputs: Sequence[str], template: Any) -> list[Name]:
    """`template` is a partition of the data, or None if none is known yet."""
    names = column_list("keep", keep)
    for name in (name for name in names if name in outputs):
        raise ArgumentError(f"keep names {name!r}, and so is a prediction called. Rename it first.")
    if names and isinstance(template, np.ndarray | tuple | dict):
        raise ArgumentError("keep needs a dataframe, since arrays have no column names.")
    if isinstance(template, pd.DataFrame):
        require_columns(names, template.columns)
    return names


def prediction_frame(
    values: Array, columns: list[str], partition: Any, whole: Array | None, keep: list[Name]
) -> pd.DataFrame:
    """One row per row of `partition`. Those without a `whole` window or image get NaN."""
    first = nesting.first(partition)
    index = first.index if isinstance(first, pd.DataFrame) else pd.RangeIndex(len(first))
    if whole is not None:
        placed = np.full((len(index), len(columns)), np.nan, np.float32)
        placed[whole], values = values, placed
    frame = pd.DataFrame(values, index, columns)
    for place, name in enumerate(keep):
        frame.insert(place, name, partition[name].array)  # By place: the index may repeat.
    return frame


@dataclass(frozen=True)
class Predicting:
    """From a partition of raw rows to its predictions, wherever the model runs."""

    encoding: Encoding
    columns: list[str]
    keep: list[Name]
    transform: Travelling | None
    as_array: bool = False
    opening: Opening = field(default_factory=Opening.current)

    def frame(
        self,
        raw: Any,
        number: int,
        past: list[Table],
        predict: Callable[[Block], Array],
        warn: Callable[[str], None],
    ) -> Any:
        partition = tasks.Recipe(self.transform).apply(raw, 0, number)
        encoding = self.encoding
        table = readings.applied(as_table(partition), encoding.readings)
        suspicions.refuse_disorder(windows.steps_in(table, encoding), encoding)
        images = sum(column.width for column in encoding.columns if column.FORM == "image")
        step = max(_IMAGE_BYTES // images if images else row_count(table), 1)
        values = [np.empty((0, len(self.columns)), np.float32)]
        wholes = [np.ones(0, bool)]
        skipped = list[str]()
        for start in range(0, row_count(table), step):
            some = rows_of(table, slice(start, start + step)) if images else table
            encoded = tasks.to_block(some, encoding, past, opening=self.opening)
            values += [predict(encoded.block)] if encoded.block.rows else []
            wholes.append(
                np.ones(row_count(some), bool) if encoded.whole is None else encoded.whole
            )
            skipped += encoded.skipped
        texts = (
            drift.warning([drift.measure(encoding, table)]),
            skipped and tasks.skipped_warning(skipped),
        )
        for text in filter(None, texts):
            warn(str(text))
        if self.transform and (dropped := [name for name in self.keep if name not in table]):
            if row_count(table) != len(raw):
                require_columns(dropped, table)
            partition = partition.assign(**{str(name): raw[name].array for name in dropped})
        whole = np.concatenate(wholes)
        if self.as_array:
            placed = np.full((len(whole), len(self.columns)), np.nan, np.float32)
            placed[whole] = np.concatenate(values)
            return placed
        return prediction_frame(
            np.concatenate(values),
            self.columns,
            partition,
            None if whole.all() else whole,
            self.keep,
        )
