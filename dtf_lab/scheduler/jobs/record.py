"""What the views show of one job."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dtf_lab.common.errors import DtfError
from dtf_lab.common.pickling import Pickled
from dtf_lab.protocol.runs import PRUNED, RunFacts
from dtf_lab.protocol.status import JobStatus, TimeSpent
from dtf_lab.protocol.to_scheduler import UpdateJob
from dtf_lab.scheduler.jobs.progress import TimeLeftEstimator, WithinEpochCurve, WorkerTimes
from dtf_lab.scheduler.jobs.state_machine import ScheduledJob

_ERROR_LENGTH = 4000


@dataclass
class JobRecord:
    job: ScheduledJob
    shown: JobStatus
    cluster: str
    facts: RunFacts | None = None
    blockage: str = ""  # What keeps Dask from computing its rows.
    rows_at_update: int | None = None  # Its nodes' count of rows at the driver's last report.
    history: dict[int, dict[str, Any]] = field(default_factory=dict)
    curve: WithinEpochCurve = field(default_factory=WithinEpochCurve)
    time_left: TimeLeftEstimator = field(default_factory=TimeLeftEstimator)
    worker_times: WorkerTimes = field(default_factory=WorkerTimes)
    activity: str = ""  # What it is doing other than training, such as "building the model".
    step: tuple[str, float] = ("", 0.0)  # The start-up step that is being timed, and its start.
    progress: Pickled | None = None  # What another driver needs to go on with a detached search.
    uncollected: bool = False  # Whether its model is with the scheduler and nowhere else.

    @property
    def stops_early(self) -> bool:
        return bool(self.facts and self.facts.stops_early)

    @property
    def time_limit(self) -> float | None:
        return self.facts.time_limit if self.facts else None

    def status(self, rows_since: int = 0, members: Sequence[JobStatus] = ()) -> JobStatus:
        """Return the job's status now. `members` are the statuses of its trials or folds."""
        spent = dict(self.worker_times.spent)
        for name, more in (pair for member in members for pair in member.spent.items()):
            spent[name] = spent.get(name, TimeSpent()).plus(more)
        shown = replace(self.shown, state=self.job.public_state, nodes=self.job.nodes, spent=spent)
        if self.stops_early or self.time_limit is not None:
            shown = replace(shown, at_most=True)
        if self.job.ended:
            return shown
        now = time.time()
        shown = replace(
            shown, rows=shown.rows + rows_since, seconds=now - shown.started, steps=self._steps(now)
        )
        if shown.state == "waiting":
            return replace(shown, note="for free workers")
        done = sum(1 if one.ended else one.progress for one in members if one.epoch or one.ended)
        least, left = min(done / max(shown.epochs, 1), 1), self.time_left.at(now)
        if self.stops_early and not shown.has_members:
            left = None
        if limit := self.time_limit:
            least = min(max(least, shown.seconds / limit), 1)
            left = max(min(limit - shown.seconds, limit if left is None else left), 0)
        return replace(shown, seconds_left=left, least_progress=least)

    def _steps(self, now: float) -> dict[str, float]:
        (name, since), steps = self.step, dict(self.shown.steps)
        if name:
            steps[name] = steps.get(name, 0) + now - since
        return steps

    def update(self, change: UpdateJob) -> None:
        """Apply a driver's report. Until the first epoch, each activity is timed as a step."""
        now, old = time.time(), self.shown
        note = old.note
        if change.note is not None:
            self.activity = change.note
            note = ": ".join(filter(None, [change.note, change.detail]))
        self.shown = replace(
            old,
            note=note,
            epoch=change.epoch or old.epoch,
            epochs=change.epochs or old.epochs,
            rows=old.rows if change.rows is None else change.rows,
            epoch_rows=change.epoch_rows or old.epoch_rows,
            metrics=old.metrics if change.metrics is None else change.metrics,
            mode=change.mode or old.mode,
            plan=change.plan or old.plan,
            read_share=change.read_share,
            kept_epoch=change.kept_epoch,
            why=change.why or old.why,
            at_most=old.at_most or bool(change.why),
            steps=self._steps(now),
        )
        starting = not self.shown.epoch or self.shown.has_members
        self.step = self.activity if starting else "", now

    def note_progress(self, now: float, status: JobStatus, live: Mapping[str, float]) -> None:
        """Sample the job's progress. `live` has the metrics of the last few seconds."""
        if not status.epoch or status.note:
            return
        self.time_left.note(now, status.progress)
        if not status.has_members and status.rows:
            self.curve.note(status.epochs_done, live)

    def note_retry(self, loss: str | None) -> None:
        self.activity = "changing its nodes" if loss is None else "recovering"
        note = self.activity if loss is None else "recovering: " + loss.split("\n")[0]
        restarts = self.shown.restarts + (loss is not None)
        self.shown = replace(self.shown, restarts=restarts, note=note)
        self.rows_at_update, self.time_left = None, TimeLeftEstimator()

    def note_end(self, error: DtfError | None, pruned: bool) -> None:
        text, half = str(error or ""), _ERROR_LENGTH // 2
        text = text if len(text) <= _ERROR_LENGTH else f"{text[:half]}\n…\n{text[-half:]}"
        seconds, self.progress = time.time() - self.shown.started, None
        note = PRUNED if pruned else ""
        self.shown = replace(self.shown, note=note, pruned=pruned, error=text, seconds=seconds)
