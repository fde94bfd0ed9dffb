"""Every private name of Optuna's that dtf_lab uses. Each has a contract test."""

from __future__ import annotations

from typing import Any


def storage_url(study: Any) -> str:
    """The URL of a study's database, or "" if it has none."""
    storage = getattr(study._storage, "_backend", study._storage)
    return str(getattr(storage, "url", ""))
