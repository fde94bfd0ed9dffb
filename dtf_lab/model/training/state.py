"""What a fit is made of as it crosses processes: its plan, pieces of state and metric totals."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.encoding.ids import FIRST, UNSEEN
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.plan import Mark
from dtf_lab.model.frozen import is_as_built
from dtf_lab.protocol.records import Allocation

Values = list[NDArray[Any]]


@dataclass(frozen=True)
class Patch:
    """New values for state array number `index`, from flat position `start` on.

    With `rows`, they are only those rows of a table, counted from that position.
    """

    index: int
    start: int
    values: NDArray[Any]
    rows: NDArray[np.intp] | None = None


def whole_patches(state: Values, but: Collection[int] = ()) -> list[Patch]:
    return [Patch(n, 0, v) for n, v in enumerate(state) if n not in but and not is_as_built(v)]


def patched(state: Values, patches: Iterable[Patch]) -> Values:
    """A new state. The old one stays whole, in case the job has to go back to it."""
    result, copied = list(state), set[int]()
    for patch in patches:
        old = state[patch.index]
        if patch.rows is None and (is_as_built(old) or patch.values.shape == old.shape):
            result[patch.index] = patch.values
            copied.discard(patch.index)
            continue
        if patch.index not in copied:
            result[patch.index] = np.array(result[patch.index])
            copied.add(patch.index)
        flat = result[patch.index].reshape(-1)[patch.start :]
        if patch.rows is None:
            flat[: patch.values.size] = patch.values.reshape(-1)
        else:
            flat.reshape(-1, patch.values.shape[1])[patch.rows] = patch.values
    return result


def unseen_rows(state: Values, tables: Mapping[int, int]) -> list[Patch]:
    """Make the row for unseen ids the mean of the others. `tables` gives their rows by index."""
    patches = []
    for index, size in tables.items():
        mean = state[index][FIRST:size].mean(axis=0, keepdims=True, dtype=np.float64)
        patches.append(Patch(index, 0, mean.astype(state[index].dtype), np.array([UNSEEN])))
    return patches


@dataclass(frozen=True)
class Tally:
    """Metric variables and row-weighted plain logs. Like Keras's own, they add up over workers."""

    rows: int = 0
    values: Values = field(default_factory=list)

    def __add__(self, other: Tally) -> Tally:
        if not (self.values and other.values):
            return Tally(self.rows + other.rows, self.values or other.values)
        pairs = zip(self.values, other.values, strict=True)
        return Tally(self.rows + other.rows, [a + b for a, b in pairs])


@dataclass(frozen=True)
class FitPlan:
    """`epoch_steps` is about how many steps a worker makes in an epoch.

    `compiled_steps` are those from which XLA could win back its time. They stay the same for the
    whole fit, so that workers who come later choose as the others did.
    """

    blueprint: Any
    encoding: Encoding
    mode: str
    seed: int
    class_weight: dict[int, float] | None
    allocation: Allocation
    token: bytes
    batch_size: int
    epoch_steps: int
    epochs: int
    local_steps: int | None
    compiled_steps: int


@dataclass(frozen=True)
class Opened:
    """A node's answer to a plan. `signature` tells this model from others in a checkpoint."""

    host: str
    port: int
    signature: str = ""
    steps_per_execution: int = 1
    settings: dict[str, str] = field(default_factory=dict)
    id_tables: dict[int, int] = field(default_factory=dict)
    finalizes: bool = False  # Whether the optimizer changes the weights once more at the end.
    rate: tuple[int, float] | None = None  # Its place in the state and first value, if it has one.
    loaded: bool = False  # Whether it holds the state from the attempt before.
    frozen: tuple[int, ...] = ()  # The large weights that training leaves alone.
    digests: tuple[int, int] = (0, 0)  # Checksums of those, and of the rest, as they were built.
    changing: tuple[int, ...] = ()
    preprocesses: bool = False
    sharded: bool = False  # Whether the model has tables that the ps nodes must hold.
    counter: int = 0  # The place of the optimizer's count of steps.


@dataclass(frozen=True)
class Round:
    """Train within `epoch` until its end, for `seconds`, or for `steps`, whichever comes first."""

    feed: str
    epoch: int
    seconds: float
    steps: int | None
    step: int = 0  # The optimizer's count of steps as it begins.


@dataclass(frozen=True)
class RoundResult:
    marks: list[Mark]
    tally: Tally
    steps: int
    epoch_ended: bool
