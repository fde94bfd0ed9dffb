"""Predictions as frames, beside the columns that were kept."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dtf_lab.common.errors import ArgumentError, listing
from dtf_lab.common.pickling import PackedFunction
from dtf_lab.data import nesting
from dtf_lab.data.blocks import Block
from dtf_lab.data.encoding import checks, drift, readings, windows
from dtf_lab.data.encoding.columns import Array, Table, as_table, row_count, rows_of
from dtf_lab.data.encoding.infer import require_columns
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed import tasks
from dtf_lab.data.options import FeedOptions, Name, column_list
from dtf_lab.readers.images.loading import ImageLoader

_IMAGE_BYTES = 2**25  # Images are opened so many bytes at a time.
KERAS_BATCH = 32


def transform_for(encoding: Encoding, given: Any, call: str) -> PackedFunction | None:
    """Return the transform for a trained model's new rows, or refuse if it has been forgotten."""
    if given is None and (altered := encoding.altered):
        raise ArgumentError(
            f"In training, a transform changed {listing(altered)}. Pass {call} that transform= "
            "again, or transform=False if these rows need none."
        )
    return FeedOptions.parse({"transform": given}).travelling


def ids_as_text(ids: Any) -> Any:
    """Return a vocabulary's Arrow values as users gave them. It keeps text as bytes."""
    with contextlib.suppress(pa.ArrowInvalid):
        return ids if ids.type == pa.int64() else ids.cast(pa.large_string())
    return ids


