"""Messages to a Dask worker's agent, and through it to its nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtf_lab.common.pickling import Pickled
from dtf_lab.protocol.messages import Attempt, Step, T, ToAgent, ToNode
from dtf_lab.protocol.records import Beat, Host, NodeReport, NodeSpec, Parcel


class Describe(ToAgent[Host]):
    interface: str | None


class Spawn(ToAgent[tuple[int, int, int]]):
    """Start a node in place of any by that name. Answered with its pid, port and spare port."""

    spec: NodeSpec
    has_gpus: bool


class KeepOnly(ToAgent[None]):
    """End the nodes that have been given up and started elsewhere."""

    lives: list[str]


class Dismiss(ToAgent[None]):
    name: str


class CallNode(ToAgent[T]):
    name: str
    message: ToNode[T]


class CallAndReport(ToAgent[tuple[T, NodeReport]]):
    """For the messages that a node answers with a result and a beat."""

    name: str
    message: ToNode[tuple[T, Beat]]


class RelayStep(ToAgent[tuple[Pickled | Parcel, NodeReport]]):
    """As `CallAndReport` of a `DoStep`. A large answer waits to be collected."""

    name: str
    attempt: Attempt
    pickled: Pickled | Parcel
    host: str
    spares: dict[str, str]


class Identify(ToAgent[str]):
    """Answered with the Dask worker's address."""


class Deliver(ToAgent[None]):
    """Hold a parcel for so many steps, or until the attempt ends."""

    attempt: Attempt
    parcel: str
    pickled: Pickled
    steps: int


class Collect(ToAgent[Pickled]):
    parcel: str


class ReadLog(ToAgent[tuple[list[str], int]]):
    name: str
    seen: int


class LegacyInstall(ToAgent[None]):
    tf_spec: dict[str, list[str]]
    dask_spec: dict[str, list[str]]


class LegacyPut(ToAgent[None]):
    pickled: bytes


class Heartbeat(ToAgent[None]):
    beat: Beat


class Reserve(ToNode[tuple[int, int]]):
    """Hold a port for the server and a spare one, until all nodes know each other's."""

    spec: NodeSpec
    security: Any = None  # Dask's, on a cluster with TLS.


class Serve(ToNode[bool]):
    """Start the server, unless it is to stay `shut`. Answered with whether it is confined."""

    tf_spec: dict[str, list[str]]
    shut: bool = False


class Pause(ToNode[None]):
    """End the present round of training, or else the next, after one more step."""

    attempt: Attempt


class Listen(ToNode[int]):
    """Open or close a port that admits nobody, for others to `Reach`. Answered with the port."""

    wanted: bool


class Reach(ToNode[None]):
    name: str
    host: str
    port: int


class DoStep(ToNode[tuple[Pickled, Beat]]):
    """`spares` are the addresses for the second servers that TensorFlow's strategies start.

    `host` is where the job's other nodes can reach this one.
    """

    attempt: Attempt
    pickled: Pickled
    host: str
    spares: dict[str, str]


class End(ToNode[tuple[tuple[bool, bool], Beat]]):
    """Answered with whether code is stuck, and whether a strategy has spent the process.

    A node that `stays` for the next attempt keeps its model.
    """

    ending: Attempt
    stays: bool = False


class RunFunction(Step[Any]):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class RunCell(Step[None]):
    source: str
