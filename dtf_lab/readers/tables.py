"""What the formats share: matching columns across files, and making the Dask DataFrame."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa

from dtf_lab.common.errors import DataError


def each(function: Callable[..., Any], files: Sequence[Any], *args: Any) -> list[Any]:
    """Call a function per file, on the current Dask client or else on threads."""

    def attempt(file: Any) -> Any:
        try:
            return function(file, *args)
        except DataError as error:
            return error  # Raised in a task, it would also be logged as a crash.

    names = [f"dtf-scan-{uuid.uuid4().hex}" for _ in files]
    calls = [
        dask.delayed(functools.partial(attempt, file), name=n)
        for file, n in zip(files, names, strict=True)
    ]
    results = dask.compute(
        *(call(dask_key_name=name) for call, name in zip(calls, names, strict=True))
    )
    for result in results:
        if isinstance(result, DataError):
            raise result
    return list(results)


def renames(
    first: Sequence[Any], names: Sequence[Any], file: object, reference: object
) -> dict[Any, Any]:
    """Map a file's column names to the first file's, whatever their order and letter case."""
    if set(first) == set(names):
        return {name: name for name in names}
    known = {str(name).strip().casefold(): name for name in first}
    own = {str(name).strip().casefold(): name for name in names}
    if own.keys() != known.keys() or len(own) != len(names) or len(known) != len(first):
        odd = sorted(own.keys() ^ known.keys()) or sorted(
            set(map(str, names)) ^ set(map(str, first))
        )
        raise DataError(
            f"{file} and {reference} do not have the same columns: only one has {odd[0]!r}."
        )
    return {name: known[key] for key, name in own.items()}


def common_schema(schemas: Sequence[tuple[object, pa.Schema]]) -> pa.Schema:
    """The narrowest types that hold every schema's values."""
    result = schemas[0][1]
    for place, schema in schemas[1:]:
        try:
            if not schema.equals(result):
                result = pa.unify_schemas([result, schema], promote_options="permissive")
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            raise DataError(f"{place} disagrees with the data before it: {error}") from None
    return result


def pandas_type(arrow_type: pa.DataType) -> Any:
    """Arrow-backed where NumPy would need Python objects."""
    tests = (pa.types.is_nested, pa.types.is_decimal, pa.types.is_date, pa.types.is_binary)
    if any(test(arrow_type) for test in tests) or isinstance(arrow_type, pa.BaseExtensionType):
        return pd.ArrowDtype(arrow_type)
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return pd.StringDtype("pyarrow")
    return None


def to_frame(table: pa.Table, gapped: frozenset[str]) -> pd.DataFrame:
    """`gapped` are the columns with gaps anywhere in the data, which decides their pandas type."""
    frame = table.to_pandas(types_mapper=pandas_type, split_blocks=True)
    for name in gapped & set(frame.columns):
        if pa.types.is_integer(kind := table.schema.field(name).type) or pa.types.is_boolean(kind):
            nullable = pd.BooleanDtype() if pa.types.is_boolean(kind) else pd.Int64Dtype()
            frame[name] = nullable.__from_arrow__(table[name].cast(nullable.numpy_dtype.name))
    return frame


def collection(
    load: Callable[..., pd.DataFrame], pieces: Sequence[Any], meta: pd.DataFrame
) -> dd.DataFrame:
    """A partition per piece. If `load` takes `columns`, Dask passes only those in use.

    `load` is pickled with every task, which for a closure would take milliseconds.
    """
    with dask.config.set({"dataframe.convert-string": False}):
        if not pieces:
            return dd.from_pandas(meta, npartitions=1)
        return dd.from_map(load, pieces, meta=meta, enforce_metadata=False, label="dtf-read")
