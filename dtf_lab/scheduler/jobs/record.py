"""What the views show of one job."""

from __future__ import annotations

import time
from dataclasses import dataclass, field, replace
from typing import Any

from dtf_lab.common.errors import DtfError
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import JobStatus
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
    paced_from: tuple[float, float] | None = None  # The time and the progress when work began.

    def status(self, rows_since: int = 0) -> JobStatus:
        shown = replace(self.shown, state=self.job.public_state, nodes=self.job.nodes)
        if self.job.ended:
            return shown
        now = time.time()
        shown = replace(shown, rows=shown.rows + rows_since, seconds=now - shown.started)
        if shown.state == "waiting":
            return replace(shown, note="for free workers")
        if self.paced_from and (gained := shown.progress - self.paced_from[1]) > 0:
            pace = (now - self.paced_from[0]) / gained
            return replace(shown, seconds_left=pace * max(1 - shown.progress, 0))
        return shown

    def note_retry(self, loss: str | None) -> None:
        note = "changing its nodes" if loss is None else "recovering: " + loss.split("\n")[0]
        restarts = self.shown.restarts + (loss is not None)
        self.shown = replace(self.shown, restarts=restarts, note=note)
        self.rows_then = self.paced_from = None

    def note_end(self, error: DtfError | None, note: str) -> None:
        text, half = str(error or ""), _ERROR_LENGTH // 2
        text = text if len(text) <= _ERROR_LENGTH else f"{text[:half]}\n…\n{text[-half:]}"
        seconds = time.time() - self.shown.started
        self.shown = replace(self.shown, note=note, error=text, seconds=seconds)
