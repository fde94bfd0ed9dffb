"""The progress of a blocking `fit` or `search`: a widget, a bar of text, or a line an epoch."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from dtf_lab.common.options import settings
from dtf_lab.protocol.runs import RunStatus, numbers_in
from dtf_lab.protocol.status import FOLDS, ClusterStatus


def log_texts(logs: Mapping[str, Any]) -> list[str]:
    """Format the logs that are single numbers, as Keras does."""
    return [
        f"{name}: {value:.4f}" if abs(value) > 1e-3 else f"{name}: {value:.4e}"
        for name, value in numbers_in(logs).items()
    ]


class EpochLines:
    """Prints a line for each epoch. It reads the run's history, so training never waits for it.

    Args:
        history: Gives the logs of all the run's epochs, at a higher cost than `status`.
        initial_epoch: The number of the epoch before the first.
    """

    def __init__(
        self, status: Callable[[], RunStatus], history: Callable[[], list[Any]], initial_epoch: int
    ) -> None:
        self._status, self._history, self._initial = status, history, initial_epoch
        self._printed, self._since = 0, time.monotonic()

    def __enter__(self) -> EpochLines:
        return self

    def __exit__(self, *_: object) -> None:
        self.update()

    def update(self) -> None:
        status, now = self._status(), time.monotonic()
        logs = status.history
        if not (new := range(self._printed + 1, max(logs, default=0) + 1)):
            return
        if not all(epoch in logs for epoch in new):  # The scheduler thins out a long history.
            logs = dict(enumerate(self._history(), 1)) | logs
        # Epochs that ended between two looks share the time.
        seconds, self._since, self._printed = (now - self._since) / len(new), now, new[-1]
        is_open = status.facts.stops_early or status.job.mode == FOLDS or not status.job.epochs
        total = "" if is_open else f"/{self._initial + status.job.epochs}"
        for epoch in new:
            title = f"Epoch {self._initial + epoch}{total}"
            print(title, f"{seconds:.0f}s", *log_texts(logs.get(epoch, {})), sep=" - ", flush=True)


class Progress:
    def __init__(self, status: Callable[[], ClusterStatus], job: str, wanted: bool) -> None:
        from tqdm import notebook
        from tqdm.auto import tqdm

        self._status, self._job, self._rate = status, job, ""
        # tqdm would put a comma before a postfix, so the figures stand in the unit's place.
        layout = "{desc}: {percentage:3.0f}%|{bar}| {unit}"
        shown = wanted and settings.flag("progress")
        widget = {"display": False} if issubclass(tqdm, notebook.tqdm) else {}
        bar: Any = tqdm
        self._bar = bar(
            total=1000, desc="preparing", bar_format=layout, unit="", disable=not shown, **widget
        )
        if container := getattr(self._bar, "container", None):
            from IPython.display import display

            self._shown = display(container, display_id=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self.update()
        self._bar.close()
        # A saved notebook cannot show a widget, so the bar is replaced by its last text.
        if container := getattr(self._bar, "container", None):
            self._shown.update({"text/plain": f"{self._bar.desc} · {self._bar.unit}"}, raw=True)
            container.close()

    def update(self) -> None:
        if self._bar.disable:
            return
        status = self._status()
        job = next((j for j in (*status.jobs, status.job) if j and j.id == self._job), None)
        if job is None:
            return
        held = {name for j in status.jobs if self._job in (j.id, j.search) for name in j.nodes}
        if rate := sum(node.rows_per_second for node in status.nodes if node.name in held):
            self._rate = f"{rate:,.0f} rows/s"
        title = f"{job.unit} {job.place}"
        title = title if job.epoch else job.note or "preparing"
        # tqdm shows these in an HTML widget, and escapes them itself.
        self._bar.set_description_str(
            f"waiting {job.note}" if job.state == "waiting" else title, refresh=False
        )
        stalled = status.verdict.kind == "stalled" and not job.ended
        figures = [status.verdict.text] if stalled else [self._rate, *job.figures]
        self._bar.unit = ", ".join(filter(None, [job.times, job.ending, *figures]))
        self._bar.n = round(1000 * job.progress)
        self._bar.refresh()
