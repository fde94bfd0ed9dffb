"""Turn a store's path back into a URL. fsspec's own way loses the host, or the archive."""

from __future__ import annotations

import itertools
import operator
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Address:
    """A path's URL is `before`, the path without its first `skipped` characters, and `after`."""

    before: str = ""
    skipped: int = 0
    after: str = ""

    @classmethod
    def of(cls, url: str, path: str) -> Address:
        """From one URL and the path that it stands for."""
        first, *outer = url.split("::")
        if outer and "://" not in outer[-1]:
            outer[-1] = os.path.abspath(outer[-1])
        if "://" not in first or first.startswith(("file://", "local://")):
            return cls()
        first, path = first if first.endswith("://") else first.rstrip("/"), path.rstrip("/")
        shared = sum(itertools.takewhile(bool, map(operator.eq, first[::-1], path[::-1])))
        return cls(
            first[: len(first) - shared], len(path) - shared, "".join(f"::{o}" for o in outer)
        )

    def url(self, path: str) -> str:
        return self.before + path[self.skipped :] + self.after