def missing(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an array of missing values. Whole numbers and truth values have a mask for that."""
    kind = np.dtype(dtype).kind
    if kind in "iub":
        return np.ma.masked_array(np.zeros(shape, dtype), mask=True)
    return np.full(shape, None, object) if kind in "OSU" else np.full(shape, np.nan, dtype)


def _nullable(values: Any) -> Any:
    kind = pd.arrays.BooleanArray if values.dtype == bool else pd.arrays.IntegerArray
    return kind(values.data.copy(), np.ma.getmaskarray(values).copy())


@dataclass(frozen=True)
class Output:
    """One output of a network, with a column name for each of its units."""

    shape: tuple[int, ...]
    dtype: Any
    columns: list[str]


@dataclass(frozen=True)
class PartitionPredictor:
    """Turns a partition of raw rows into its predictions, wherever the network runs."""

    encoding: Encoding
    outputs: list[Output]
    keep: list[Name]
    transform: PackedFunction | None
    as_array: bool
    batch_size: int = KERAS_BATCH
    opening: ImageLoader = field(default_factory=ImageLoader.current)

    @classmethod
    def checked(
        cls,
        encoding: Encoding,
        outputs: list[Output],
        keep: Any,
        transform: Any,
        as_array: bool,
        template: Any,
    ) -> PartitionPredictor:
        """Check the user's arguments. `template` is a partition, or None if none is known yet."""
        names, encoding = column_list("keep", keep), encoding.only("x")
        if names and isinstance(template, np.ndarray | tuple | dict):
            raise ArgumentError("keep needs a dataframe, since arrays have no column names.")
        if isinstance(template, pd.DataFrame):
            require_columns(names, template.columns)
        transform = transform_for(encoding, transform, "predict")
        return cls(encoding, outputs, names, transform, as_array).with_checked_names()

    def with_checked_names(self) -> PartitionPredictor:
        for name in (n for n in self.keep if any(n in one.columns for one in self.outputs)):
            raise ArgumentError(
                f"keep names {name!r}, and so is a prediction called. Rename it first."
            )
        return self

    @property
    def _pixels(self) -> int:
        return sum(column.width for column in self.encoding.columns if column.FORM == "image")

    @property
    def _has_gaps(self) -> bool:
        """Whether a row may lack a whole window or image, and so a prediction."""
        return bool(self.encoding.window or self._pixels)

    def blank(self, rows: int) -> list[Array]:
        make: Any = missing if self._has_gaps else np.empty
        return [make((rows, *one.shape), one.dtype) for one in self.outputs]

    def empty_frame(self, template: pd.DataFrame) -> pd.DataFrame:
        return self.frame(self.blank(0), template[:0])

    def frame(self, arrays: list[Array], partition: Any) -> pd.DataFrame:
        first = nesting.first(partition)
        index = first.index if isinstance(first, pd.DataFrame) else pd.RangeIndex(len(first))
        parts = []
        for values, output in zip(arrays, self.outputs, strict=True):
            is_half = values.dtype.kind in "fV" and values.itemsize < 4  # Too few for pandas.
            values = values.astype(np.float32) if is_half else values
            values = values.reshape(-1, len(output.columns))
            if np.ma.isMaskedArray(values):
                columns = dict(zip(output.columns, map(_nullable, values.T), strict=True))
                parts.append(pd.DataFrame(columns, index))
            else:
                parts.append(pd.DataFrame(values, index, output.columns))
        frame = pd.concat(parts, axis=1) if len(parts) > 1 else parts[0]
        for place, name in enumerate(self.keep):
            frame.insert(place, name, partition[name].array)  # By place: the index may repeat.
        return frame

    def _read(self, raw: Any, number: int) -> tuple[Any, Table]:
        """Return the transformed partition with the columns to keep, and its table."""
        partition, encoding = tasks.Recipe(self.transform).apply(raw, 0, number), self.encoding
        table = readings.applied(as_table(partition), encoding.readings)
        checks.refuse_disorder(windows.steps_in(table, encoding), encoding)
        if self.transform and (dropped := [name for name in self.keep if name not in table]):
            if row_count(table) != len(raw):
                require_columns(dropped, table)
            partition = partition.assign(**{str(name): raw[name].array for name in dropped})
        return partition, table

    def _warn(self, table: Table, skipped: list[str], warn: Callable[[str, str], None]) -> None:
        if text := drift.warning([drift.measure(self.encoding, table)]):
            warn(text, "drift")
        if skipped:
            warn(text := tasks.skipped_warning(skipped), text)

    def encoded(self, raw: Any, warn: Callable[[str, str], None]) -> tuple[Any, Block, Any]:
        """Return the partition, its rows as one block and, if it may lack some, which it has."""
        partition, table = self._read(raw, 0)
        encoded = tasks.to_block(table, self.encoding, [], opening=self.opening)
        self._warn(table, list(encoded.skipped), warn)
        whole = np.ones(row_count(table), bool) if encoded.whole is None else encoded.whole
        return partition, encoded.block, whole if self._has_gaps else None

    def predict(
        self,
        raw: Any,
        number: int,
        past: list[Table],
        network: Callable[[Block], list[Array]],
        warn: Callable[[str, str], None],
    ) -> Any:
        """Return a DataFrame with a row for each row of the partition, or an array for each output.

        Args:
            number: The partition's, which seeds the transform.
            past: The rows before it, for windows.
            warn: Takes a warning and a key. Of the warnings with one key, one is enough.
        """
        partition, table = self._read(raw, number)
        rows, skipped, pixels = row_count(table), list[str](), self._pixels
        arrays, size = self.blank(rows), self.batch_size
        step = max(_IMAGE_BYTES // pixels // size, 1) * size if pixels else max(rows, 1)
        for start in range(0, rows, step):
            some = slice(start, start + step)
            part = rows_of(table, some) if pixels else table
            encoded = tasks.to_block(part, self.encoding, past, opening=self.opening)
            skipped += encoded.skipped
            whole = encoded.whole
            places = some if whole is None or whole.all() else start + np.flatnonzero(whole)
            for array, values in zip(
                arrays, network(encoded.block) if encoded.block.rows else (), strict=False
            ):
                array[places] = values
        self._warn(table, skipped, warn)
        return arrays if self.as_array else self.frame(arrays, partition)
