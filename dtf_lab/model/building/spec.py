"""How a model function says what it needs from the data. The driver knows no more of it."""

from __future__ import annotations

from typing import Any, Self

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import DataNeeds


class ModelSpec:
    """A model function that is built from the whole encoding, and may have a say in it."""

    @property
    def needs(self) -> DataNeeds:
        return DataNeeds()

    def sized(self, steps: int, rows: int) -> Self:
        """The same for a fit of so many updates, with so many rows in an epoch."""
        return self

    def __call__(self, encoding: Encoding) -> Any:
        raise NotImplementedError
