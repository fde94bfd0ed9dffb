"""How a model function says what it needs from the data. The driver knows no more of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.splits import USUAL_SHARE
from dtf_lab.data.options import DataNeeds
from dtf_lab.data.tables.table import Table


@dataclass(frozen=True)
class Pace:
    """How a model would be trained: the rows in an update, and the most updates.

    The first of `scores` that it reports says better than its loss how well it predicts. Its
    weights are best averaged over about `averaged_steps` updates.
    """

    batch_rows: int
    most_steps: int
    scores: tuple[str, ...] = ()
    averaged_steps: int = 0
    most_epochs: int = 200


class ModelSpec:
    """A model function that is built from the whole encoding, and may have a say in it."""

    WHOLE: ClassVar[bool] = False  # Whether its model has all its weights before a step is traced.
    # Those of dtf_lab's own count their networks. A checkpoint of another one brings its network.
    version: int = 0

    @property
    def plain_loss(self) -> bool:
        """Whether the loss that it reports leaves its penalties out."""
        return False

    @property
    def arguments(self) -> dict[str, str]:
        """What the user has chosen of a network of dtf_lab's own."""
        return {}

    @property
    def needs(self) -> DataNeeds:
        return DataNeeds()

    @property
    def held_share(self) -> float:
        """How much of a table of middling size `epochs="auto"` holds out."""
        return USUAL_SHARE

    @property
    def tables(self) -> tuple[Table, ...]:
        """The sharded tables that the spec itself holds."""
        return ()

    @property
    def nbytes(self) -> int:
        """The size of any weights that it holds itself."""
        return 0

    def pace(self, rows: int) -> Pace | None:
        """One that has a pace lets the driver lower its learning rate."""
        return None

    def sized(self, steps: int | None, rows: int, batch_rows: int) -> Self:
        """The same for so many rows in an epoch and in an update, and so many updates if known."""
        return self

    def hold_to(self, model: Any, new: Callable[[Any], Any]) -> None:
        """On a worker, before the step is traced: add penalties that are for this fit alone.

        `new(weight)` marks the parts of a weight that an earlier fit did not have.
        """

    def __call__(self, encoding: Encoding) -> Any:
        raise NotImplementedError
