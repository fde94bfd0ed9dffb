"""Frozen snapshots of a cluster. The scheduler makes them and every view draws them."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dask.utils import format_bytes

from dtf_lab.common.formatting import format_duration, format_number

ClusterState = Literal["starting", "running", "recovering", "stopping", "stopped", "failed"]
NodeState = Literal["starting", "running", "unresponsive", "lost", "stopped"]
JobState = Literal["waiting", "running", "finished", "failed", "cancelled"]
FeedState = Literal["preparing", "streaming", "queued", "finished", "failed", "cancelled"]

JobKind = Literal["fit", "search", "prepare", "evaluate", "run"]

WORKER = "worker"
PS = "ps"
_MOST_FIGURES = 4
FOLDS = "folds"  # The mode of a fit whose members do the training.


class TimeSpent(NamedTuple):
    """How a worker's seconds were spent."""

    waiting: float = 0.0
    computing: float = 0.0
    exchanging: float = 0.0
    still: float = 0.0  # Idle between steps, as while the driver takes a checkpoint.

    def plus(self, other: TimeSpent, times: float = 1) -> TimeSpent:
        return TimeSpent(*(max(a + times * b, 0) for a, b in zip(self, other, strict=True)))


@dataclass(frozen=True)
class Owner:
    """The Dask client that began some work, and its Jupyter kernel if it has one."""

    client: str = ""
    kernel: str = ""

    def is_(self, other: Owner) -> bool:
        return self.kernel == other.kernel if self.kernel else self.client == other.client


@dataclass(frozen=True)
class NodeStatus:
    """One node. Rates and shares of time cover the last few seconds."""

    name: str
    job: str
    index: int
    state: NodeState = "starting"
    busy: bool = False
    host: str = ""
    port: int = 0
    pid: int = 0
    dask_worker: str = ""
    threads: int = 0
    gpus: tuple[str, ...] = ()
    queue_depth: int = 0
    queue_bytes: int = 0
    queue_capacity: int = 0
    rows: int = 0
    batches: int = 0
    rows_per_second: float = 0.0
    batches_per_second: float = 0.0
    wait_share: float = 0.0
    compute_share: float = 0.0
    cpu: float = 0.0
    memory: int = 0
    restarts: int = 0
    error: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    run: str = ""
    lookups_per_second: float = 0.0  # The rows of tables that a ps node is asked for.
    spent: TimeSpent = field(default_factory=TimeSpent)

    @property
    def label(self) -> str:
        """The state as the views show it: a running node is "busy" or "idle"."""
        if self.state != "running":
            return self.state
        return "busy" if self.busy else "idle"


@dataclass(frozen=True)
class JobStatus:
    """A call of `fit`, `search`, `prepare`, `evaluate` or `run`, at one moment."""

    id: str
    kind: JobKind
    state: JobState = "running"
    epoch: int = 0  # Counted from 1. A search counts its trials here, and a folded fit its folds.
    epochs: int = 0
    rows: int = 0  # The rows done in this epoch.
    epoch_rows: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    restarts: int = 0
    note: str = ""
    error: str = ""
    mode: str = ""
    name: str = ""
    search: str = ""  # For a trial or a fold, the id of the job that it belongs to.
    nodes: tuple[str, ...] = ()
    started: float = 0.0  # A Unix time.
    seconds: float = 0.0
    seconds_left: float | None = None
    owner: Owner = Owner()
    read_share: float = 0.0  # How far the present pass over the data has come, before training.
    kept_epoch: int = 0  # At the end, the epoch that the model's weights are from.
    at_most: bool = False  # Whether `epochs` is only a ceiling.
    least_progress: float = 0.0  # Its progress by its time limit, or by its trials or folds.
    why: str = ""  # Why it stopped early, if it did.
    steps: Mapping[str, float] = field(default_factory=dict)  # The seconds of each start-up step.
    spent: Mapping[str, TimeSpent] = field(default_factory=dict)  # By worker, in all epochs.
    pruned: bool = False  # Whether it is a trial that its search ended early.
    plan: str = ""  # Which mode and how many workers were chosen, why, and what would use more.

    @property
    def kernel(self) -> str:
        return self.owner.kernel

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def has_members(self) -> bool:
        """Whether other jobs do its training: the trials of a search, or the folds of a fit."""
        return self.kind == "search" or self.mode == FOLDS

    @property
    def unit(self) -> str:
        """The word for what `epoch` counts."""
        return "trial" if self.kind == "search" else "fold" if self.mode == FOLDS else "epoch"

    @property
    def times(self) -> str:
        return ", ".join(filter(None, [f"{format_duration(self.seconds)} elapsed", self.time_left]))

    @property
    def time_left(self) -> str:
        if self.seconds_left is None:
            return ""
        return f"{'up to ' if self.at_most else ''}{format_duration(self.seconds_left)} left"

    @property
    def epochs_done(self) -> float:
        within = min(self.rows / self.epoch_rows, 1.0) if self.epoch_rows else 0.0
        return self.epoch - 1 + within

    @property
    def place(self) -> str:
        """How far it has come, such as "3 of 10". A ceiling is never shown as the length."""
        if not self.epoch:
            return ""
        if self.has_members or not self.at_most:
            return f"{self.epoch} of {self.epochs}"
        return str(self.epoch) if self.ended else f"{self.epoch} of at most {self.epochs}"

    @property
    def figures(self) -> list[str]:
        """The metrics that fit on one line, as text, each followed by its validation value."""
        kinds = dict.fromkeys(name.removeprefix("val_") for name in self.metrics)
        names = [n for kind in kinds for n in (kind, f"val_{kind}") if n in self.metrics]
        return [f"{name} {format_number(self.metrics[name])}" for name in names[:_MOST_FIGURES]]

    @property
    def ending(self) -> str:
        """Why it stopped, and which weights it kept."""
        earlier = 0 < self.kept_epoch < self.epoch and not self.has_members
        kept = f"kept epoch {self.kept_epoch}" if earlier else ""
        return ", ".join(filter(None, [self.why, kept]))

    @property
    def progress(self) -> float:
        """The share of the job that is done, from 0 to 1."""
        if self.state == "finished":
            return 1.0
        if not self.epoch:
            return self.read_share
        return max(self.epochs_done / self.epochs, self.least_progress)

    def __str__(self) -> str:
        parts = [f"{self.kind} {self.state}"]
        if self.epoch:
            parts.append(f"{self.unit} {self.place}")
        parts += [self.ending, *self.figures]
        if self.restarts:
            parts.append(f"recovered {self.restarts}×")
        cause = self.error.strip().split("\n", 1)[0]
        parts += [self.times if self.started else "", self.note, cause]
        return (f"{self.name}: " if self.name else "") + " · ".join(filter(None, parts))


