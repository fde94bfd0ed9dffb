"""Pickle the user's code for the nodes, together with its source text.

A node cannot open the notebook's cells, and needs their text for tracebacks and for AutoGraph.
"""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import struct
import types
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from dtf_lab.common.errors import ArgumentError

# An array, because pickle passes those on without a copy, and one may hold a whole model.
Pickled = NDArray[np.uint8]

_SOURCES_AT = struct.Struct("!Q")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.files: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            # cloudpickle would blank the file name, which is the key to the source text.
            self.files.add(obj.co_filename)
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def pack(value: Any) -> Pickled:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError, RuntimeError, RecursionError) as error:
        raise ArgumentError(
            f"Cannot send this to another process: {error}. Create such objects inside the "
            "function instead of capturing them."
        ) from error
    sources_at = buffer.tell()
    pickle.dump({name: linecache.getlines(name) for name in pickler.files}, buffer)
    buffer.write(_SOURCES_AT.pack(sources_at))
    return np.frombuffer(buffer.getvalue(), np.uint8)


def unpack(pickled: Pickled) -> Any:
    content = pickled.data
    (sources_at,) = _SOURCES_AT.unpack(content[-_SOURCES_AT.size :])
    value = pickle.loads(content[:sources_at])
    for name, lines in pickle.loads(content[sources_at:]).items():
        if lines:
            linecache.cache[name] = (len(lines), None, lines, name)
    return value
