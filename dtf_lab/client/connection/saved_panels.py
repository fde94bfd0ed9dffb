"""How each panel looks now, left in a file for the Jupyter server to save with the notebook.

To update the cell's output instead would draw the widget anew, and drop the keyboard's focus.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from fsspec.utils import atomic_write

from dtf_lab.client.connection import discovery
from dtf_lab.common.logs import tolerating

_KEPT_SECONDS = 30 * 24 * 3600


def _path(widget: str) -> Path:
    return discovery.folder() / f"panel-{widget}.html"


def write(widget: str, html: str) -> None:
    with tolerating("keep the panel's state for a saved notebook", OSError):
        if not (path := _path(widget)).exists():
            for old in path.parent.glob("panel-*.html"):
                if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                    old.unlink(missing_ok=True)
        with atomic_write(str(path), "wb") as file:
            file.write(html.encode())


def read(widget: object) -> str | None:
    with contextlib.suppress(OSError):
        return (
            _path(widget).read_text("utf-8")
            if isinstance(widget, str) and widget.isalnum()
            else None
        )
    return None
