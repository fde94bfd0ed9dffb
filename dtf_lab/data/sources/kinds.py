"""Find the kind of source that suits the user's data."""

from __future__ import annotations

import os
from typing import Any

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

from dtf_lab.common.errors import ArgumentError, type_name
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.chained import ListSource
from dtf_lab.data.sources.dask_collections import DaskSource, aligned_arrays
from dtf_lab.data.sources.in_memory import MemorySource
from dtf_lab.data.sources.spark import SparkSource
from dtf_lab.readers import read, tables


def is_spark(data: Any) -> bool:
    return type(data).__module__.startswith("pyspark.sql") and hasattr(data, "mapInArrow")


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def as_source(data: Any) -> Source:
    if type(data).__name__ == "Prepared":
        raise ArgumentError(
            "Prepared rows serve fit, search, evaluate and explain, each by themselves. Here, pass "
            "the data that they were made from."
        )
    if _is_path(data) or (isinstance(data, list) and data and all(map(_is_path, data))):
        data = read(data)
    if not is_spark(data) and (frame := tables.from_stream(data)) is not None:
        data = frame
    if isinstance(data, pd.Series | dd.Series):
        data = data.to_frame()
    if isinstance(data, pd.DataFrame):
        return MemorySource(data)
    if isinstance(data, dd.DataFrame):
        return DaskSource(data)
    if is_spark(data):
        return SparkSource(data)
    if isinstance(data, list) and data:
        return ListSource([as_source(item) for item in data])
    arrays = data if isinstance(data, tuple) else (data,)
    local, lazy = np.ndarray | pd.Series | pd.DataFrame, da.Array | dd.Series | dd.DataFrame
    if 1 <= len(arrays) <= 3 and all(isinstance(a, local | lazy) and a.ndim for a in arrays):
        if all(isinstance(array, local) for array in arrays):
            return MemorySource(tuple(np.asarray(array) for array in arrays))
        return DaskSource(*aligned_arrays(arrays))
    what = "an empty list" if isinstance(data, list) else type_name(data)
    raise ArgumentError(
        f"Cannot feed {what}. Pass a Dask, pandas, Polars or Spark DataFrame, an Arrow or DuckDB "
        "table, a Dask or NumPy array, an (x, y) pair of arrays, a path, or a list of those."
    )
