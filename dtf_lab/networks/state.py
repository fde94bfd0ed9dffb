"""What passes between a fit's driver and its nodes: set-ups, pieces of state and metric totals."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.blocks import Tensors
from dtf_lab.data.encoding.ids import FIRST, UNSEEN
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.row_order import Mark
from dtf_lab.protocol.records import Allocation

# In a state, this stands for frozen weights that the model has as soon as it is built.
AS_BUILT: NDArray[Any] = np.empty(0)


def is_as_built(value: NDArray[Any]) -> bool:
    return value.shape == (0,)


def assign(variables: Mapping[str, Any], state: Mapping[str, NDArray[Any]]) -> None:
    for name, variable in variables.items():
        if not is_as_built(value := state[name]):
            variable.assign(value)


# A state holds all that training changes, by names that begin with one of these.
State = dict[str, NDArray[Any]]
WEIGHTS, OPTIMIZER, UNTRACKED = "model", "optimizer", "loose"
SEEDS = f"{UNTRACKED}/seeds"  # The states from which layers such as Dropout draw.
STEP_COUNT = f"{OPTIMIZER}/iteration"
OF_EPOCH = "epoch/"  # It begins the names in a worker's state that end with the epoch.
WHOLE_BATCHES = 2**30  # The batch size that leaves a dataset's batches as they come.


def weights_in(state: State) -> State:
    return {name: values for name, values in state.items() if name.startswith(WEIGHTS)}


@dataclass(frozen=True)
class Patch:
    """New values for the state's array `name`, from flat position `start` on.

    If `rows` is given, the values are for those rows of a table, counted from `start`.
    """

    name: str
    start: int
    values: NDArray[Any]
    rows: NDArray[np.intp] | None = None


def whole_patches(state: State, but: Collection[str] = ()) -> list[Patch]:
    return [Patch(n, 0, v) for n, v in state.items() if n not in but and not is_as_built(v)]


def patched(state: State, patches: Iterable[Patch]) -> State:
    """Return a patched copy of the state. The old one is unchanged, so a job can roll back."""
    result, copied = dict(state), set[str]()
    for patch in patches:
        old = state[patch.name]
        if patch.rows is None and (is_as_built(old) or patch.values.shape == old.shape):
            result[patch.name] = patch.values
            copied.discard(patch.name)
            continue
        if patch.name not in copied:
            result[patch.name] = np.array(result[patch.name])
            copied.add(patch.name)
        flat = result[patch.name].reshape(-1)[patch.start :]
        if patch.rows is None:
            flat[: patch.values.size] = patch.values.reshape(-1)
        else:
            flat.reshape(-1, patch.values.shape[1])[patch.rows] = patch.values
    return result


def unseen_rows(state: State, tables: Mapping[str, int]) -> list[Patch]:
    """Return patches that set each table's row for unseen ids to the mean of its rows in use.

    `tables` gives the number of rows in use, by the table's name.
    """
    patches = []
    for name, size in tables.items():
        mean = state[name][FIRST:size].mean(axis=0, keepdims=True, dtype=np.float64)
        patches.append(Patch(name, 0, mean.astype(state[name].dtype), np.array([UNSEEN])))
    return patches


@dataclass(frozen=True)
class LastBatch:
    """The logs that no metric tracks, for the latest batch or for some of its parts."""

    number: int = -1
    rows: int = 0
    logs: tuple[float, ...] = ()

    def __add__(self, other: LastBatch) -> LastBatch:
        if self.number != other.number or not (self.rows and other.rows):
            return max(self, other, key=lambda one: (one.number, one.rows))
        means = np.average([self.logs, other.logs], 0, [self.rows, other.rows]) if self.logs else ()
        return LastBatch(self.number, self.rows + other.rows, tuple(map(float, means)))


@dataclass(frozen=True)
class Tally:
    """The metrics of an epoch so far. The values of their variables add up over the workers."""

    rows: int = 0
    values: list[NDArray[Any]] = field(default_factory=list)
    last: LastBatch = LastBatch()
    owners: tuple[str, ...] = ()  # For each value, the name of its metric.

    def __add__(self, other: Tally) -> Tally:
        values = self.values or other.values
        if self.values and other.values:
            values = [a + b for a, b in zip(self.values, other.values, strict=True)]
        return Tally(
            self.rows + other.rows, values, self.last + other.last, self.owners or other.owners
        )

    def __sub__(self, earlier: Tally) -> Tally:
        pairs = zip(self.values, earlier.values, strict=True)
        return Tally(self.rows - earlier.rows, [a - b for a, b in pairs], self.last)


Dealt = tuple[int, Tensors | None]  # A pipeline's batch with its number, or None at an epoch's end.


@dataclass(frozen=True)
class PipelineSetup:
    """How the workers of one attempt get a pipeline's batches."""

    workers: list[str]
    is_divided: bool  # Whether each gets a part of every batch, and not every nth batch.
    dtypes: list[str]
    maps: Any  # The stages that they apply to each batch.
    salt: tuple[int, ...]  # For the seeds of those maps.
    token: bytes


