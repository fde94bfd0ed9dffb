"""Lay the charts out in a Bokeh document, and keep them current."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from bokeh.layouts import column, row

from dtf_lab.dashboard import series
from dtf_lab.dashboard.charts import SECONDS_SHOWN, Lines, Nodes, Queues, States, Summary
from dtf_lab.plugins.scheduler import Controller

_REFRESH_MILLISECONDS = 1000


def _per_worker(name: str, title: str, field: str, total: bool) -> Callable[[], Lines]:
    return partial(Lines, name, title, partial(series.per_worker, field=field, total=total), True)


CHARTS: dict[str, Callable[[], Any]] = {
    "progress": Summary,
    "rows": _per_worker("rows", "Rows per second", "rows_per_second", True),
    "batches": _per_worker("batches", "Batches per second", "batches_per_second", True),
    "loss": partial(Lines, "loss", "Loss", partial(series.metrics, losses=True), False),
    "metrics": partial(Lines, "metrics", "Metrics", partial(series.metrics, losses=False), False),
    "queues": Queues,
    "queue-history": _per_worker("depth", "Queue depth in batches", "queue_depth", False),
    "states": States,
    "nodes": Nodes,
}
_ROWS = [["rows", "batches", "loss", "metrics"], ["queues", "queue-history", "states"]]


def fill(doc: Any, controller: Controller, names: list[str], whole: bool) -> None:
    charts = {name: CHARTS[name]() for name in names}
    doc.title = "Dask: TensorFlow"
    root, details = charts[names[0]].root, []
    if whole:
        details = [
            row([charts[n].root for n in names], sizing_mode="stretch_both") for names in _ROWS
        ]
        details.append(charts["nodes"].root)
        root = column(charts["progress"].root, *details, sizing_mode="stretch_both")

    def update() -> None:
        history = controller.recent(SECONDS_SHOWN)
        for chart in charts.values():
            chart.update(history)
        for part in details:
            part.visible = bool(history[-1].nodes)

    update()
    doc.add_root(root)
    doc.add_periodic_callback(update, _REFRESH_MILLISECONDS)
