"""Telling what happened: Python's logging under `dtf_lab`, and Dask's events under `dtf`."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger("dtf_lab")
TOPIC = "dtf"


def event(dask: Any, action: str, **facts: object) -> None:
    """Note what a user may ask about later. `dask` is the scheduler or a client."""
    logger.info("%s: %s", action, facts)
    dask.log_event(TOPIC, {"action": action, **facts})


def caution(text: str) -> None:
    """Warn the user every time. Python would show a repeated warning only once."""
    warnings.warn_explicit(text, UserWarning, "dtf_lab", 0)


@contextlib.contextmanager
def tolerating(what: str, *kinds: type[BaseException]) -> Iterator[None]:
    """Go on after a failure that costs the caller nothing, and log it."""
    try:
        yield
    except kinds:
        logger.info("Could not %s.", what, exc_info=True)
