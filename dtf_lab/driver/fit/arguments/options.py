"""The options of `fit` beyond those of its feed."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from numbers import Real
from typing import Any, Literal

from dask.utils import parse_timedelta

from dtf_lab.common.errors import ArgumentError
from dtf_lab.common.options.checks import whole_number
from dtf_lab.common.options.signatures import option, require_known
from dtf_lab.data.feed.splits import Holdout
from dtf_lab.data.options import EncodingKeywords, FeedOptions, Name, one_column

MODES = ("sync", "ps", "local")
MOST_EPOCHS, _MOST_FOLDS = 1000, 100


def _seconds(limit: Any) -> float | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, IndexError):
        if limit is None or (not isinstance(limit, bool) and 0 < parse_timedelta(limit) < math.inf):
            return limit and float(parse_timedelta(limit))
    raise ArgumentError(f"time_limit must be seconds, or a time such as '2h', not {limit!r}.")


class FitKeywords(EncodingKeywords, total=False):
    epochs: int | Literal["auto"] | None
    name: str | None
    workers: int | None
    mode: str | None
    local_steps: int | None
    validation_data: Any
    validation_split: float
    validation_by: Name | None
    folds: int | None
    time_limit: float | str | timedelta | None
    callbacks: Sequence[Any] | None
    class_weight: Mapping[Any, float] | None
    checkpoint_dir: str | os.PathLike[str] | None
    storage_options: Mapping[str, Any] | None
    verbose: int | str
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | Sequence[int]
    initial_epoch: int


@dataclass(frozen=True)
class FitOptions:
    mode: str = option("sync", 'How workers share what they learn: "sync", "local" or "ps".')
    local_steps: int | None = option(
        None, "In local mode, the steps between merges. None chooses the number."
    )
    validation_data: Any = option(None, "Data to evaluate the model on after each epoch.")
    validation_split: float = option(
        0.0, "The share of the rows to hold out for that, spread evenly over the data."
    )
    validation_by: Name | None = option(
        None, "A column. Whole groups of it are held out or, if it holds dates, the latest rows."
    )
    folds: int | None = option(
        None, "Train this many members, each with another part held out, and average them."
    )
    time_limit: Any = option(None, 'Seconds, or a duration such as "2h", after which it ends.')
    callbacks: Sequence[Any] | None = option(
        None, "Keras callbacks. They run once, where the fit is driven."
    )
    class_weight: Mapping[Any, float] | None = option(
        None, "A weight for each class number or text label."
    )
    checkpoint_dir: Any = option(
        None, "A folder or URL for checkpoints. A fit resumes from the newest one there."
    )
    storage_options: Mapping[str, Any] | None = option(None, "fsspec's options for checkpoint_dir.")
    name: str | None = option(None, "The run's name in every view. The default is fit-1, fit-2, …")
    workers: int | None = option(
        None, "Take just this many workers, and wait until they are free. The default is all."
    )
    verbose: int | str = option("auto", "0 hides the progress bar.")
    steps_per_epoch: int | None = option(
        None, "For a dataset or arrays: the batches of all workers that make an epoch."
    )
    validation_steps: int | None = option(None, "The same for validation_data.")
    validation_batch_size: int | None = option(None, "Rows in each batch of validation.")
    validation_freq: Any = option(1, "Validate after every so many epochs, or after those listed.")
    initial_epoch: int = option(
        0, "The epochs that are done. Then epochs is the last one's number."
    )
    auto: bool = False  # Whether epochs is "auto".
    has_batch_size: bool = False
    has_mode: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], own_model: bool) -> tuple[FitOptions, FeedOptions]:
        """With one of dtf_lab's `own_model`s, epochs are "auto" unless they are given."""
        unset = ("epochs", "batch_size", "mode")
        given = {k: v for k, v in given.items() if v is not None or k not in unset}
        if own_model:
            given.setdefault("epochs", "auto")
        own = [field.name for field in fields(cls) if field.metadata]
        require_known(given, [*own, *FeedOptions.names()])
        auto = isinstance(epochs := given.get("epochs"), str) and epochs == "auto"
        values = {name: given[name] for name in own if name in given}
        values["time_limit"] = _seconds(given.get("time_limit"))
        options = cls(
            **values, auto=auto, has_batch_size="batch_size" in given, has_mode="mode" in given
        )
        options._check()
        feed = {k: v for k, v in given.items() if k not in own}
        parsed = FeedOptions.parse(feed | ({"epochs": MOST_EPOCHS} if auto else {}))
        if parsed.epochs <= options.initial_epoch:
            raise ArgumentError(f"epochs must be more than initial_epoch={options.initial_epoch}.")
        return options, replace(parsed, epochs=parsed.epochs - options.initial_epoch)

    def validates(self, epoch: int) -> bool:
        """After that epoch of this fit, counted from 0."""
        number, often = self.initial_epoch + epoch + 1, self.validation_freq
        return number in often if isinstance(often, list | tuple) else number % often == 0

    @property
    def holdout(self) -> Holdout:
        chosen = self.auto and not self.validation_split and self.validation_data is None
        return Holdout(None if chosen else self.validation_split, self.validation_by, self.folds)

    def _check_holdout(self) -> None:
        if self.folds is not None:
            if whole_number("folds", self.folds, 2) > _MOST_FOLDS:
                raise ArgumentError(f"folds must be at most {_MOST_FOLDS}, not {self.folds}.")
            if self.validation_split or self.validation_data is not None:
                other = "validation_split" if self.validation_split else "validation_data"
                raise ArgumentError(
                    f"Give folds or {other}, not both: each fold holds out its own rows."
                )
            if self.checkpoint_dir is not None:
                raise ArgumentError("A fit with folds has no checkpoint_dir.")
        if self.validation_by is not None:
            one_column("validation_by", self.validation_by)
            if not self.holdout.shares(1):
                raise ArgumentError(
                    "validation_by needs validation_split, folds or epochs='auto', and no "
                    "validation_data."
                )

    def _check(self) -> None:
        if self.mode not in MODES:
            raise ArgumentError(f"mode must be 'sync', 'ps' or 'local', not {self.mode!r}.")
        if self.local_steps is not None:
            whole_number("local_steps", self.local_steps, 1)
            if self.mode != "local":
                raise ArgumentError("local_steps needs mode='local'.")
        split: Any = self.validation_split
        if not isinstance(split, Real) or not 0 <= float(split) < 1:
            raise ArgumentError(f"validation_split must be from 0 to below 1, not {split!r}.")
        if split and self.validation_data is not None:
            raise ArgumentError("Give validation_split or validation_data, not both.")
        self._check_holdout()
        for name in ("workers", "steps_per_epoch", "validation_steps", "validation_batch_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        whole_number("initial_epoch", self.initial_epoch, 0)
        listed = isinstance(often := self.validation_freq, list | tuple)
        for number in often if listed else [often]:
            whole_number("validation_freq", number, 1)
        if self.auto and often != 1:
            raise ArgumentError(
                "epochs='auto' validates after every epoch. Leave validation_freq out."
            )
        if self.name is not None and not (isinstance(self.name, str) and 0 < len(self.name) <= 200):
            raise ArgumentError(f"name must be text of 1 to 200 characters, not {self.name!r:.80}.")
        if self.verbose not in ("auto", 0, 1, 2):
            raise ArgumentError(f"verbose must be 'auto', 0, 1 or 2, not {self.verbose!r}.")
