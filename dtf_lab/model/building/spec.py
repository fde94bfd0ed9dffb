"""How a model function says what it needs from the data. The driver knows no more of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import DataNeeds


@dataclass(frozen=True)
class Pace:
    """How a model would be trained: the rows in an update, and the least and most updates.

    The first of `scores` that it reports says better than its loss how well it predicts.
    """

    batch_rows: int
    least_steps: int
    most_steps: int
    scores: tuple[str, ...] = ()


class ModelSpec:
    """A model function that is built from the whole encoding, and may have a say in it."""

    WHOLE: ClassVar[bool] = False  # Whether its model has all its weights before a step is traced.
    recipe: int = 1  # A checkpoint notes it, and resumes with the same.

    def as_of(self, recipe: int) -> Self:
        return self

    @property
    def needs(self) -> DataNeeds:
        return DataNeeds()

    @property
    def nbytes(self) -> int:
        """The size of any weights that it holds itself."""
        return 0

    def pace(self, rows: int) -> Pace | None:
        """One that has a pace lets the driver lower its learning rate."""
        return None

    def sized(self, steps: int | None, rows: int) -> Self:
        """The same for so many rows in an epoch, and so many updates if that is known."""
        return self

    def __call__(self, encoding: Encoding) -> Any:
        raise NotImplementedError
