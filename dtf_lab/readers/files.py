"""Find the files that a path names, and open them whatever their compression."""

from __future__ import annotations

import bz2
import contextlib
import glob
import gzip
import io
import lzma
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import pyarrow as pa

from dtf_lab.common import storage
from dtf_lab.common.errors import ArgumentError, DataError
from dtf_lab.readers import spool
from dtf_lab.readers.framing import starts_a_record


@dataclass(frozen=True)
class File:
    store: Any = field(repr=False)
    path: str
    size: int
    root: str = ""
    listing: str = field(default_factory=lambda: uuid.uuid4().hex, repr=False)

    def __str__(self) -> str:
        return self.path

    @contextlib.contextmanager
    def _content(self) -> Iterator[tuple[IO[bytes], bool]]:
        with contextlib.ExitStack() as stack:
            raw = stack.enter_context(self.store.open(self.path, "rb"))
            head = raw.read(64)
            raw.seek(0)
            unpacked = self._decompressed(raw, head)
            yield (stack.enter_context(unpacked), True) if unpacked else (raw, False)

    @contextlib.contextmanager
    def open(self, start: int = 0, stop: int | None = None) -> Iterator[IO[bytes]]:
        """The content from `start` on, decompressed. Damage met while reading names the file.

        With `stop`, the caller will read that far and no further.
        """
        try:
            with self._content() as (content, compressed):
                if compressed and start and stop is not None:
                    yield io.BytesIO(spool.between(self.listing, self._content, start, stop))
                    return
                content.read(start) if compressed else content.seek(start)
                yield content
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
        # A plain TFRecord begins with a length, which can look like any of the marks below.
        if head[4:8] == bytes(4) and starts_a_record(head):
            return None
        if head.startswith(b"\x1f\x8b\x08"):
            return gzip.GzipFile(fileobj=raw)
        if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
            return bz2.BZ2File(raw)
        if head.startswith(b"\xfd7zXZ\x00"):
            return lzma.LZMAFile(raw)
        if head.startswith(b"\x28\xb5\x2f\xfd"):
            return pa.CompressedInputStream(raw, "zstd")
        # zlib's fourth usual mark is left out: it spells "x^", with which text may begin.
        if head[:2] in (b"x\x01", b"x\x9c", b"x\xda"):
            return pa.CompressedInputStream(raw, "gzip")  # Arrow's gzip reads zlib too.
        if head.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(raw)
            names = [n for n in archive.namelist() if not n.endswith("/") and not _is_hidden(n)]
            if len(names) != 1:
                raise DataError(
                    f"{self} is a zip of {len(names)} files. Unpack it, or save it as CSV."
                )
            return archive.open(names[0])
        return None

    def read(self, start: int, stop: int) -> bytes:
        with self.open(start, stop) as content:
            return content.read(stop - start)


def _is_hidden(relative: str) -> bool:
    """Spark and Hadoop leave `_SUCCESS` and `.crc` files beside the data."""
    return any(part.startswith((".", "_")) and "=" not in part for part in relative.split("/"))


def _expand(store: Any, path: str) -> list[File]:
    root = path
    if glob.has_magic(path) and not store.exists(path):
        # `key=value` folders count from where the pattern begins.
        parts = path.split("/")
        plain = 0
        while not glob.has_magic(parts[plain]) or store.exists("/".join(parts[: plain + 1])):
            plain += 1
        root = "/".join(parts[:plain])
        matches = store.glob(
            "/".join([*map(glob.escape, parts[:plain]), *parts[plain:]]), detail=True
        )
        matches = {p: i for p, i in matches.items() if not _is_hidden(p[len(root) :].lstrip("/"))}
    else:
        matches = {path: store.info(path)}
    files = []
    for name, info in sorted(matches.items()):
        if info["type"] != "directory":
            files.append(File(store, name, info["size"], root))
            continue
        for inner, details in sorted(store.find(name, detail=True).items()):
            if not _is_hidden(inner[len(name) :].lstrip("/")):
                files.append(File(store, inner, details["size"], root))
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
        except Exception as error:  # Each store raises errors of its own.
            raise DataError(f"Cannot list {storage.redacted(url)}: {error}") from error
        if not found:
            raise DataError(f"No file matches {storage.redacted(url)}.")
        files += found
    if not files:
        raise ArgumentError("read needs at least one path.")
    if not any(file.size != 0 for file in files):
        raise DataError(f"{files[0]} is empty.")
    return [file for file in files if file.size != 0]
