"""Which Jupyter kernel this process is."""

from __future__ import annotations

import re
import sys


def kernel_id() -> str:
    """It is empty outside a kernel, and stays the same when one is restarted."""
    connection_file = re.search(r"kernel-([\w-]+)\.json", " ".join(sys.argv))
    return connection_file[1] if connection_file else ""
