"""The Python functions that a dataset's graph calls, as through `tf.numpy_function`."""

from __future__ import annotations

import dis
import inspect
import re
import threading
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import tensorflow as tf

from dtf_lab.common import modules, pickling
from dtf_lab.networks.inspecting import user_code
from dtf_lab.networks.pipelines import data_internals

_CONSTANTS = str | bytes | int | float | complex | np.generic | PurePath | tf.DType | None
# Names by which code reaches the state of its process: random numbers, output and settings.
_OF_THE_PROCESS = re.compile(
    r".*(rand|seed|environ|getenv|log(ger|ging)|warn).*|print|input|sys|globals|vars|eval|exec"
    r"|(get|set)attr|import_module|__.*__",
    re.IGNORECASE,
)
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}


class _Pickler(pickling.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type(threading.Lock())):  # `from_generator` has one.
            return threading.Lock, ()
        if isinstance(obj, types.ModuleType) and obj is data_internals.autograph_module():
            return data_internals.autograph_module, ()
        return super().reducer_override(obj)


def _tokens(graph: Any) -> list[Any]:
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    return [node.attr["token"] for node in nodes if "PyFunc" in node.op]


def called_by(graph: Any) -> dict[bytes, Any]:
    return {token.s: data_internals.python_function(token.s) for token in _tokens(graph)}


def pack(graph: Any) -> pickling.Pickled:
    return pickling.pack(called_by(graph), _Pickler)


def attach(graph: Any, packed: pickling.Pickled) -> Any:
    """Make the graph call the packed functions. Keep the result: TensorFlow holds them weakly."""
    called = pickling.unpack(packed)
    for token in _tokens(graph):
        token.s = data_internals.register_python_function(called[token.s])
    return called


def _is_installed(name: str | None) -> bool:
    is_plain = name and name != "__main__" and not _OF_THE_PROCESS.fullmatch(name)
    return bool(name and is_plain and name not in modules.sources_for([name]))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in (one for one in code.co_consts if isinstance(one, types.CodeType)):
        yield from _codes(inner)


def _keeps_to_itself(function: Any) -> bool:
    """Whether its code writes only its own variables, and names nothing of its process."""
    for code in _codes(function.__code__):
        if any(map(_OF_THE_PROCESS.fullmatch, code.co_names)):
            return False
        for one in dis.get_instructions(code):
            is_outer = one.opname == "STORE_DEREF" and one.argval in function.__code__.co_freevars
            imports_own = one.opname == "IMPORT_NAME" and not _is_installed(one.argval)
            if is_outer or imports_own or one.opname in _WRITES:
                return False
    return True


def is_self_contained(called: Any, may_be_steered: bool) -> bool:
    """Whether another process would compute the same, and nothing here would miss the call.

    The function may use only installed libraries, constants and other such functions. If it
    `may_be_steered`, a callback could give a name another value, so it may use no constants either.
    """
    pending, seen = [inspect.unwrap(data_internals.wrapped_function(called))], set()
    for item in pending:
        if id(item) in seen or item is data_internals.autograph_module():
            continue
        seen.add(id(item))
        if isinstance(item, types.ModuleType):
            is_safe = _is_installed(item.__name__)
        elif isinstance(item, types.FunctionType) and not _is_installed(item.__module__):
            is_safe = _keeps_to_itself(item)
            names = (name for code in _codes(item.__code__) for name in code.co_names)
            pending += [*user_code.used_by(item), *(item.__kwdefaults__ or {}).values()]
            pending += [item.__globals__[name] for name in names if name in item.__globals__]
        elif isinstance(item, types.FunctionType | types.BuiltinFunctionType | type):
            is_method = not isinstance(getattr(item, "__self__", None), types.ModuleType | None)
            is_made = bool(getattr(item, "__closure__", None))
            is_safe = _is_installed(item.__module__) and not (is_method or is_made)
        elif isinstance(item, tuple):
            is_safe = not may_be_steered
            pending += item
        else:
            is_safe = isinstance(item, np.ufunc) or (
                isinstance(item, _CONSTANTS) and not may_be_steered
            )
        if not is_safe:
            return False
    return True
