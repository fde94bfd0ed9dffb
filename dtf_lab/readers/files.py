"""Find the files that a path names, and open them whatever their compression."""

from __future__ import annotations

import bz2
import contextlib
import glob
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from dtf_lab.protocol import storage
from dtf_lab.protocol.errors import ArgumentError, DataError


@dataclass(frozen=True)
class File:
    store: Any = field(repr=False)
    path: str
    size: int
    root: str = ""

    def __str__(self) -> str:
        return self.path

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's content, decompressed. Damage met while reading it names the file."""
        try:
            with contextlib.ExitStack() as stack:
                raw = stack.enter_context(self.store.open(self.path, "rb"))
                head = raw.read(12)
                raw.seek(0)
                yield stack.enter_context(self._decompressed(raw, head))
        except (
            EOFError,
            zlib.error,
            gzip.BadGzipFile,
            zipfile.BadZipFile,
            lzma.LZMAError,
        ) as error:
            raise DataError(f"{self} is truncated or corrupt: {error}") from None
        except OSError as error:
            raise DataError(f"Cannot read {self}: {error}") from error

    def _decompressed(self, raw: Any, head: bytes) -> Any:
        # A plain TFRecord can begin with gzip's first bytes, but then its length ends in zeros.
        if head.startswith(b"\x1f\x8b\x08") and not (head[3:8] == bytes(5) and _is_tfrecord(head)):
            return gzip.GzipFile(fileobj=raw)
        if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
            return bz2.BZ2File(raw)
        if head.startswith(b"\xfd7zXZ\x00"):
            return lzma.LZMAFile(raw)
        if head.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(raw)
            names = [n for n in archive.namelist() if not n.endswith("/") and not _is_hidden(n)]
            if len(names) != 1:
                raise DataError(
                    f"{self} is a zip of {len(names)} files. Unpack it, or save it as CSV."
                )
            return archive.open(names[0])
        return contextlib.nullcontext(raw)

    def read(self, start: int, stop: int | None) -> bytes:
        with self.open() as content:
            content.seek(start)
            return content.read(-1 if stop is None else stop - start)


def _is_tfrecord(head: bytes) -> bool:
    from dtf_lab.readers.tfrecord import starts_a_record

    return starts_a_record(head)


def _is_hidden(relative: str) -> bool:
    """Spark and Hadoop leave `_SUCCESS` and `.crc` files beside the data."""
    return any(part.startswith((".", "_")) and "=" not in part for part in relative.split("/"))


def _expand(store: Any, path: str) -> list[File]:
    if glob.has_magic(path) and not store.exists(path):
        matches = store.glob(path, detail=True)
        matches = {p: i for p, i in matches.items() if not _is_hidden(p.rsplit("/", 1)[-1])}
    else:
        matches = {path: store.info(path)}
    files = []
    for name, info in sorted(matches.items()):
        if info["type"] != "directory":
            files.append(File(store, name, info["size"]))
            continue
        for inner, details in sorted(store.find(name, detail=True).items()):
            if not _is_hidden(inner[len(name) :].lstrip("/")):
                files.append(File(store, inner, details["size"], name))
    return files


def find(paths: Any, options: Mapping[str, Any] | None) -> list[File]:
    files: list[File] = []
    for url in paths if isinstance(paths, list | tuple) else [paths]:
        store, path = storage.filesystem(url, options)
        try:
            store.invalidate_cache(path)
            found = _expand(store, path)
        except FileNotFoundError:
            found = []
        except OSError as error:
            raise DataError(f"Cannot list {storage.redacted(url)}: {error}") from error
        if not found:
            raise DataError(f"No file matches {storage.redacted(url)}.")
        files += found
    if not files:
        raise ArgumentError("read needs at least one path.")
    if not any(file.size != 0 for file in files):
        raise DataError(f"{files[0]} is empty.")
    return [file for file in files if file.size != 0]
