"""Tables that keep a log beside their files. Only the log knows which files still count."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import dask.dataframe as dd
import pyarrow as pa

from dtf_lab.common.errors import ArgumentError, DataError
from dtf_lab.readers import parquet
from dtf_lab.readers.files import File
from dtf_lab.readers.options import ReadOptions

DELTA = "Delta Lake"
_MOST_REMOTE_FOLDERS = 16
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}


def _log_in(store: Any, folder: str) -> str | None:
    with contextlib.suppress(OSError):  # Keys that are limited to a prefix may not look here.
        if store.exists(f"{folder}/_delta_log"):
            return DELTA
        if store.exists(f"{folder}/.hoodie"):
            return "Hudi"
        if store.exists(f"{folder}/metadata"):
            names = store.ls(f"{folder}/metadata", detail=False)
            return "Iceberg" if any(".metadata.json" in name for name in names) else None
    return None


def _folder_of(path: str) -> str:
    """The nearest folder above it that is no partition."""
    folder, _, _ = path.rpartition("/")
    return _folder_of(folder) if "=" in folder.rpartition("/")[2] else folder


def table_around(files: list[File]) -> tuple[str, str] | None:
    """The format and the folder of a table that these files belong to.

    A file that the user has named by itself is only a file.
    """
    found = [file for file in files if file.path != file.root]
    folders = {_folder_of(file.root + "/"): file.store for file in found}
    folders |= {_folder_of(file.path): file.store for file in found}
    folders |= {_folder_of(f): store for f, store in folders.items() if f.endswith("/data")}
    for folder in sorted(folders, key=len)[: None if files[0].is_local else _MOST_REMOTE_FOLDERS]:
        if folder and (kind := _log_in(folders[folder], folder)):
            return kind, folder
    return None


def _delta_options(file: File, given: Mapping[str, Any]) -> dict[str, str]:
    """fsspec's options, under the names that `deltalake` has for them."""
    flat = {**given, **given.get("client_kwargs", {})}
    names = _S3_OPTIONS if "s3" in file.store.protocol else {}
    options = {names.get(k, k): str(v) for k, v in flat.items() if isinstance(v, str | bool)}
    plain = options.get("aws_endpoint_url", "").startswith("http://")
    return options | ({"allow_http": "true"} if plain else {})


def read(
    kind: str,
    folder: str,
    files: list[File],
    whole: bool,
    given: Mapping[str, Any],
    options: ReadOptions,
) -> dd.DataFrame:
    """The rows of the table's current version that lie in these files, or in the `whole` of it."""
    if kind != DELTA:
        raise DataError(
            f"{folder} is a table in the {kind} format, whose files also hold rows that were "
            "replaced or deleted. Load it with that format's own library, or copy it to Parquet."
        )
    if outside := [file for file in files if not file.path.startswith(folder + "/")]:
        raise DataError(
            f"{folder} is a {DELTA} table, and {outside[0]} is no part of it. Read each by itself."
        )
    try:
        import deltalake
    except ImportError:
        raise ArgumentError(f'{folder} is a {DELTA} table: pip install "dtf_lab[delta]".') from None
    url = folder if files[0].is_local else files[0].store.unstrip_protocol(folder)
    try:
        table = deltalake.DeltaTable(url, storage_options=_delta_options(files[0], given))
        mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
        marks = "deletionVectors" in (table.protocol().reader_features or ())
        marks = marks and pa.table(table.deletion_vectors()).num_rows > 0
        schema = pa.schema(table.schema().to_arrow())
        actions = pa.table(table.get_add_actions(flatten=True))
    except Exception as error:  # It raises errors of its own, and each store's.
        raise DataError(f"Cannot read the log of the {DELTA} table {folder}: {error}") from error
    if mapped or marks:
        raise DataError(
            f"The {DELTA} table {folder} uses {'column mapping' if mapped else 'deletion vectors'}"
            ", which read cannot follow. Feed it as a Spark DataFrame, or write it to Parquet."
        )
    keys, listed = table.metadata().partition_columns, {file.path: file for file in files}
    live = {}
    for action in actions.to_pylist():
        if file := listed.get(path := f"{folder}/{unquote(action['path'])}"):
            live[file] = {key: action[f"partition.{key}"] for key in keys}
        elif whole:
            raise DataError(f"The log of {folder} names {path}, which is not there. Read it again.")
    return parquet.read_as(schema, live, options)
