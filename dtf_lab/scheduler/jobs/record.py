"""What the views show of one job."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

from dtf_lab.common.errors import DtfError
from dtf_lab.common.pickling import Pickled
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import JobStatus
from dtf_lab.scheduler.jobs.progress import TimeLeft, Trail
from dtf_lab.scheduler.jobs.state_machine import Job

_ERROR_LENGTH = 4000


@dataclass
class JobRecord:
    job: Job
    shown: JobStatus
    cluster: str
    facts: RunFacts | None = None
    blockage: str = ""  # What keeps Dask from computing its rows.
    rows_then: int | None = None  # Its nodes' count of rows when the driver last gave its own.
    history: dict[int, dict[str, Any]] = field(default_factory=dict)
    trail: Trail = field(default_factory=Trail)
    time_left: TimeLeft = field(default_factory=TimeLeft)
    progress: Pickled | None = None  # A detached search's.
    uncollected: bool = False  # Whether its model is with the scheduler and nowhere else.

    def status(self, rows_since: int = 0) -> JobStatus:
        shown = replace(self.shown, state=self.job.public_state, nodes=self.job.nodes)
        if self.job.ended:
            return shown
        now = time.time()
        shown = replace(shown, rows=shown.rows + rows_since, seconds=now - shown.started)
        if shown.state == "waiting":
            return replace(shown, note="for free workers")
        left, facts = self.time_left.at(now), self.facts or RunFacts()
        if facts.options.get("epochs") == "auto" and shown.unit == "epoch":
            return shown  # It stops when it no longer improves.
        if left is not None and "time_limit" in facts.options:
            left = min(left, max(float(facts.options["time_limit"]) - shown.seconds, 0))
        return replace(shown, seconds_left=left)

    def note_progress(self, now: float, status: JobStatus) -> None:
        if not status.epoch or status.note:
            return
        self.time_left.note(now, status.progress)
        if status.unit == "epoch" and status.rows:
            self.trail.note(status.progress * status.epochs, status.metrics)

    def note_retry(self, loss: str | None) -> None:
        note = "changing its nodes" if loss is None else "recovering: " + loss.split("\n")[0]
        restarts = self.shown.restarts + (loss is not None)
        self.shown = replace(self.shown, restarts=restarts, note=note)
        self.rows_then, self.time_left = None, TimeLeft()

    def note_end(self, error: DtfError | None, note: str) -> None:
        text, half = str(error or ""), _ERROR_LENGTH // 2
        text = text if len(text) <= _ERROR_LENGTH else f"{text[:half]}\n…\n{text[-half:]}"
        seconds, self.progress = time.time() - self.shown.started, None
        self.shown = replace(self.shown, note=note, error=text, seconds=seconds)
