"""Arrow IPC files, which are also called Feather, and Arrow streams."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa

from dtf_lab.common.errors import DataError
from dtf_lab.readers import tables
from dtf_lab.readers.files import File
from dtf_lab.readers.options import ReadOptions

FILE_MARK, STREAM_MARK = b"ARROW1", b"\xff\xff\xff\xff"


@dataclass(frozen=True)
class BatchRange:
    """A range of record batches. A stream can only be read from its start, and is one piece."""

    file: File
    batches: range | None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    with file.unchanged(), file.raw() as raw:
        is_stream = raw.read(len(FILE_MARK)) != FILE_MARK
        raw.seek(0)
        try:
            yield pa.ipc.open_stream(raw) if is_stream else pa.ipc.open_file(raw)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{file} is truncated or corrupt: {error}") from None


def _scan(file: File, blocksize: int) -> tuple[pa.Schema, list[BatchRange], frozenset[str]]:
    with _opened(file) as reader:
        if isinstance(reader, pa.RecordBatchStreamReader):
            gapped = frozenset[str]().union(*map(tables.gapped_in, reader))
            return reader.schema, [BatchRange(file, None)], gapped
        pieces, first, size, gapped = [], 0, 0, frozenset()
        for number in range(reader.num_record_batches):
            batch = reader.get_batch(number)
            size, gapped = size + batch.nbytes, gapped | tables.gapped_in(batch)
            if size >= blocksize or number + 1 == reader.num_record_batches:
                pieces.append(BatchRange(file, range(first, number + 1)))
                first, size = number + 1, 0
        return reader.schema, pieces, gapped


def _load(schema: pa.Schema, gapped: frozenset[str], piece: BatchRange) -> pd.DataFrame:
    with _opened(piece.file) as reader:
        batches = reader if piece.batches is None else map(reader.get_batch, piece.batches)
        table = pa.Table.from_batches(batches, reader.schema)
    ours = tables.renames(schema.names, table.column_names, piece.file, "the first file")
    table = table.rename_columns([ours[name] for name in table.column_names])
    columns = [tables.cast(table[field.name], field.type) for field in schema]
    return tables.to_frame(pa.table(columns, schema), gapped)


def read(files: list[File], options: ReadOptions) -> dd.DataFrame:
    scans = tables.each(_scan, files, options.blocksize)
    schemas, pieces, gaps = [], [], set[str]()
    for file, (schema, own, gapped) in zip(files, scans, strict=True):
        ours = tables.renames(scans[0][0].names, schema.names, file, files[0])
        schemas.append((file, pa.schema(f.with_name(ours[f.name]) for f in schema)))
        pieces += own
        gaps |= {ours[name] for name in gapped}
    schema, gapped = tables.common_schema(schemas), frozenset(gaps)
    meta = dd.utils.clear_known_categories(tables.to_frame(schema.empty_table(), gapped))
    return tables.collection(partial(_load, schema, gapped), pieces, meta)
