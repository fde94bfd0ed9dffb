"""Large arrays from Arrow's memory pool.

The system allocator hands big blocks back to the kernel at once, so each new one is paid for again
in page faults. Those cost more than encoding the rows does.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from numpy.typing import NDArray

_POOLED_BYTES = 128 * 1024


def empty(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _POOLED_BYTES or np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    return np.frombuffer(pa.allocate_buffer(nbytes), dtype).reshape(shape)


def give_back() -> None:
    """Return freed memory to the system, where the allocator is glibc's."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def relieve(limit: float) -> None:
    """Stop keeping freed memory for reuse, once this process takes more than the `limit`."""
    if psutil.Process().memory_info().rss > limit:
        pa.default_memory_pool().release_unused()
        give_back()


def peak(pid: int | None = None) -> int:
    """The most that a process has had resident. Only Linux keeps that apart from a parent's."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid or 'self'}/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return int(psutil.Process(pid).memory_info().rss)


def take(array: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
    # With its default mode, NumPy would fill a temporary array first.
    out = empty(rows.shape + array.shape[1:], array.dtype)
    return array.take(rows, axis=0, out=out, mode="clip")


def concatenate(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=empty(shape, arrays[0].dtype))
