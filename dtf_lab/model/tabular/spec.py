"""`tabular`, the default model. Keras is loaded only once the model is built."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Self

from dtf_lab.common.checks import whole_number
from dtf_lab.common.errors import ArgumentError, listing
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import DataNeeds
from dtf_lab.model.building.spec import ModelSpec

_TASKS = ("auto", "number", "classes")


@dataclass(frozen=True)
class Tabular(ModelSpec):
    task: str
    learning_rate: float | None
    width: int
    steps: int = field(default=1000, repr=False)
    rows: int = field(default=100_000, repr=False)

    @property
    def needs(self) -> DataNeeds:
        return DataNeeds(normalize=True, task=self.task)

    def sized(self, steps: int, rows: int) -> Self:
        return replace(self, steps=steps, rows=max(rows, 1))

    def __call__(self, encoding: Encoding) -> Any:
        from dtf_lab.model.tabular import network

        if not isinstance(encoding, Encoding):
            raise ArgumentError(
                "Pass tabular() to fit as it is. It is built once the data is known."
            )
        if not encoding.role("y"):
            raise ArgumentError("tabular needs label=, the column to predict.")
        return network.build(encoding, self.width, self.learning_rate, self.steps, self.rows)


def tabular(
    task: Literal["auto", "number", "classes"] = "auto",
    *,
    learning_rate: float | None = None,
    width: int = 128,
) -> Tabular:
    """A model function for any table, to pass to `fit`.

    With it, numbers are scaled, and text with too many values for one-hot becomes ids.

    Args:
        task: What the label holds. "auto" takes text, any two values and the whole numbers from 0
            to a few as classes, and everything else as a number.
        learning_rate: The highest rate, from which it falls over the fit. None chooses it.
        width: The units in each hidden layer.
    """
    if task not in _TASKS:
        raise ArgumentError(f"task must be one of {listing(_TASKS)}, not {task!r}.")
    rate: Any = learning_rate
    if rate is not None and not (isinstance(rate, Real) and 0 < float(rate) < math.inf):
        raise ArgumentError(f"learning_rate must be a positive number, not {rate!r}.")
    return Tabular(task, None if rate is None else float(rate), whole_number("width", width, 1))
