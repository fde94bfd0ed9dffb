"""Records that pass between the scheduler, the Dask workers and the nodes."""

from __future__ import annotations

from dataclasses import dataclass, field

from dtf_lab.data.encoding import Encoding
from dtf_lab.protocol.settings import ClusterSettings


@dataclass(frozen=True)
class Host:
    """What a Dask worker says about its machine."""

    dask_worker: str
    ip: str
    cores: int
    memory: int
    gpus: tuple[str, ...] = ()


@dataclass(frozen=True)
class NodeSpec:
    """`life` tells a node's process from those that went by the same name before."""

    job: str
    index: int
    life: str
    host: str
    port: int
    threads: int
    gpus: tuple[str, ...]
    settings: ClusterSettings

    @property
    def name(self) -> str:
        return f"{self.job}/{self.index}"


@dataclass(frozen=True)
class Beat:
    """A node's running totals. The three durations are seconds spent in that phase."""

    time: float = 0.0
    busy: bool = False
    rows: int = 0
    batches: int = 0
    waiting: float = 0.0
    computing: float = 0.0
    exchanging: float = 0.0
    held_rows: int = 0
    held_bytes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeReport:
    """What a Dask worker says about one of its nodes, on each heartbeat."""

    life: str = ""
    time: float = 0.0
    silent: bool = False
    busy: bool = False
    rows: int = 0
    batches: int = 0
    rows_per_second: float = 0.0
    batches_per_second: float = 0.0
    wait_share: float = 0.0
    compute_share: float = 0.0
    held_rows: int = 0
    held_items: int = 0
    held_bytes: int = 0
    cpu: float = 0.0
    memory: int = 0
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """What a consumer must know to turn a feed's blocks into batches."""

    feed: str
    encoding: Encoding
    batch_size: int


@dataclass(frozen=True)
class Page:
    """Where the dashboard page is served, or else why it is not."""

    port: int = 0
    path: str = ""
    problem: str = ""
