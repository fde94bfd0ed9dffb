"""Numbers, booleans, dates and durations, alone or in tensors and lists."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from dtf_lab.common.errors import DataError
from dtf_lab.data.encoding import lists
from dtf_lab.data.encoding.codecs.base import (
    Column,
    ColumnRequest,
    Drift,
    Place,
    Sample,
    fitted,
    missing_target,
    single_value,
)
from dtf_lab.data.encoding.columns import (
    SECONDS_IN_A_DAY,
    Array,
    Kind,
    Ragged,
    Type,
    Values,
    numbers,
)
from dtf_lab.data.encoding.statistics import (
    FEW,
    Moments,
    Sketch,
    Summary,
    extremes,
    refuse_infinities,
)
from dtf_lab.data.options import Name

_EXACT_IN_FLOAT32 = 2**24
_SAMPLED = 500


def _shown(value: float, kind: str) -> str:
    if kind == "date":
        return str(np.datetime64(round(value), "D"))
    return f"{value:.6g}"


class MeanNeeded(DataError):
    """A gap turned up in a column whose mean has not been computed."""


@dataclass(frozen=True)
class Number(Column):
    """A column that is fed as its numbers."""

    mean: Any = None  # Fills gaps. It is None until it is known.
    scale: Any = None  # Divides the values, if they are normalized.
    spread: Any = None  # The mean and deviation of a label that the model itself scales.
    yes_or_no: bool = False  # Whether it is one of several binary labels.
    quantiles: tuple[float, ...] = ()
    counts_things: bool = False

    @classmethod
    def summarise(cls, sample: Sample) -> Summary | None:
        if sample.empty:
            return Summary(gaps=len(sample.values))
        found = numbers(sample.name, sample.values, sample.type)
        moments, question = Moments.of(sample.name, found), sample.question
        may_be_classes = question.automatic and question.role == "y" and not sample.type.shape
        few = Counter(
            pd.Series(found).value_counts().iloc[: FEW + 1].to_dict() if may_be_classes else ()
        )
        # A column of gaps alone reads as float whatever the other partitions hold.
        if not np.any(moments.count):
            return Summary(gaps=len(found))
        return Summary(sample.type, moments, few)

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: ColumnRequest) -> Column | None:
        kind = "float" if summary.type.kind == "unknown" else summary.type.kind
        return cls(name, kind, summary.type.shape).scaled_by(summary.moments, question)

    def scaled_by(self, moments: Moments, question: ColumnRequest) -> Self:
        mean, scale = np.asarray(moments.mean).tolist(), np.asarray(moments.scale).tolist()
        if question.role == "w":
            # The penalties of a model that asks are meant for weights whose mean is 1.
            if question.task is not None and not question.literal and mean > 0:
                return replace(self, kind="float", mean=0.0, scale=mean)
            return replace(self, kind="float")
        if question.role == "y":
            return self._as_label(moments, question) if question.automatic else self
        is_id = question.form == "lone" and self.kind == "int"
        return replace(self, mean=mean, scale=scale) if question.normalize and not is_id else self

    def _as_label(self, moments: Moments, question: ColumnRequest) -> Self:
        if moments.low == moments.high:
            raise single_value(self.name, moments.low)
        if question.positive is not None:
            raise DataError(f"positive needs a label of two classes, which {self.name!r} is not.")
        if question.task == "counts" and moments.low < 0:
            raise DataError(f"The label {self.name!r} holds {moments.low:g}. No count is negative.")
        # Between 0 and 1, only those two values themselves reach this variance.
        most = moments.count * moments.mean * (1 - moments.mean)
        binary = (moments.low, moments.high) == (0, 1) and np.allclose(moments.squares, most)
        if question.task == "classes" and not binary:
            raise DataError(
                f"Among several labels, {self.name!r} is a class only if it holds 0 and 1. Give "
                "them as a dict of output name → column."
            )
        spread = [np.asarray(part).tolist() for part in (moments.mean, moments.scale)]
        is_class = bool(binary) and question.task in ("auto", "classes") and not question.literal
        return replace(
            self,
            spread=spread,
            yes_or_no=is_class,
            quantiles=question.quantiles,
            counts_things=question.task == "counts",
        )

    @property
    def dtype(self) -> str:
        return "int64" if self.kind == "int" else "float32"

    @property
    def read_as(self) -> str:
        return "date" if self.kind == "date" else "numbers" if self.shape else "number"

    def mean_request(self) -> ColumnRequest | None:
        return ColumnRequest(option=self.OPTION)

    def with_mean(self, mean: Any) -> Self:
        return replace(self, mean=np.asarray(mean).tolist()) if self.mean is None else self

    def read(self, raw: Values, place: Place) -> Array:
        return numbers(self.name, raw, Type(cast(Kind, self.kind), self.shape))

    def filled(self, values: Any, xp: Any, gaps: bool) -> Any:
        known = gaps and self.mean is not None
        return xp.where(xp.isnan(values), np.float64(self.mean), values) if known else values

    def features(self, values: Any, xp: Any, gaps: bool = True) -> Any:
        """Fill the gaps, which are NaN, and scale the values. `xp` is NumPy or TensorFlow's."""
        values = self.filled(values, xp, gaps)
        if self.scale is not None:
            values = (values - np.asarray(self.mean, np.float64)) / np.asarray(self.scale)
        return values

    def encode(self, raw: Values, place: Place) -> Array:
        values = self.read(raw, place)
        if not values.size:
            return self.features(values, np, False)
        if (gaps := self.has_gaps(values, place)) and raw.dtype.kind in "iu" and self.scale is None:
            self._refuse_lossy(raw.dropna().to_numpy(raw.dtype.numpy_dtype), place)  # Unrounded.
        if self.yes_or_no and (odd := values[(values != 0) & (values != 1)]).size:
            raise DataError(
                f"The label column {self.name!r} holds {odd[0]:g}, which is not among the classes "
                "0 and 1. Correct or drop such rows."
            )
        encoded = self.features(values, np, gaps)
        self._refuse_lossy(encoded, place)
        # A new array is narrowed at once, since it is held until all columns are encoded.
        return encoded if encoded is values else encoded.astype(place.dtype)

    def has_gaps(self, values: Array, place: Place) -> bool:
        """Return whether there are gaps. Infinities, and gaps that cannot be filled, raise."""
        # One sum finds both, and yields the mean for later gaps at no further cost.
        with np.errstate(invalid="ignore", over="ignore"):
            total = values.sum(axis=0, dtype=np.float64)
        if np.isfinite(total).all():
            if self.mean is None and place.role == "x":
                some = extremes(values[:: len(values) // _SAMPLED + 1])
                place.seen[self.name] = Moments(len(values), total / len(values), 0.0, *some)
            return False
        return self._needs_filling(values, place)

    def _needs_filling(self, values: Array, place: Place) -> bool:
        refuse_infinities(self.name, values)
        if not np.isnan(values).any():
            return False
        if place.role != "x":
            raise missing_target(self.name, place.role)
        if place.dtype == "int64":
            raise DataError(
                f"The id column {self.name!r} has missing values. Pass ids=[{self.name!r}], or "
                "fill them with an id of their own."
            )
        if self.mean is None:
            raise MeanNeeded(f"Column {self.name!r} has missing values and no mean to fill them.")
        return True

    def _refuse_lossy(self, values: Array, place: Place) -> None:
        """Refuse values that the tensor's type would change by more than rounding a fraction."""
        name = self.name
        if not values.size:
            return
        if place.dtype == "int64":
            fractions = values.dtype.kind == "f" and (values != np.floor(values)).any()
            if fractions or (values.dtype == np.uint64 and values.max() >= 2**63):
                raise DataError(
                    f"Column {name!r} was taken for int64 but holds values that are not. "
                    "Give it one type with astype."
                )
            return
        whole = self.kind == "int" or values.dtype.kind in "iu"
        if values.dtype == np.float32 or values.dtype.itemsize < 4:
            return
        largest = max(abs(float(values.min())), abs(float(values.max())))
        if float(np.finfo(np.float32).max) < largest < np.inf:
            raise DataError(
                f"Column {name!r} holds {largest:g}, too large for float32. Rescale it."
            )
        if whole and self.scale is None and largest > _EXACT_IN_FLOAT32:
            bad = values[(values.astype(np.float32).astype(values.dtype) != values)]
            bad = bad[bad == np.floor(bad)]
            if bad.size:
                raise DataError(
                    f"Column {name!r} holds the integer {int(bad[0])}, which float32 would "
                    f"corrupt. If it holds ids, pass ids=[{name!r}]; for a quantity, pass "
                    "normalize=True or cast it with astype('float64')."
                )

    def drift(self, raw: Values, place: Place) -> Drift | None:
        if place.bounds is None or place.dtype == "int64":
            return None
        (low, high), values = place.bounds, self.read(raw, place).astype(np.float64)
        values, margin = values[~np.isnan(values)], high - low
        far = values[(values < low - margin) | (values > high + margin)]
        least, most, one = (_shown(value, self.kind) for value in (low, high, next(iter(far), 0)))
        text = f"lie far outside the training range of {least} to {most}, such as {one}."
        return Drift(len(values), len(far), 0.5, f"{text} Check its units.")

    def raw_dtype(self, place: Place) -> str:
        return "int64" if place.dtype == "int64" else "float64"

    def export(self, raw: Any, place: Place, tf: Any) -> Any:
        values = tf.cast(raw, self.raw_dtype(place))
        if place.dtype == "int64":
            return values
        values = values / SECONDS_IN_A_DAY if self.kind == "date" else values
        return tf.cast(self.features(values, tf.experimental.numpy), tf.float32)


@dataclass(frozen=True)
class Fractions(Number):
    """An array for the user's own model. As in Keras, NaN and infinities reach that model."""

    @classmethod
    def summarise(cls, sample: Sample) -> None:
        return None

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: ColumnRequest) -> None:
        return None

    def mean_request(self) -> None:
        return None

    def filled(self, values: Any, xp: Any, gaps: bool) -> Any:
        return values

    def _needs_filling(self, values: Array, place: Place) -> bool:
        return False


@dataclass(frozen=True)
class PaddedNumbers(Number):
    """Lists of numbers that are uneven, or that `max_length` names. Others stay tensors."""

    OPTION = "max_length"

    @classmethod
    def summarise(cls, sample: Sample) -> Summary | None:
        name, values, question = sample.name, sample.values, sample.question
        named = question.option == cls.OPTION
        if not (question.length and lists.holds_lists(values)) or (question.option and not named):
            return None
        items = lists.to_arrow(name, values).flatten()
        if lists.is_list(items) and not named:
            return None
        cut = Moments.of(name, lists.padded_numbers(name, values, question.length))
        if not named and len(items):
            with contextlib.suppress(Ragged):
                return replace(Number.summarise(sample) or Summary(), cut=cut)
        whole = pa.types.is_integer(items.type)
        kind: Kind = "unknown" if not len(items) else "int" if whole else "float"
        return Summary(Type(kind, (question.length,)), cut=cut, uneven=True)

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: ColumnRequest) -> Column | None:
        if summary.uneven:
            kind = "float" if summary.type.kind == "unknown" else summary.type.kind
            return cls(name, kind, summary.type.shape, padded=True).scaled_by(summary.cut, question)
        if question.option == cls.OPTION:
            raise DataError(f"max_length names {name!r}, which holds no lists.")
        return None

    def mean_request(self) -> None:
        return None

    def drift(self, raw: Values, place: Place) -> None:
        return None

    def read(self, raw: Values, place: Place) -> Array:
        return lists.padded_numbers(self.name, raw, self.shape[0], place.dtype == "int64")

    def has_gaps(self, values: Array, place: Place) -> bool:
        refuse_infinities(self.name, values)
        return values.dtype.kind == "f"

    def features(self, values: Any, xp: Any, gaps: bool = True) -> Any:
        scaled = super().features(values, xp, False)
        return xp.where(xp.isnan(values), np.float64(0), scaled) if gaps else scaled

    def export(self, raw: Any, place: Place, tf: Any) -> Any:
        padding = 0 if raw.dtype == tf.int64 else np.nan
        return super().export(fitted(raw, self.shape[0], padding, tf), place, tf)


