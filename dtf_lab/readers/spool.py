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
        self._copy = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._copy.close)

    def between(self, opener: Opener, start: int, stop: int) -> bytes:
        self.used = time.monotonic()
        if not self.size:
            # All at once, since each file that stayed open would hold megabytes of buffers.
            self._copy.seek(0)
            with opener() as (content, _):
                shutil.copyfileobj(content, self._copy, _CHUNK_BYTES)
            self.size = self._copy.tell()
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
        return spool.between(opener, start, stop)
