"""Messages to a Dask worker's agent, and through it to its nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtf_lab.common.pickling import Pickled
from dtf_lab.protocol.messages import Attempt, Step, T, ToAgent, ToNode
from dtf_lab.protocol.records import Host, NodeReport, NodeSpec, NodeTotals, PayloadRef


class Describe(ToAgent[Host]):
    interface: str | None


class Spawn(ToAgent[tuple[int, int, int]]):
    """Start a node in place of any by that name. The reply is its pid, port and spare port."""

    spec: NodeSpec
    has_gpus: bool


class KeepOnly(ToAgent[None]):
    """End every node process but these. The others have been replaced elsewhere."""

    incarnations: list[str]


class Dismiss(ToAgent[None]):
    name: str


class CallNode(ToAgent[T]):
    name: str
    message: ToNode[T]


class CallAndReport(ToAgent[tuple[T, NodeReport]]):
    """Pass a message to a node. The reply is its result and a fresh report on the node."""

    name: str
    message: ToNode[tuple[T, NodeTotals]]


class RelayStep(ToAgent[tuple[Pickled | PayloadRef, NodeReport]]):
    """Have a node do a step, and report on the node. A large result waits for `Collect`."""

    name: str
    attempt: Attempt
    pickled: Pickled | PayloadRef
    host: str
    spares: dict[str, str]


class Identify(ToAgent[str]):
    """Ask for the Dask worker's address."""


class Deliver(ToAgent[None]):
    """Hold a large pickle until so many steps have used it, or the attempt ends."""

    attempt: Attempt
    payload: str
    pickled: Pickled
    steps: int


class Collect(ToAgent[Pickled]):
    payload: str


class ReadLog(ToAgent[tuple[list[str], int]]):
    name: str
    seen: int


class InstallQueue(ToAgent[None]):
    tf_spec: dict[str, list[str]]
    dask_spec: dict[str, list[str]]


class PutInQueue(ToAgent[None]):
    pickled: bytes


class Heartbeat(ToAgent[None]):
    beat: NodeTotals


class Reserve(ToNode[tuple[int, int]]):
    """Hold a port for the server and a spare one, until all nodes know each other's."""

    spec: NodeSpec
    security: Any = None  # Dask's, on a cluster with TLS.


class Serve(ToNode[bool]):
    """Start TensorFlow's server. The reply says whether it is confined to one interface."""

    tf_spec: dict[str, list[str]]
    disabled: bool = False  # If true, only hold the port and start no server.


class Pause(ToNode[None]):
    """End the present round of training, or else the next, after one more step."""

    attempt: Attempt


class PutBatches(ToNode[None]):
    """Queue a pipeline's next batches. The reply comes when there is room for more."""

    attempt: Attempt
    feed: str
    pickled: Pickled


class Listen(ToNode[int]):
    """Open or close a port that admits nobody, for others to `Reach`. The reply is the port."""

    wanted: bool


class Reach(ToNode[None]):
    name: str
    host: str
    port: int


class DoStep(ToNode[tuple[Pickled, NodeTotals]]):
    """Do one step of a job."""

    attempt: Attempt
    pickled: Pickled
    host: str  # Where the job's other nodes can reach this one.
    spares: dict[str, str]  # Addresses for the second servers that TensorFlow's strategies start.


class End(ToNode[tuple[tuple[bool, bool], NodeTotals]]):
    """End an attempt. The reply says whether code is stuck, and whether a strategy was used."""

    ending: Attempt
    stays: bool = False  # Whether the node keeps its model for the next attempt.


class RunFunction(Step[Any]):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class RunCell(Step[None]):
    source: str
