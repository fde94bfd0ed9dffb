"""`Model`, the interface behind which every kind of model plans, builds and predicts.

A `Model` is a small frozen record of choices. The Keras model that it builds is called its network.
Importing this does not load TensorFlow.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.spec import Arrays, Encoding
from dtf_lab.data.feed.splits import USUAL_SHARE, Holdout
from dtf_lab.data.options import DataNeeds, FeedOptions, Name, Transform
from dtf_lab.data.sources.base import Source

if TYPE_CHECKING:
    from dtf_lab.networks.copying.blueprint import Blueprint
    from dtf_lab.networks.export.raw_inputs import Serving


@dataclass(frozen=True)
class DataFacts:
    """What planning needs to know of the training data. A count is 0 until it is known."""

    is_dataset: bool = False  # Whether it yields whole batches, as tf.data and PyDatasets do.
    rows: int = 0  # In an epoch.
    row_bytes: int = 0
    batches: int = 0  # A dataset's, in an epoch.
    batch_rows: int = 0  # A dataset's.
    is_arrays: bool = False  # Whether it is arrays, for which Keras has defaults, and not a table.
    has_costly_maps: bool = False  # Whether the workers would share a dataset's maps.
    returning: float = 1.0  # The share of a continued model's ids and categories that it has.


@dataclass(frozen=True)
class Pace:
    """How a built-in model is best trained. The planner turns it into a schedule."""

    batch_rows: int  # The rows behind an update.
    most_steps: int
    scores: tuple[str, ...] = ()  # The first of these that the model reports picks the best epoch.
    averaged_steps: int = 0  # The weights are averaged over about so many updates.
    most_epochs: int = 200
    gain: float = 0.001  # The share by which the score must improve to count as better.
    batch_per_worker: bool = False  # Whether a fit starts with `batch_rows` for each worker.
    maximize: bool = False  # Whether a higher score is better.


@dataclass(frozen=True)
class ModelFacts:
    """What planning needs to know of a model. One with no `pace` is trained as Keras would."""

    needs: DataNeeds = field(default_factory=DataNeeds)
    pace: Pace | None = None
    held_share: float = USUAL_SHARE  # What epochs="auto" holds out of a table of middling size.
    plain_loss: bool = False  # Whether the reported loss leaves out the regularization.
    arguments: Mapping[str, str] = field(default_factory=dict)  # Compared when a fit resumes.
    network_version: int = 0  # That of a built-in network, which checkpoints then store.
    maximized: tuple[str, ...] = ()  # Scores that should rise, and that are no Keras metrics.
    row_layout: tuple[Any, ...] = ()  # Models can share rows that `prepare` made if this is equal.


@dataclass(frozen=True)
class FitSize:
    """The figures of a plan on which a network depends."""

    data: DataFacts
    batch_rows: int  # The rows behind an update.
    updates: int | None  # In the whole fit, or None if the optimizer is not to lower the rate.


@dataclass(frozen=True)
class TrainingTables:
    """The data of a fit, as the user gave it or as `Model.prepare` has rearranged it."""

    training: Source
    validation: Source | None
    options: FeedOptions  # As the user gave them.
    holdout: Holdout
    found: Any = None  # What `prepare` found in the data, for `with_statistics`.
    altered: tuple[Name, ...] | None = None  # Of rearranged data, the columns a transform changed.
    samples: Any = None  # Rows whose predictions the trained model shows.


@dataclass(frozen=True)
class EncodedRows:
    """A fit's encoded rows. Each call of `training` or `held_out` reads them, block by block."""

    encoding: Encoding
    found: Any
    training: Callable[[], Iterator[Arrays]]
    held_out: Callable[[], Iterator[Arrays]]


class Validator:
    """A model's own use of the held-out rows. Its methods get a function that gives the network."""

    baselines: Mapping[str, float] = {}  # The scores of a simple guess.

    def scores(self, network: Callable[[], Any]) -> dict[str, float]:
        """Return the scores that cannot be computed batch by batch. It runs after each epoch."""
        return {}

    def calibrate(self, network: Callable[[], Any]) -> Sequence[tuple[Any, Any]]:
        """Return variables of the trained network, each with the value that it should end with."""
        return ()


