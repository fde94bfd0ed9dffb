"""Spark ML vectors as Parquet stores them: struct<type, size, indices, values>."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_FIELDS = {"type", "size", "indices", "values"}
_DENSE = 1


def is_vector_type(arrow_type: pa.DataType) -> bool:
    return bool(pa.types.is_struct(arrow_type)) and {f.name for f in arrow_type} == _FIELDS


def is_vector(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == _FIELDS


def to_array(vector: dict[str, Any]) -> NDArray[np.float64]:
    if vector["type"] == _DENSE:
        return np.asarray(vector["values"], dtype=np.float64)
    dense = np.zeros(int(vector["size"]))
    dense[np.asarray(vector["indices"], dtype=np.int64)] = vector["values"]
    return dense


def to_lists(vectors: pa.StructArray) -> pa.LargeListArray:
    """Expand dense and sparse vectors, in any mix, to lists of float32."""
    parts = dict(zip((f.name for f in vectors.type), vectors.flatten(), strict=True))
    dense = np.asarray(parts["type"].fill_null(_DENSE)) == _DENSE
    stored = np.asarray(pc.list_value_length(parts["values"]).fill_null(0), dtype=np.int64)
    sizes = np.where(dense, stored, np.asarray(parts["size"].fill_null(0)))
    offsets = np.concatenate([[0], np.cumsum(sizes)])
    row = np.repeat(np.arange(len(vectors)), stored)
    place = np.arange(len(row)) - (np.cumsum(stored) - stored)[row]
    place[~dense[row]] = np.asarray(parts["indices"].filter(pa.array(~dense)).flatten())
    flat = np.zeros(offsets[-1], dtype=np.float32)
    flat[offsets[row] + place] = np.asarray(parts["values"].flatten())
    return pa.LargeListArray.from_arrays(offsets, flat, mask=vectors.is_null())
