"""What every kind of column must say: how it is learnt, encoded, exported and stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import pandas as pd

from dtf_lab.common.errors import DataError
from dtf_lab.data.encoding.columns import Array, Type, Values, type_of
from dtf_lab.data.encoding.statistics import Moments, Summary
from dtf_lab.data.options import Name, Normalize

Role = Literal["x", "y", "w"]
Form = Literal["matrix", "lone", "classes", "ids", "image"]

_ENOUGH_UNSEEN = 10


@dataclass(frozen=True)
class Question:
    """How a column is to serve. `option` is the feed option that names it, if any does.

    `limit` caps a vocabulary for one-hot; None gathers none. Uneven lists are cut to `length`.
    With a `task`, the data decides what kind the column is. `literal` is as in `DataNeeds`.
    """

    role: Role = "x"
    form: Form = "matrix"
    option: str = ""
    limit: int | None = None
    length: int | None = None
    normalize: Normalize = False
    task: str | None = None
    size: Any = None  # What its option gives it.
    literal: bool = False
    positive: Any = None
    quantiles: tuple[float, ...] = ()

    @property
    def automatic(self) -> bool:
        return self.task is not None and not self.option and self.role != "w"


@dataclass(frozen=True)
class Sample:
    """One partition's values of a column."""

    name: Name
    values: Values
    question: Question

    @functools.cached_property
    def type(self) -> Type:
        return type_of(self.name, self.values)

    @functools.cached_property
    def empty(self) -> bool:
        """Whether it says nothing of what the column holds."""
        by_values = self.question.option or self.question.automatic
        return self.type.kind == "unknown" or bool(
            by_values and pd.isna(self.values).all(axis=None)
        )


@dataclass(frozen=True)
class Place:
    """The tensor that a column goes into. `seen` gets the moments of features without a mean."""

    role: Role
    form: Form
    dtype: str
    vocabulary: Any = None
    bounds: tuple[float, float] | None = None
    seen: dict[Name, Moments] = field(default_factory=dict)


@dataclass(frozen=True)
class Drift:
    """So many values are `odd`. From the share `telling` on, the user hears what they `are`."""

    values: float
    odd: float
    telling: float
    are: str


def unseen(values: int, odd: Sequence[Any]) -> Drift:
    """A few unseen values are usual."""
    text = f"were never seen in training, such as {next(iter(odd), None)!r:.60}, and count as gaps."
    hint = "Check that they are spelt as they were then."
    return Drift(values, len(odd) if values >= _ENOUGH_UNSEEN else 0, 0.9, f"{text} {hint}")


@dataclass(frozen=True)
class Column:
    """A column as it was learnt from the data. This base class is one that is still unknown."""

    OPTION: ClassVar[str] = ""  # The feed option that asks for this kind.
    FORM: ClassVar[Form | None] = None  # The form of tensor that it must have.
    AT_A_GLANCE: ClassVar[bool] = False  # Whether one partition says all there is to learn of it.
    ONE_HOT: ClassVar[bool] = False  # Whether it is stored as a code, and widened for each batch.

    name: Name
    kind: str = "unknown"
    shape: tuple[int, ...] = ()
    padded: bool = False  # Whether its lists are cut or padded to the shape.
    size: int = 0  # The rows that an Embedding of it needs.

    @classmethod
    def is_likely(cls, sample: Sample) -> bool:
        """Whether a model that leaves it to the data should get this kind, as if by its option."""
        return False

    @classmethod
    def summarise(cls, sample: Sample) -> Summary | None:
        """One partition's statistics, or None if the column is not of this kind."""
        return None

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: Question) -> Column | None:
        """The column, from all partitions' statistics, or None if it is not of this kind."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """Its places in a matrix."""
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        """About what one encoded value takes."""
        return 4 * (1 if self.ONE_HOT else self.width)

    @property
    def dtype(self) -> str:
        """The type of a tensor that holds it alone."""
        return "int64"

    @property
    def read_as(self) -> str:
        """Its kind in a word or two, for the user."""
        return self.kind

    def mean_question(self) -> Question | None:
        """How to ask for the mean that fills its gaps, if one does."""
        return None

    def with_mean(self, mean: Any) -> Self:
        return self

    def encode(self, raw: Values, place: Place) -> Array:
        raise NotImplementedError

    def drift(self, raw: Values, place: Place) -> Drift | None:
        """How many of these values are unlike any in training."""
        return None

    def raw_shape(self) -> tuple[int | None, ...]:
        """The shape of one value of its input in an exported model."""
        return (None,) if self.padded else self.shape

    def raw_dtype(self, place: Place) -> str:
        """The type of its input in an exported model."""
        raise NotImplementedError

    def export(self, raw: Any, place: Place, tf: Any) -> Any:
        """What `encode` does, as TensorFlow ops. Here `place.vocabulary` is a lookup table."""
        raise NotImplementedError


def missing_target(name: Name, role: Role) -> DataError:
    return DataError(
        f"The {'label' if role == 'y' else 'weight'} column {name!r} has missing values. Drop "
        f"those rows with dropna(subset=[{name!r}]) or fill them."
    )


def single_value(name: Name, value: Any) -> DataError:
    return DataError(
        f"The label {name!r} is {value!r} in every row, so there is nothing to learn. Check "
        "label=, and how the rows were chosen."
    )


def fitted(tensor: Any, length: int, padding: Any, tf: Any) -> Any:
    """Cut or pad a tensor's last axis."""
    lacking = tf.maximum(length - tf.shape(tensor)[-1], 0)
    edges = [[0, 0]] * (tensor.shape.rank - 1) + [[0, lacking]]
    whole = tf.pad(tensor[..., :length], edges, constant_values=tf.constant(padding, tensor.dtype))
    return tf.ensure_shape(whole, [*tensor.shape[:-1], length])
