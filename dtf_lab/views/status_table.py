"""A snapshot as a table, in plain text and in HTML. All text is escaped here."""

from __future__ import annotations

from html import escape

from dask.utils import format_bytes

from dtf_lab.protocol.status import ClusterStatus, JobStatus, NodeStatus, StoreStatus
from dtf_lab.views import time_bars

STATE_COLORS = {
    "starting": "#f2b134",
    "idle": "#8fb8de",
    "busy": "#2e9e6b",
    "unresponsive": "#e8772e",
    "lost": "#d1383d",
    "stopped": "#b0b0b0",
}
_JOBS_SHOWN, _HOSTS_SHOWN = 6, 8
_HEADINGS = (
    "node",
    "state",
    "run",
    "address",
    "queue",
    "rows/s",
    "CPU",
    "memory",
    "restarts",
    "error",
)


def shape(counts: dict[str, int]) -> str:
    return " ".join(f"{job}={count}" for job, count in counts.items())


def headline(status: ClusterStatus) -> str:
    rate = f" · {status.rows_per_second:,.0f} rows/s" if status.rows_per_second else ""
    counts = f" · {shape(status.counts)}" if status.nodes else ""
    return f"TensorFlow cluster {status.state}{counts}{rate}"


def stores(status: ClusterStatus) -> list[str]:
    """Return a line on what each host stores. Of many hosts, only the fullest are named."""
    fullest = sorted(status.stores, key=lambda one: -one.memory - one.disk)
    rest = fullest[_HOSTS_SHOWN:]
    memory, disk = sum(one.memory for one in rest), sum(one.disk for one in rest)
    others = StoreStatus(f"The rest of the cluster ({len(rest)} more)", memory, disk)
    return [f"{one}." for one in fullest[:_HOSTS_SHOWN] + ([others] if rest else [])]


def ended(work: list[str]) -> str:
    return f" That ended {', '.join(work)}, which this process did not start." if work else ""


def start_line(job: JobStatus) -> str:
    return f"Start: {time_bars.start_steps(job)}" if job.steps else ""


def notes(status: ClusterStatus) -> list[str]:
    """Return the lines that go under the headline."""
    lines = [status.error, *map(str, status.jobs[:_JOBS_SHOWN] or filter(None, [status.job]))]
    lines += (
        [f"The fit uses {status.job.plan}"]
        if status.jobs and status.job and status.job.plan
        else []
    )
    lines += [start_line(status.job)] if status.jobs and status.job else []
    lines += [
        f"feed {feed.name!r} {feed.state} · {feed.rows_queued:,} rows queued"
        + (f" · {feed.error}" if feed.error else "")
        for feed in status.feeds
        if feed.state not in ("finished", "cancelled")
    ]
    lines += stores(status)
    lines += [f"The tables of {name!r} exist only here. Save its model." for name in status.unsaved]
    lines += [f"The result of {name!r} waits to be collected." for name in status.uncollected]
    if status.verdict.kind != "idle":
        lines.append(status.verdict.text)
    return [line for line in lines if line]


def _cells(node: NodeStatus) -> list[str]:
    feeds = bool(node.queue_capacity)
    lookups = f"{node.lookups_per_second:,.0f} lookups" if node.lookups_per_second else ""
    return [
        node.name,
        node.label,
        node.run,
        f"{node.host}:{node.port}" if node.port else "",
        f"{node.queue_depth:,}" if feeds else "",
        f"{node.rows_per_second:,.0f}" if feeds or node.rows else lookups,
        f"{node.cpu:.0f}%",
        format_bytes(node.memory),
        str(node.restarts),
        node.error.split("\n", 1)[0],
    ]


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def as_text(status: ClusterStatus) -> str:
    rows = [list(_HEADINGS), *map(_cells, status.nodes)] if status.nodes else []
    return "\n".join([headline(status), *notes(status), *aligned(rows)])


def bar(share: float, width: str = "70px") -> str:
    return (
        f'<span style="display:inline-block;width:{width};height:8px;border-radius:4px;'
        'background:rgba(128,128,128,.25);overflow:hidden"><span style="display:block;'
        f'height:8px;width:{min(share, 1):.0%};background:#3b7dd8"></span></span>'
    )


def _html_row(node: NodeStatus) -> str:
    cells = [escape(cell) for cell in _cells(node)]
    cells[1] = f'<span style="color:{STATE_COLORS[node.label]}">●</span> {cells[1]}'
    if node.queue_capacity:
        cells[4] = f"{bar(node.queue_bytes / node.queue_capacity)} {cells[4]}"
    cells[-1] = f'<span title="{escape(node.error)}" style="white-space:normal">{cells[-1]}</span>'
    return row("td", cells)


def row(tag: str, cells: list[str]) -> str:
    style = "text-align:left;padding:2px 18px 2px 0;white-space:nowrap;line-height:1.6"
    return "<tr>" + "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell in cells) + "</tr>"


def node_table(status: ClusterStatus) -> str:
    if not status.nodes:
        return ""
    rows = row("th", list(_HEADINGS)) + "".join(map(_html_row, status.nodes))
    return f'<table style="margin:4px 0;font-variant-numeric:tabular-nums">{rows}</table>'


def as_html(status: ClusterStatus) -> str:
    lines = "".join(f"<div>{escape(line)}</div>" for line in notes(status))
    if status.job and status.job.state == "running" and (status.job.epochs or status.job.progress):
        lines += bar(status.job.progress, "100%")
    return (
        f'<div class="dtf-status" style="line-height:1.6"><b>{escape(headline(status))}</b>'
        f"{lines}{time_bars.as_html(status)}{node_table(status)}</div>"
    )


class ShownStatus(ClusterStatus):
    """A snapshot as users get it, which prints itself as a table."""

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)
