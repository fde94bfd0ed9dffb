"""Blocks from the middle of a compressed file.

Such a file can only be read from its start. So a process decompresses it once, into a nameless
temporary file, and takes every block from there.
"""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from typing import IO

import dask

_IDLE_SECONDS = 600
_MOST_FILES = 128
_CHUNK_BYTES = 2**20
Opener = Callable[[], contextlib.AbstractContextManager[tuple[IO[bytes], bool]]]


class _Spool:
    def __init__(self, folder: str) -> None:
        self.lock, self.used, self.size = threading.Lock(), time.monotonic(), 0
        self._closing = contextlib.ExitStack()
        self._copy = self._closing.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._content: IO[bytes] | None = None
        weakref.finalize(self, self._closing.close)

    def between(self, opener: Opener, start: int, stop: int) -> bytes:
        self.used = time.monotonic()
        if self._content is None:
            self._content, _ = self._closing.enter_context(opener())
        self._copy.seek(self.size)
        while self.size < stop and (chunk := self._content.read(_CHUNK_BYTES)):
            self.size += self._copy.write(chunk)
        self._copy.seek(start)
        return self._copy.read(stop - start)


_SPOOLS: dict[str, _Spool] = {}  # The one that was used last comes last.
_LOCK = threading.Lock()


def between(key: str, opener: Opener, start: int, stop: int) -> bytes:
    folder = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    with _LOCK:
        spool = _SPOOLS.pop(key, None) or _Spool(folder)
        for name, other in list(_SPOOLS.items()):
            crowded = sum(one.size for one in _SPOOLS.values()) > shutil.disk_usage(folder).free
            idle = time.monotonic() - other.used > _IDLE_SECONDS
            if not (crowded or idle or len(_SPOOLS) >= _MOST_FILES):
                break
            del _SPOOLS[name]
        _SPOOLS[key] = spool
    with spool.lock:
        try:
            return spool.between(opener, start, stop)
        except BaseException:
            _SPOOLS.pop(key, None)  # Its place in the file is no longer known.
            raise
