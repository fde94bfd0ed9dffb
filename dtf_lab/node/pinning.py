"""Keep a worker on one core while it trains, so that its steps find their data in that cache."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator, Sequence


@functools.cache
def _cores() -> list[int]:
    """Those that this process was given. Only Linux can tie a thread to some."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def core_for(name: str, neighbours: Sequence[str]) -> int | None:
    """None unless the `neighbours` on this host need just the cores that there are.

    With cores to spare, two fits would pick the same ones and leave others idle.
    """
    cores = _cores()
    return cores[neighbours.index(name)] if len(neighbours) == len(cores) > 1 else None


def _move_to(cores: Collection[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            os.sched_setaffinity(int(thread), cores)


@contextlib.contextmanager
def kept_on(core: int | None) -> Iterator[None]:
    if core is None:
        yield
        return
    _move_to([core])
    try:
        yield
    finally:
        _move_to(_cores())
