"""The memory of a process tree. PSS counts a shared page once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import psutil


def tree_memory(pid: int | None = None) -> int:
    """The PSS of a process and all that descend from it."""
    total, root = 0, psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def peak_memory(pid: int | None = None, every: float = 0.5) -> Iterator[list[int]]:
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(every):
            peak[0] = max(peak[0], tree_memory(pid))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
