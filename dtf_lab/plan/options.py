"""The options of `fit`, each checked by itself. `resolve` checks how they go together."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import timedelta
from numbers import Real
from typing import Any, Literal

from dask.utils import parse_timedelta

from dtf_lab.common.errors import ArgumentError
from dtf_lab.common.options.checks import whole_number
from dtf_lab.common.options.signatures import option, require_known
from dtf_lab.data.options import EncodingKeywords, FeedOptions, Name, one_column

MODES = ("sync", "ps", "local")
_MOST_FOLDS = 100
_COUNTS = ("workers", "local_steps", "steps_per_epoch", "validation_steps", "validation_batch_size")
OF_EACH_FIT = ("batch_size", "epochs", "seed")  # The feed options that prepared rows leave open.
# What a continued fit keeps, unless its call says otherwise. The options that choose and encode
# the columns are kept too, in the encoding. All others hold for one call.
INHERITED = (
    "batch_size",
    "shuffle",
    "class_weight",
    "validation_split",
    "validation_by",
    "validation_batch_size",
)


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
    batch_size: int | None = option(
        None, "The rows behind one update. None is 32 for arrays, and chosen for a table."
    )
    epochs: int | Literal["auto"] | None = option(
        None, 'Passes over the data, or "auto". None is "auto" for a built-in model, and else 1.'
    )
    mode: str | None = option(
        None, 'How workers share what they learn: "sync", "local" or "ps". None chooses it.'
    )
    local_steps: int | None = option(
        None, "In local mode, the steps between merges. None chooses the number."
    )
    validation_data: Any = option(None, "Data to evaluate the model on after each epoch.")
    validation_split: float = option(
        0.0, "The share to hold out for validation: the last rows of arrays, or any of a table."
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
        None,
        "Take just this many workers, and wait until they are free. The default is as many as pay.",
    )
    verbose: int | str = option(
        "auto", "0 hides the progress bar, and 2 prints a line for each epoch."
    )
    steps_per_epoch: int | None = option(
        None, "For a dataset or arrays: the batches that make an epoch."
    )
    validation_steps: int | None = option(None, "The batches to take from validation_data.")
    validation_batch_size: int | None = option(None, "Rows in each batch of validation.")
    validation_freq: Any = option(1, "Validate after every so many epochs, or after those listed.")
    initial_epoch: int = option(
        0, "The epochs that are done. Then epochs is the last one's number."
    )
    feed: FeedOptions = field(default_factory=FeedOptions)

    @classmethod
    def names(cls) -> list[str]:
        return [one.name for one in fields(cls) if one.metadata]

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> FitOptions:
        require_known(given, [*dict.fromkeys([*cls.names(), *FeedOptions.names()])])
        values = {name: given[name] for name in cls.names() if name in given}
        values["time_limit"] = _seconds(given.get("time_limit"))
        for name in ("batch_size", "epochs", *_COUNTS):
            if given.get(name) is not None and (name, given[name]) != ("epochs", "auto"):
                values[name] = whole_number(name, given[name], 1)
        values["initial_epoch"] = whole_number("initial_epoch", given.get("initial_epoch", 0), 0)
        if isinstance(often := given.get("validation_freq", 1), list | tuple):
            values["validation_freq"] = tuple(whole_number("validation_freq", n, 1) for n in often)
        else:
            values["validation_freq"] = whole_number("validation_freq", often, 1)
        feed = {name: value for name, value in given.items() if name not in cls.names()}
        if batch_size := values.get("batch_size"):
            feed["batch_size"] = batch_size
        options = cls(**values, feed=FeedOptions.parse(feed))
        options._check()
        return options

    def _check_holdout(self) -> None:
        split: Any = self.validation_split
        if not isinstance(split, Real) or not 0 <= float(split) < 1:
            raise ArgumentError(f"validation_split must be from 0 to below 1, not {split!r}.")
        if split and self.validation_data is not None:
            raise ArgumentError("Give validation_split or validation_data, not both.")
        if self.folds is not None:
            if whole_number("folds", self.folds, 2) > _MOST_FOLDS:
                raise ArgumentError(f"folds must be at most {_MOST_FOLDS}, not {self.folds}.")
            if split or self.validation_data is not None:
                other = "validation_split" if split else "validation_data"
                raise ArgumentError(
                    f"Give folds or {other}, not both: each fold holds out its own rows."
                )
        if self.validation_by is not None:
            one_column("validation_by", self.validation_by)

    def _check(self) -> None:
        if self.mode not in (None, *MODES):
            raise ArgumentError(f"mode must be 'sync', 'ps' or 'local', not {self.mode!r}.")
        if self.local_steps is not None and self.mode != "local":
            raise ArgumentError("local_steps needs mode='local'.")
        self._check_holdout()
        if self.name is not None and not (isinstance(self.name, str) and 0 < len(self.name) <= 200):
            raise ArgumentError(f"name must be text of 1 to 200 characters, not {self.name!r:.80}.")
        if self.verbose not in ("auto", 0, 1, 2):
            raise ArgumentError(f"verbose must be 'auto', 0, 1 or 2, not {self.verbose!r}.")
