"""Encoded blocks that are kept, for later epochs and for other fits of the same search."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable
from typing import Any

from dtf_lab.common import settings

_RECENT_SHARE = 0.25


class Cache:
    """Blocks on Dask. The first to come stay: epochs go round, so making room would lose every one.

    Where fits run side by side (`shared`), some room is left for the newest blocks, which the
    others are about to ask for. Hold `lock` from a miss to its `put`, so that only one computes.
    """

    def __init__(self, most_bytes: int = 0, shared: bool = False) -> None:
        self.most_bytes, self.shared = most_bytes, shared
        self.lock = threading.RLock()
        self._recent_bytes = most_bytes * _RECENT_SHARE * shared
        self._futures: dict[Hashable, Any] = {}
        self._lasting: dict[Hashable, float] = {}
        self._recent: dict[Hashable, float] = {}
        self._lasting_bytes = 0.0

    @classmethod
    def on(cls, client: Any, epochs: int, shared: bool = False) -> Cache:
        """As large as the setting and the Dask workers' memory allow, if blocks are used again."""
        if epochs == 1 and not shared:
            return cls()
        workers = client.scheduler_info(-1)["workers"].values()
        memory = sum(worker["memory_limit"] or math.inf for worker in workers)
        return cls(int(min(settings.size("feed.cache-bytes", 0), memory / 5)), shared)

    def get(self, key: Hashable) -> Any:
        return self._futures.get(key)

    def _lasts(self, nbytes: float) -> bool:
        return self._lasting_bytes + nbytes <= self.most_bytes - self._recent_bytes

    def takes(self, nbytes: float) -> bool:
        return self.most_bytes > 0 and (self._lasts(nbytes) or nbytes <= self._recent_bytes)

    def put(self, key: Hashable, future: Any, nbytes: float) -> None:
        """Call it again for a key once the true size is known."""
        with self.lock:
            self.drop(key)
            if not self.takes(nbytes):
                return
            self._futures[key] = future
            if self._lasts(nbytes):
                self._lasting[key] = nbytes
                self._lasting_bytes += nbytes
            else:
                self._recent[key] = nbytes
            while sum(self._recent.values()) > self._recent_bytes:
                self.drop(next(iter(self._recent)))

    def drop(self, key: Hashable) -> None:
        with self.lock:
            self._futures.pop(key, None)
            self._recent.pop(key, None)
            self._lasting_bytes -= self._lasting.pop(key, 0)

    def clear(self) -> None:
        with self.lock:
            for key in list(self._futures):
                self.drop(key)


class Allowance:
    """The bytes that the nodes of one attempt may still keep, for all its feeds together."""

    def __init__(self, nbytes: int) -> None:
        self._left, self._lock = nbytes, threading.Lock()

    def take(self, nbytes: int) -> bool:
        with self._lock:
            if granted := nbytes <= self._left:
                self._left -= nbytes
            return granted
