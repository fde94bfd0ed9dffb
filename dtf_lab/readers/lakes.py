"""Tables that keep a log beside their files. Only the log knows which files still count."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import dask.dataframe as dd

from dtf_lab.common.errors import DataError
from dtf_lab.readers import delta
from dtf_lab.readers.files import File
from dtf_lab.readers.options import ReadOptions

DELTA = "Delta Lake"
_MOST_REMOTE_FOLDERS = 16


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


def read(
    kind: str,
    folder: str,
    files: list[File],
    whole: bool,
    given: Mapping[str, Any],
    options: ReadOptions,
) -> dd.DataFrame:
    if kind != DELTA:
        raise DataError(
            f"{folder} is a table in the {kind} format, whose files also hold rows that were "
            "replaced or deleted. Load it with that format's own library, or copy it to Parquet."
        )
    return delta.read(folder, files, whole, given, options)
