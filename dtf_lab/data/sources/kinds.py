"""Find the kind of source that suits the user's data."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from numbers import Number
from typing import Any, NoReturn

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

from dtf_lab.common.errors import ArgumentError, listing, type_name
from dtf_lab.data import nesting
from dtf_lab.data.sources import hugging_face
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.composite import ListSource
from dtf_lab.data.sources.dask_collections import DaskSource, aligned_arrays
from dtf_lab.data.sources.in_memory import MemorySource
from dtf_lab.data.sources.spark import SparkSource
from dtf_lab.readers import tables
from dtf_lab.readers.reading import read

_LIKE_A_PATH = re.compile(r"[/\\*]|\.\w+$")


def is_spark(data: Any) -> bool:
    return type(data).__module__.startswith("pyspark.sql") and hasattr(data, "mapInArrow")


def _is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def _is_sentences(data: Any) -> bool:
    """Return whether the data is a list of texts that cannot be meant as paths."""
    if not (isinstance(data, list) and data and all(isinstance(one, str) for one in data)):
        return False
    like_paths = (_LIKE_A_PATH.search(one) or os.path.exists(one) for one in data[:100])
    return not all(like_paths) and any(" " in one for one in data)


def as_source(data: Any) -> Source:
    if type(data).__name__ == "Prepared":
        raise ArgumentError(
            "Prepared rows serve fit, search, evaluate and explain, each by themselves. Here, pass "
            "the data that they were made from."
        )
    if _is_sentences(data):
        return _arrays(data)
    if _is_path(data) or (isinstance(data, list) and data and all(map(_is_path, data))):
        data = read(data)
    if hugging_face.is_theirs(data):
        data = hugging_face.as_frame(data)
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
    if isinstance(data, list) and data and not isinstance(data[0], Number):
        return ListSource([as_source(item) for item in data])
    return _arrays(data)


def as_array(given: Any) -> Any:
    """Convert whatever stands for an array to a NumPy or Dask one, and leave all else alone."""
    if isinstance(given, pd.Series | pd.DataFrame) or hasattr(given, "numpy"):
        return np.asarray(given)
    if hasattr(given, "chunks") and hasattr(given, "shape") and not hasattr(given, "dask"):
        return da.from_array(given, lock=type(given).__module__.startswith("h5py"))  # As Zarr's.
    return given


def _refuse_uneven(what: str) -> NoReturn:
    raise ArgumentError(
        f"Cannot feed {what}. Pad its rows to one length, as with to_tensor() or "
        "keras.utils.pad_sequences, or make it a table's column of lists and give max_length."
    )


def _lists_as_arrays(given: Any) -> Any:
    kind = type(given)
    if kind.__name__ == "RaggedTensor":
        _refuse_uneven("a ragged tensor")
    if kind.__name__ == "SparseTensor" or kind.__module__.startswith("scipy.sparse"):
        raise ArgumentError(
            f"Cannot feed a sparse array ({kind.__name__}). Make it dense, with toarray() or "
            "tf.sparse.to_dense. If it is too large for that, do so batch by batch in a PyDataset."
        )
    if isinstance(given, list) and given and np.isscalar(nesting.first(given)):
        try:
            return np.array(given, object if isinstance(given[0], str | bytes) else None)
        except ValueError:
            _refuse_uneven("a ragged list")
    if isinstance(given, Mapping):
        return {key: _lists_as_arrays(part) for key, part in given.items()}
    return tuple(map(_lists_as_arrays, given)) if isinstance(given, tuple | list) else given


def arrays_in(data: Any) -> Any:
    """Return nested data with an array in the place of each list of values, tensor or column."""
    return nesting.mapped(as_array, _lists_as_arrays(data))


def _arrays(data: Any) -> Source:
    nested = arrays_in(data[0] if isinstance(data, tuple) and len(data) == 1 else data)
    if isinstance(data, tuple) and len(data) == 1 and isinstance(nested, tuple):
        nested = (nested,)  # Several inputs, and no label.
    placed = dict(nesting.leaves(nested))
    kinds = np.ndarray | da.Array | dd.Series | dd.DataFrame
    odd = [one for one in placed.values() if not (isinstance(one, kinds) and one.ndim)]
    if odd or not placed:
        what = type_name(odd[0]) if odd else "an empty list"
        raise ArgumentError(
            f"Cannot feed {what}. Pass a Dask, pandas, Polars or Spark DataFrame, an Arrow, DuckDB "
            "or Hugging Face table, arrays (alone or in tuples and dicts), or a path. fit, "
            "evaluate and predict also take a tf.data.Dataset or a PyDataset."
        )
    if all(isinstance(one, np.ndarray) for one in placed.values()):
        return MemorySource(nested)
    return DaskSource(*aligned_arrays(list(placed.values())), paths=list(placed))


def described(source: Source) -> str:
    """Say where a source's rows come from, as far as that is known, with no secret."""
    if source.frame is not None and (paths := tables.paths_of(source.frame)):
        return listing(paths)
    if hasattr(source.meta, "columns"):
        return f"a table with the columns {listing(source.meta.columns)}"
    return "arrays" if source.meta is not None else getattr(source, "name", "a dataset")
