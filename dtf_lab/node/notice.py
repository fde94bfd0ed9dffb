"""A job queue sends SIGTERM to every process of a job. Ours then need a moment to hand over."""

from __future__ import annotations

import os
import signal

_GRACE_SECONDS = 30


def outlast_sigterm() -> None:
    """The Dask worker ends this process once it has handed over, or else an alarm does."""
    own = os.getpid()

    def noted(*_: object) -> None:
        if os.getpid() == own:
            signal.alarm(signal.alarm(0) or _GRACE_SECONDS)
        else:  # The user's code has forked this process, and means to end it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, noted)