@dataclass(frozen=True)
class TrainerSetup:
    """What a worker needs of the fit's plan, for one attempt."""

    blueprint: Any
    encoding: Encoding
    mode: str
    seed: int
    class_weight: dict[int, float] | None
    allocation: Allocation
    token: bytes  # The secret by which the nodes recognise each other.
    batch_size: int  # The rows behind one update.
    step_rows: int  # Those of one worker's step, for the workers that the fit was planned for.
    epoch_steps: int  # About how many steps a worker makes in an epoch.
    epochs: int
    local_steps: int | None
    compiled_steps: int  # As in the plan: the steps over which XLA could win back its time.
    schedule_stride: int  # The steps of a schedule in each update, or 0 for one for each worker.
    static_rows: int | None  # The rows of every batch, for a step that cannot leave them open.
    is_built_in: bool  # Then the step needs no trial, and a lone worker sums an id's gradients.
    reseeds: bool = False  # Whether the call names a seed, which then overrules the layers' own.


@dataclass(frozen=True)
class Division:
    """Whether workers that each take a part of a batch make the update of the whole batch."""

    obstacle: str = ""  # Why they do not, as a clause about the step.
    in_order: bool = False  # Whether the step must also meet all batches, one after another.
    has_one_row: bool = False  # Whether the batch was too small for a trial.
    is_summed: bool | None = None  # Whether a trial has shown the loss to be a sum over the rows.
    batch_metric: str = ""  # A log that would come out otherwise.


@dataclass(frozen=True)
class StepFacts:
    """What tracing the network's training step has shown."""

    loss: str = ""
    applies_updates: bool = False  # Whether it makes more than one update with one optimizer.
    is_eager: bool = False
    has_sharded_tables: bool = False
    has_preprocessor: bool = False
    work: float | None = None  # The multiplications for each row, once the step has been traced.
    shared_bytes: int = 0  # What the workers would sum in each step.
    on_gpu: bool = False
    normalizes: bool = False  # Whether it has a BatchNormalization that is trained.
    division: Division = Division()


@dataclass(frozen=True)
class NodeInfo:
    """A node's address, and facts about the model that it has built."""

    host: str
    port: int
    signature: str = ""  # It tells this model from others in a checkpoint.
    steps_per_execution: int = 1
    settings: dict[str, str] = field(default_factory=dict)
    id_tables: dict[str, int] = field(default_factory=dict)  # The `tables` of `unseen_rows`.
    finalizes: bool = False  # Whether the optimizer changes the weights once more at the end.
    rate: tuple[str, float] | None = None  # The learning rate's name in the state, and first value.
    loaded: bool = False  # Whether the node still holds the previous attempt's state.
    frozen: tuple[str, ...] = ()  # The large weights that training leaves alone.
    digests: tuple[int, int] = (0, 0)  # Checksums of the frozen and the other variables as built.
    step_counts: tuple[str, ...] = ()  # The variables from which schedules read their place.
    changing: tuple[str, ...] = ()  # The variables that training changes.
    prints: bool = False  # Whether its step may print.
    cores: tuple[int, ...] = ()  # Those that a worker with one thread could be pinned to.


@dataclass(frozen=True)
class Round:
    """Train within `epoch` until its end, for `seconds`, or for `steps`, whichever comes first."""

    feed: str
    epoch: int
    seconds: float
    steps: int | None
    tally: Tally  # The epoch's so far.
    is_summed: bool | None = None  # As in `Division`.
    looks_ahead: bool = False  # Whether the workers are to say if another step follows.
    step: int = 0  # The optimizer's count of steps when the round begins.
    extra_batches: int = 0  # The batches of all workers so far, minus that count.
    worker_state: State = field(default_factory=dict)  # To go on from, in an attempt's first round.


@dataclass(frozen=True)
class Progress:
    """How far a worker has read."""

    marks: list[Mark]  # In rows.
    used: list[int]  # The numbers of a pipeline's batches that it has had in this round.
    has_more: bool  # False if it has looked ahead and found the epoch's end.


@dataclass(frozen=True)
class Scored:
    progress: Progress
    tally: Tally
    steps: int
    has_ended: bool
    changes: list[Patch]  # What the steps have written, as to the states of a recurrent layer.


@dataclass(frozen=True)
class RoundResult:
    progress: Progress
    tally: Tally
    steps: int
    epoch_ended: bool
    batches: int
    changes: list[Patch]  # From the first worker, unless ps nodes hold the state.
    worker_state: State  # What a worker needs besides the weights to go on exactly from here.