@dataclass(frozen=True)
class TrainedNetwork:
    """A Keras model that a fit has returned, with the encoding of its inputs."""

    network: Any
    encoding: Encoding
    builder: Callable[[Encoding], Any] | None = None  # Builds it again, if it cannot be copied.
    members: tuple[Any, ...] = ()  # The networks that it averages, if it is an ensemble.


@dataclass(frozen=True)
class Continuation:
    """Where a further fit starts. An ensemble that goes on member by member has several starts."""

    model: Model
    network: Any  # The one that the first start was taken from.
    starts: list[Blueprint]


@dataclass(frozen=True)
class PredictOptions:
    keep: Any = None
    transform: Transform = None
    as_array: bool = False


@dataclass(frozen=True)
class Batching:
    """The arguments of Keras's `predict`. The runner obeys them, whatever the kind of model."""

    batch_size: int | None = None
    steps: int | None = None
    callbacks: Sequence[Any] = ()
    verbose: int = 0


class Runner(Protocol):
    """Where predictions are computed: on pandas tables in this process, or lazily on Dask."""

    @property
    def routed(self) -> Callable[[Any], Any]:
        """A function that lets a sharded table reach its rows from the process that calls it."""

    def table(self, data: Any, transform: Callable[..., Any] | None = None) -> Any:
        """Return any table as this runner's kind of DataFrame."""

    def predict_rows(self, data: Any, options: PredictOptions) -> Any:
        """Return the network's outputs for each row."""

    def map_groups(
        self,
        function: Callable[..., Any],
        key: str,
        tables: Sequence[tuple[Any, Callable[..., Any]]],
    ) -> Any:
        """Convert each table by its function, and call `function` on the rows with equal keys."""


@dataclass(frozen=True)
class Description:
    """What a notebook shows of a trained model."""

    baseline: str = "always the mean"
    columns: Mapping[Name, str] | None = None  # How each is read, if the encoding does not say.


class Model:
    """A kind of model. The defaults suit a network that maps each row to its prediction."""

    name: ClassVar[str]  # Under which it is stored.

    def facts(self, data: DataFacts) -> ModelFacts:
        """Return what the planner needs to know, or refuse this kind of data."""
        raise NotImplementedError

    def feed_options(self, given: FeedOptions) -> FeedOptions:
        """Return the options with which the network's rows are read."""
        return given

    def prepare(self, tables: TrainingTables) -> TrainingTables:
        """Rearrange the user's tables into the rows that the network learns from."""
        return tables

    def with_statistics(self, rows: EncodedRows) -> tuple[Self, Validator]:
        """Return the model with what it must know of the data before it is built."""
        return self, Validator()

    def with_size(self, size: FitSize) -> Self:
        """Return the model for a fit of this size."""
        return self

    def with_network(self, stored: Mapping[str, Any]) -> Self:
        """Return the model that resumes a checkpoint which has stored this network."""
        return self

    def blueprint(self, start: Blueprint) -> Blueprint:
        """Return what the nodes build. `start` has the weights that training starts from."""
        return start

    def continued(self, trained: TrainedNetwork) -> Continuation:
        """Return where a further fit of the trained network starts."""
        raise NotImplementedError

    def rows_to_score(self, data: Any, transform: Transform, call: str) -> Any:
        """Return the rows that `evaluate` or `explain`, as `call` says, feeds to the network."""
        return data

    def predict(
        self, trained: TrainedNetwork, data: Any, options: PredictOptions, runner: Runner
    ) -> Any:
        return runner.predict_rows(data, options)

    def recommend(
        self, trained: TrainedNetwork, users: Any, k: int, exclude: Any, runner: Runner
    ) -> Any:
        raise ArgumentError("recommend needs what fit returns for a recommender.")

    def serving(self, trained: TrainedNetwork, k: int | None) -> Serving | None:
        """Return the export's function, or None for one that predicts for each row."""
        if k is not None:
            raise ArgumentError("k is for the export of a recommender.")
        return None

    def describe(self) -> Description:
        return Description()
