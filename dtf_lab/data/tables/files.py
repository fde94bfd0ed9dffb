"""A segment as an Arrow file, which is mapped and so can be far larger than the reader's memory."""

from __future__ import annotations

import io
import mmap
import re
import shutil
import tempfile
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from dtf_lab.common.errors import DataError
from dtf_lab.common.files import storage
from dtf_lab.data.encoding.spec import Arrays
from dtf_lab.data.tables.table import Segment

NAME = re.compile(r"rows-[0-9a-f]{32}\.arrow")


def write(store: Any, path: str, arrays: Arrays) -> None:
    """Each array is one list, in a file of one row."""
    lists = {
        key: pa.LargeListArray.from_arrays([0, array.size], array.reshape(-1))
        for key, array in arrays.items()
    }
    batch, sink = pa.record_batch(lists), io.BytesIO()
    with pa.ipc.new_file(sink, batch.schema) as writer:
        writer.write_batch(batch)
    storage.write(store, path, sink.getvalue())


class SegmentFile:
    """One on another store is first copied to a file here that has no name."""

    def __init__(self, segment: Segment) -> None:
        self._rows, self._shown = segment.rows, f"{storage.redacted(segment.folder)}/{segment.name}"
        store, folder = storage.filesystem(segment.folder, segment.options)
        self._path, self._copy = f"{folder}/{segment.name}", None
        if not isinstance(store, LocalFileSystem):
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as this does)
            try:
                with store.open(self._path, "rb") as source:
                    shutil.copyfileobj(source, self._copy, 2**23)
                self._copy.flush()
            except Exception as error:  # Each store raises errors of its own.
                raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> DataError:
        return DataError(f"{self._shown} is damaged, or this host cannot read it: {error!r}")

    def arrays(self) -> Arrays:
        try:
            with open(
                self._copy.fileno() if self._copy else self._path, "rb", closefd=not self._copy
            ) as file:
                content = pa.py_buffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            batch = pa.ipc.open_file(content).get_batch(0)
            flat = {key: np.asarray(batch[key].values) for key in ("ids", "values", "slots")}
            arrays = {key: a.reshape(self._rows, a.size // self._rows) for key, a in flat.items()}
            return arrays | {"ids": flat["ids"].reshape(self._rows)}
        except (OSError, ValueError, KeyError) as error:
            raise self._unreadable(error) from error
