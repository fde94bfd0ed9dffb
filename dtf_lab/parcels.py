"""Pickle the user's code for the nodes, together with its source text.

A node cannot open the notebook's cells, and needs their text for tracebacks and for AutoGraph.
"""

from __future__ import annotations

import io
import linecache
import marshal
import pickle
import types
from typing import Any

import cloudpickle

from dtf_lab.errors import ArgumentError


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


def pack(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError, RuntimeError, RecursionError) as error:
        raise ArgumentError(
            f"Cannot send this to another process: {error}. Create such objects inside the "
            "function instead of capturing them."
        ) from error
    pickle.dump({name: linecache.getlines(name) for name in pickler.files}, buffer)
    return buffer.getvalue()


def unpack(parcel: bytes) -> Any:
    buffer = io.BytesIO(parcel)
    value = pickle.load(buffer)
    for name, lines in pickle.load(buffer).items():
        if lines:
            linecache.cache[name] = (len(lines), None, lines, name)
    return value