_CLIPPED_AT = 4.0
_FINE_GRID, _KNOTS = 1025, 65
# The shares between which the spread is measured, and the next to try where a spike fills those.
_SPANS = ((0.25, 1.35), (0.05, 3.3), (0.005, 5.2), (0.0, 8.0))


def _suits(question: ColumnRequest) -> bool:
    return question.normalize == "robust" and question.role == "x" and not question.option


def _place_among(knots: Any, values: Any, xp: Any) -> Any:
    """Interpolate each value's rank, from -1 at the first knot to 1 at the last."""
    if xp is np:
        return np.interp(values, knots, np.linspace(-1, 1, len(knots)))
    passed = xp.clip((values[..., None] - knots[:-1]) / np.diff(knots), 0.0, 1.0)
    return xp.mean(passed, axis=-1) * 2 - 1


@dataclass(frozen=True)
class RobustNumber(Number):
    """A number that is centred on its median, scaled, and smoothly clipped to ±4.

    If there are `knots`, which are distinct quantiles, a second feature is the value's rank among
    them. A spike, such as a gain of 0, takes only one knot and leaves the rest to other values.
    """

    knots: tuple[float, ...] = ()
    flagged: bool = False  # Whether a last feature is 1 for a gap.

    @classmethod
    def summarise(cls, sample: Sample) -> Summary | None:
        if not _suits(sample.question) or sample.empty or sample.type.shape:
            return None
        values, summary = numbers(sample.name, sample.values, sample.type), Number.summarise(sample)
        assert summary
        return replace(
            summary, gaps=len(values) - int(summary.moments.count), extra=Sketch.of(values)
        )

    @classmethod
    def learn(cls, name: Name, summary: Summary, question: ColumnRequest) -> Column | None:
        is_id = question.form == "lone" and summary.type.kind == "int"
        if not (_suits(question) and summary.extra and summary.moments.count) or is_id:
            return None
        sketch: Sketch = summary.extra
        spreads = (np.ptp(sketch.quantiles([tail, 1 - tail])) / width for tail, width in _SPANS)
        median = float(sketch.quantiles([0.5])[0])
        scale = next((float(s) for s in spreads if s > 1e-12 * abs(median)), 1.0)
        column = cls(name, summary.type.kind, mean=median, scale=scale)
        if not (question.automatic and question.form == "matrix"):
            return column
        fine = np.unique(sketch.quantiles(np.linspace(0, 1, _FINE_GRID)))
        knots = np.unique(fine[np.linspace(0, len(fine) - 1, _KNOTS).round().astype(int)])
        ranked = summary.type.kind != "bool" and len(knots) > 1
        return replace(
            column, knots=tuple(knots.tolist()) if ranked else (), flagged=summary.gaps > 0
        )

    @property
    def width(self) -> int:
        return 1 + bool(self.knots) + self.flagged

    def features(self, values: Any, xp: Any, gaps: bool = True) -> Any:
        scaled = xp.clip(super().features(values, xp, gaps), -1e9, 1e9)
        parts = [scaled / xp.sqrt(1 + (scaled / _CLIPPED_AT) ** 2)]
        if self.knots:
            parts.append(_place_among(np.array(self.knots), self.filled(values, xp, gaps), xp))
        if self.flagged:
            parts.append(xp.where(xp.isnan(values), np.float64(1), np.float64(0)))
        return xp.stack(parts, axis=-1) if len(parts) > 1 else parts[0]
