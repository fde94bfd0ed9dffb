"""`Plan`: all that has been decided about a fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.feed.splits import Holdout
from dtf_lab.data.options import DataNeeds, FeedOptions
from dtf_lab.models.base import DataFacts, Model, ModelFacts
from dtf_lab.models.user import UserModel
from dtf_lab.plan.schedule import Schedule


@dataclass(frozen=True)
class Plan:
    """Checkpoints and saved models store it, so a new field needs a default that suits old ones.

    Attributes:
        model: The model, with what it has learnt of the data and of the fit's size.
        inherited: The options that a continued fit keeps, as the user gave them.
        data: The facts of the data that the plan rests on.
        feed: How the rows are read. It is not stored: the encoding has its outcome.
        needs: What the model asks of the encoding.
        holdout: Which rows are held out.
        order: What fixes the order of the rows. It is None until the data has been opened.
        members: How many networks are trained side by side and averaged.
        most_workers: How many workers the fit may take. None stands for all.
        workers: How many workers the plan is for, or 0 if an old checkpoint does not say.
        reason: Why the fit has this mode and no more workers, if that was not the user's choice.
        batch_size: The rows behind one update, or 0 if an old checkpoint does not say.
        batches_per_update: More than 1 for a checkpoint of a release in which each of so many
            workers added a batch to an update. Its fit goes on with updates of that size.
        shards_tables: Whether a ShardedEmbedding keeps its rows on the ps nodes.
        uses_ps: Whether the fit needs the ps nodes.
        class_weight: The weight of each class number.
        compiled_steps: The steps of a worker over which XLA could win back its time.
    """

    model: Model = field(default_factory=UserModel)
    inherited: Mapping[str, Any] = field(default_factory=dict)
    data: DataFacts = field(default_factory=DataFacts)
    feed: FeedOptions = field(default_factory=FeedOptions, compare=False)
    needs: DataNeeds = field(default_factory=DataNeeds)
    holdout: Holdout = field(default_factory=Holdout)
    order: RowOrder | None = None
    members: int = 1
    mode: str = "sync"
    most_workers: int | None = None
    workers: int = 0
    local_steps: int | None = None
    reason: str = field(default="", compare=False)
    warns: bool = field(default=False, compare=False)  # Whether the user must hear that reason.
    batch_size: int = 0
    batches_per_update: int = 1
    validation_batch_size: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    shards_tables: bool = False
    uses_ps: bool = False
    class_weight: dict[int, float] | None = None
    schedule: Schedule = field(default_factory=Schedule)
    compiled_steps: int = 0

    @property
    def model_facts(self) -> ModelFacts:
        return self.model.facts(self.data)

    @property
    def divides(self) -> bool:
        """Whether the workers each take a part of every batch."""
        return self.mode == "sync" and not (self.data.is_dataset and self.batches_per_update > 1)

    def described(self, workers: int) -> str:
        said = f"{self.mode} mode on {workers} worker{'s' * (workers > 1)}"
        return f"{said}: {self.reason}." if self.reason else f"{said}."

    @property
    def epoch_batches(self) -> int | None:
        """The batches in an epoch, if that is known."""
        return self.data.batches or -(-self.data.rows // self.batch_size) or None
