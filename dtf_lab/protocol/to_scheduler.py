"""Messages to the scheduler about the cluster and its jobs. Those about feeds are in `data`."""

from __future__ import annotations

from typing import Any

from dtf_lab.common.errors import DtfError
from dtf_lab.common.options.settings import ClusterSettings
from dtf_lab.common.pickling import Pickled
from dtf_lab.protocol.messages import Attempt, T, ToAgent, ToNode, ToScheduler
from dtf_lab.protocol.records import Allocation, NodeRequest, PageLocation, PayloadRef
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import ClusterStatus, Owner


class Status(ToScheduler[ClusterStatus]):
    """Ask for a snapshot of the cluster."""


class Recent(ToScheduler[list[ClusterStatus]]):
    """Ask for a snapshot of each of the last seconds, followed by a fresh one."""

    seconds: int


class DashboardPage(ToScheduler[PageLocation]):
    """Ask where the dashboard page is served."""


class StartCluster(ToScheduler[tuple[str, list[str]]]):
    """Start the nodes. The reply is the cluster's id, and warnings for the user."""

    jobs: dict[str, int]
    settings: ClusterSettings
    exclusive: bool
    agent: bytes  # The pickled plugin for the Dask workers.


class IdleGpus(ToScheduler[list[str]]):
    """Ask for a warning about each host that has GPUs which no fit will use."""


class StopCluster(ToScheduler[None]):
    """Stop the nodes. Unless `discard` is set, unsaved tables first move to the scheduler."""

    cluster: str
    discard: bool = False


class RestartCluster(ToScheduler[None]):
    cluster: str


class Settled(ToScheduler[None]):
    """Wait until no node is being started."""

    cluster: str


class CancelAll(ToScheduler[int]):
    """Cancel every job and feed. The reply is how many there were."""


class Logs(ToScheduler[dict[str, tuple[list[str], int]]]):
    """Ask for the nodes' new lines of output, and for how many each has printed in all."""

    seen: dict[str, int]  # By node, how many lines the caller has already.


class PickWorker(ToScheduler[tuple[str, str]]):
    """Choose a worker by turns, an idle one if possible. The reply is it and its Dask worker."""

    turn: int
    cluster: str = ""


class CallWorker(ToScheduler[T]):
    cluster: str
    turn: int
    message: ToNode[T]


class InstallQueues(ToScheduler[None]):
    tf_spec: dict[str, list[str]]
    dask_spec: dict[str, list[str]]


class WarnOnce(ToScheduler[None]):
    """Warn the clients from a Dask task. Of warnings with one `key`, only the first is shown."""

    key: str
    text: str


class NodeExited(ToScheduler[None]):
    incarnation: str
    cause: str


class BeginJob(ToScheduler[str]):
    """Ask for nodes. A job with `facts` is a run, and the reply is then its name."""

    attempt: Attempt
    cluster: str
    owner: Owner
    request: NodeRequest
    facts: RunFacts | None = None


class CancelJob(ToScheduler[bool]):
    """Cancel a job. The reply says whether it was still open."""

    job: str


class Scale(ToScheduler[None]):
    cluster: str
    jobs: dict[str, Any]


class Adapt(ToScheduler[None]):
    cluster: str
    minimum: int
    maximum: int


class Leaving(ToScheduler[None]):
    """Announce that a Dask worker is closing, and wait until its nodes' work is safe."""

    dask_worker: str


class OpenServers(ToScheduler[list[str]]):
    """Start TensorFlow's servers with each other's addresses. The reply is any warnings."""

    cluster: str


class AwaitNodes(ToScheduler[Allocation]):
    """Wait until the job has its nodes and they are all up."""

    attempt: Attempt


class FindHomes(ToScheduler[dict[str, str]]):
    """Ask for each node's Dask worker."""


class Perform(ToScheduler[list[Pickled | PayloadRef]]):
    """Have the named nodes do a pickled step."""

    attempt: Attempt
    names: list[str]
    pickled: Pickled | PayloadRef
    own_code: bool = False  # Whether the step is a function of the user's.


class CallAgent(ToScheduler[T]):
    """Pass a message to a Dask worker, for a client that cannot reach it directly."""

    dask_worker: str
    message: ToAgent[T]


class Fail(ToScheduler[None]):
    """Report an error that came up on a node outside any step."""

    attempt: Attempt
    error: DtfError


class UpdateJob(ToScheduler[bool]):
    """Report a job's progress. The reply says whether it should move to other nodes."""

    attempt: Attempt
    note: str | None = None
    epoch: int | None = None
    epochs: int | None = None
    rows: int | None = None
    epoch_rows: int | None = None
    metrics: dict[str, float] | None = None
    mode: str | None = None
    read_share: float = 0.0
    kept_epoch: int = 0
    why: str = ""
    detail: str = ""  # It is shown after the `note`, which names the activity.
    plan: str = ""


class ReserveNewNodes(ToScheduler[Allocation | None]):
    """Reserve the nodes that a fit is to gain. The reply is all its nodes, or None if no more."""

    attempt: Attempt


class PauseJob(ToScheduler[None]):
    """End the fit's present round of training."""

    attempt: Attempt


class RetryJob(ToScheduler[None]):
    """End an attempt and clear it from the nodes. `AwaitNodes` begins the next."""

    attempt: Attempt
    loss: str | None  # What was lost, or None for a planned change of nodes.
    groups: tuple[str, ...] = ()  # Further job names whose nodes the job needs from now on.
    workers: int = 0  # If not 0, how many workers it is to have.


class LoseAttempt(ToScheduler[None]):
    """Interrupt an attempt whose driver cannot reach one of its nodes."""

    attempt: Attempt
    loss: str


class AwaitEnd(ToScheduler[DtfError | None]):
    """Wait some seconds for a job to end. The reply is what ended it, or else None."""

    job: str


class FinishJob(ToScheduler[None]):
    """Report that a job's driver has finished. A driver that has been replaced is ignored."""

    job: str
    error: DtfError | None
    pruned: bool = False
    driver: int | None = None  # The attempt at which a detached driver took over.
