"""The progress bar of a blocking `fit`: a widget in a notebook, text in a terminal."""

from __future__ import annotations

from collections.abc import Callable

from dtf_lab.protocol import settings
from dtf_lab.protocol.status import ClusterStatus


class Progress:
    def __init__(self, status: Callable[[], ClusterStatus], wanted: bool = True) -> None:
        from tqdm.auto import tqdm

        self._status = status
        self._rate = ""
        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        shown = wanted and settings.flag("progress")
        self._bar = tqdm(total=1000, desc="preparing", bar_format=layout, disable=not shown)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.update()
        self._bar.close()

    def update(self) -> None:
        if self._bar.disable or (job := (status := self._status()).job) is None:
            return
        if status.rows_per_second:
            self._rate = f"{status.rows_per_second:,.0f} rows/s"
        figures = [f"{name} {value:.4g}" for name, value in job.metrics.items()]
        # tqdm shows these in an HTML widget, and escapes them itself.
        title = f"epoch {job.epoch}/{job.epochs}" if job.epoch else job.note or "preparing"
        self._bar.set_description_str(title, refresh=False)
        self._bar.set_postfix_str(", ".join(filter(None, [self._rate, *figures])), refresh=False)
        self._bar.n = round(1000 * job.progress)
        self._bar.refresh()
