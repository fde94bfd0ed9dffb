"""The messages that a driver sends to its nodes for `fit` and `evaluate`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import Name
from dtf_lab.networks.state import (
    Division,
    NodeInfo,
    Patch,
    PipelineSetup,
    Round,
    RoundResult,
    Scored,
    StepFacts,
    Tally,
    TrainerSetup,
)
from dtf_lab.networks.training.sharding import ShardPlan
from dtf_lab.protocol.messages import Step

if TYPE_CHECKING:  # It imports TensorFlow, which a client that only sends these may not need yet.
    from dtf_lab.networks.copying.blueprint import Blueprint


class TraceStep(Step[StepFacts]):
    """Build the model and trace its step, so that the driver can finish its plan."""

    setup: TrainerSetup


class OpenTrainer(Step[NodeInfo]):
    """Join an attempt. A worker that has not traced the step does so first."""

    setup: TrainerSetup


class WarmUp(Step[None]):
    """Run the step once on a worker that is about to join, so that it delays no other worker."""


class PlanShards(Step[ShardPlan]):
    pass


class OpenServer(Step[NodeInfo]):
    plan: ShardPlan


class Connect(Step[None]):
    places: dict[str, NodeInfo]


class InitialState(Step[dict[str, NDArray[Any] | tuple[Any, ...]]]):
    """Return the state as built. Zeros come as a shape and type, and `left_out` as `AS_BUILT`."""

    left_out: tuple[str, ...]


class DescribeNetwork(Step[dict[str, Any]]):
    """Return the configs from which a checkpoint can build the network without its code."""


class ShareState(Step[None]):
    """Copy the state of the worker `source` to the `blank` ones. All workers take part."""

    source: str
    blank: list[str]
    left_out: tuple[str, ...]


class Load(Step[None]):
    patches: list[Patch]


class TryDividing(Step[Division | None]):
    """Try the step on the next batch and on its parts. The reply is None if no batch is left."""

    feed: str
    epoch: int


class Train(Step[RoundResult]):
    """Load the patches, and train for one round."""

    round_: Round
    patches: list[Patch]


class Export(Step[list[Patch]]):
    """Return all that may have changed on a ps node since the last export."""


class Results(Step[tuple[dict[str, Any], dict[str, Any]]]):
    """Compute the training metrics and the validation metrics from all workers' tallies."""

    tally: Tally
    scored: Tally | None


class Score(Step[Scored]):
    """Score a feed's batches up to the end of a pass, or else so many `steps`.

    The worker `first` goes on from the `tally`, and all others from nothing.
    """

    feed: str
    encoding: Encoding
    tally: Tally
    first: str
    steps: int | None


class Validate(Step[Scored]):
    """Score within a fit. The patches are loaded for this call only."""

    score: Score
    patches: list[Patch]


class OpenScorer(Step[None]):
    blueprint: Blueprint
    encoding: Encoding
    keeps_writes: bool  # Whether what a step writes to the model holds for the next.


class Permute(Step[tuple[int, dict[Name, list[float]]]]):
    """Shuffle each column in turn. Return the rows tried, and each column's rises in the loss."""

    feed: str


class ScoreResults(Step[dict[str, Any]]):
    tally: Tally


class OpenPipeline(Step[NodeInfo]):
    """Make a queue for a pipeline's batches. The reply has its port for their parts."""

    feed: str
    setup: PipelineSetup


class ConnectPipeline(Step[None]):
    feed: str
    places: dict[str, NodeInfo]
