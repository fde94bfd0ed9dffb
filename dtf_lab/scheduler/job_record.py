"""The scheduler's record of one job."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import Any

from dtf_lab.protocol.errors import DtfError, JobCancelled, NodeLost
from dtf_lab.protocol.messages import Attempt
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import JobState, JobStatus
from dtf_lab.protocol.transitions import JOB, JobEvent, Machine

_ERROR_LENGTH = 4000


@dataclass
class JobRecord:
    """`error` is what ended the present attempt. `touched` are the nodes that it has called.

    `moves` are nodes to put on another Dask worker before the next attempt. `attended` lasts while
    a driver may still report.
    """

    shown: JobStatus
    attempt: Attempt
    cluster: str
    owner: str
    facts: RunFacts | None = None
    nodes: tuple[str, ...] = ()
    life: Machine[JobEvent, JobState] = field(default_factory=lambda: Machine(JOB, "waiting"))
    error: DtfError | None = None
    troubled: asyncio.Event = field(default_factory=asyncio.Event)
    granted: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    touched: set[str] = field(default_factory=set)
    keeping: set[str] = field(default_factory=set)  # Nodes with a model from the attempt before.
    rows_then: int | None = None
    cleaning: asyncio.Task[None] | None = None
    reshaping: bool = False
    moves: set[str] = field(default_factory=set)
    attended: bool = True
    driver: int | None = None  # The attempt at which its detached driver took over.
    history: dict[int, dict[str, Any]] = field(default_factory=dict)
    paced_from: tuple[float, float] | None = None  # The time and the progress when work began.

    def status(self, rows_since: int = 0) -> JobStatus:
        shown = replace(self.shown, state=self.life.state, nodes=self.nodes)
        if not self.running:
            return shown
        now = time.time()
        shown = replace(shown, rows=shown.rows + rows_since, seconds=now - shown.started)
        if self.life.state == "waiting":
            return replace(shown, note="for free workers")
        if self.paced_from and (gained := shown.progress - self.paced_from[1]) > 0:
            pace = (now - self.paced_from[0]) / gained
            return replace(shown, seconds_left=pace * max(1 - shown.progress, 0))
        return shown

    @property
    def running(self) -> bool:
        """Whether it has not ended. It may be waiting."""
        return self.life.can("cancel")

    def heeds(self, driver: int | None) -> bool:
        return driver in (None, self.driver)

    def require_running(self) -> None:
        if not self.running:
            raise self.error or JobCancelled("The job has ended.")

    def trouble(self, error: DtfError) -> None:
        symptom = isinstance(self.error, NodeLost) and not isinstance(error, NodeLost)
        if self.error is None or symptom:
            self.error = error
        self.troubled.set()

    def end(self, error: DtfError | None, note: str) -> bool:
        """Return whether it was still to end."""
        cancelled = isinstance(error, JobCancelled)
        if not self.life.move("cancel" if cancelled else "fail" if error else "finish"):
            return False
        text, half = str(error or ""), _ERROR_LENGTH // 2
        text = text if len(text) <= _ERROR_LENGTH else f"{text[:half]}\n…\n{text[-half:]}"
        seconds = time.time() - self.shown.started
        self.shown = replace(self.shown, note=note, error=text, seconds=seconds)
        self.error = None
        self.trouble(error or JobCancelled("The job has ended."))
        self.granted.set()
        self.ended.set()
        return True