@dataclass(frozen=True)
class FeedStatus:
    """A named feed. It is `ready` once a consumer would get rows without waiting."""

    name: str
    state: FeedState
    ready: bool
    rows_queued: int
    rows_delivered: int
    consumers: int
    error: str = ""


@dataclass(frozen=True)
class StoreStatus:
    """The bytes of encoded rows that one host keeps."""

    host: str
    memory: int
    disk: int

    def __str__(self) -> str:
        memory, disk = format_bytes(self.memory), format_bytes(self.disk)
        return f"{self.host} holds {memory} of rows in memory and {disk} on disk"


@dataclass(frozen=True)
class Verdict:
    """What holds the job back, and what to try."""

    kind: Literal["idle", "input-bound", "compute-bound", "straggler", "exchange-bound", "stalled"]
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ClusterStatus:
    """The whole cluster at one moment."""

    id: str = ""
    state: ClusterState = "stopped"
    time: float = 0.0
    nodes: tuple[NodeStatus, ...] = ()
    job: JobStatus | None = None  # The newest running job, or else the last one.
    feeds: tuple[FeedStatus, ...] = ()
    verdict: Verdict = Verdict("idle", "No cluster is running.")
    error: str = ""
    jobs: tuple[JobStatus, ...] = ()  # The jobs that have not ended.
    uncollected: tuple[str, ...] = ()  # The ended detached runs whose models nobody has fetched.
    stores: tuple[StoreStatus, ...] = ()
    unsaved: tuple[str, ...] = ()  # The runs whose sharded tables exist only on this cluster.
    prepared: Mapping[str, Owner] = field(default_factory=dict)  # By name.
    queue_bytes: int = 0  # What each of a worker's queues may hold.

    @property
    def workers(self) -> tuple[NodeStatus, ...]:
        return tuple(node for node in self.nodes if node.job == WORKER)

    @property
    def rows_per_second(self) -> float:
        return sum(node.rows_per_second for node in self.nodes)

    @property
    def batches_per_second(self) -> float:
        return sum(node.batches_per_second for node in self.nodes)

    @property
    def counts(self) -> dict[str, int]:
        """The number of nodes under each job name."""
        return {node.job: node.index + 1 for node in self.nodes}

    def work_of_others(self, owner: Owner) -> list[str]:
        """Describe the work that a stop would end and that this owner did not begin."""
        jobs = (job for job in self.jobs if not (job.search or job.owner.is_(owner)))
        runs = [f"the run {job.name!r}" if job.name else f"a call of {job.kind}" for job in jobs]
        rows = (name for name, other in self.prepared.items() if not other.is_(owner))
        return runs + [f"the prepared rows {name!r}" for name in rows]

    @property
    def active(self) -> bool:
        return self.state not in ("stopped", "failed")


def kernel_id() -> str:
    """Return the Jupyter kernel's id, which survives a restart. Outside a kernel it is empty."""
    connection_file = re.search(r"kernel-([\w-]+)\.json", " ".join(sys.argv))
    return connection_file[1] if connection_file else ""
