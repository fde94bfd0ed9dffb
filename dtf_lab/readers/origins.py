"""Remember which paths a DataFrame was read from, for the record of a run."""

from __future__ import annotations

import os
from typing import Any

from dtf_lab.common import dask_internals
from dtf_lab.common.files import storage

_MOST = 1000
_PATHS: dict[Any, list[str]] = {}


def note(frame: Any, path: Any) -> None:
    paths = map(os.fspath, path if isinstance(path, list | tuple) else [path])
    _PATHS[dask_internals.name_of(frame.expr)] = [storage.redacted(one) for one in paths]
    if len(_PATHS) > _MOST:
        del _PATHS[next(iter(_PATHS))]


def of(frame: Any) -> list[str]:
    """Through whatever was done to it since."""
    return [
        path for step in frame.expr.walk() for path in _PATHS.get(dask_internals.name_of(step), ())
    ]
