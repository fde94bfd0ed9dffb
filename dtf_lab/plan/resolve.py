"""`resolve`, the one function that turns what is known about a fit into its `Plan`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from dtf_lab.common.errors import ArgumentError, listing
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.feed.splits import Holdout
from dtf_lab.data.options import FeedOptions
from dtf_lab.models.base import DataFacts, FitSize, Model, ModelFacts, Pace
from dtf_lab.networks.state import WHOLE_BATCHES, StepFacts
from dtf_lab.plan import workers as worker_choice
from dtf_lab.plan.options import INHERITED, OF_EACH_FIT, FitOptions
from dtf_lab.plan.plan import Plan
from dtf_lab.plan.schedule import RateControl, Schedule

_MOST_EPOCHS, _LIKELY_EPOCHS = 1000, 40  # Under epochs="auto".
KERAS_BATCH, _USUAL_BATCH, _LARGEST_BATCH = 32, 256, 4096
_ENOUGH_UPDATES, _MANY_UPDATES = 200, 2000  # In an epoch.
_XLA_PAYS_SECONDS = 20
_UNHARMED_BY_LAG = 3  # In ps mode, more workers than this need a lower rate.
_REGRESSION = re.compile(r"ms[el]e?|ma[ep]e?|mean_?(squared|absolute).*|huber|log_?cosh", re.I)


@dataclass(frozen=True)
class Facts:
    """What is known about a fit besides its options and its model. It grows as the fit starts."""

    data: DataFacts = field(default_factory=DataFacts)
    encoding: Encoding | None = None
    order: RowOrder | None = None
    prepared: FeedOptions | None = None  # Those with which prepared rows were made.
    workers: int = 1  # Those that the fit holds.
    has_ps: bool = True
    xla: bool = True  # The setting.
    step: StepFacts = field(default_factory=StepFacts)
    callback_sets_rate: bool = False
    is_trial: bool = False
    seed: int | None = None  # For a fit whose call gives none.
    split_made: float | None = None  # A validation_split that has been cut from arrays already.
    previous: Plan | None = None  # That of the trained model which the fit continues.
    members: int = 1  # The networks of that model which go on.
    resumed: Plan | None = None  # That of the checkpoint from which the fit resumes.


def resolve(given: Mapping[str, Any], model: Model, facts: Facts) -> Plan:
    """Return the plan for a fit, or refuse a fit that cannot work.

    It is called again whenever more facts are known: before the data is opened, after that, and
    after the step has been traced. Trials and folds call it with some options changed.

    Args:
        given: The keyword arguments of `fit`.
    """
    if facts.previous and given.get("folds") not in (None, facts.members):
        raise ArgumentError("folds needs a new model: a trained one has seen the held-out rows.")
    passed_on, given = _passed_on(given, facts), with_inherited(given, facts)
    options, resumed = FitOptions.parse(given), facts.resumed
    data = facts.data
    if resumed and resumed.data.rows:  # An estimate of the rows may differ from run to run.
        data = replace(data, rows=resumed.data.rows, returning=resumed.data.returning)
    own = model.facts(data)
    pace = (resumed and resumed.schedule.pace) or own.pace
    if options.epochs is None:
        options = replace(options, epochs="auto" if pace else 1)
    holdout = _holdout(options, own, facts)
    _refuse_conflicts(options, holdout, facts)

    if options.mode == "ps" and not facts.has_ps:
        raise ArgumentError("mode='ps' needs ps nodes. Start some, or use mode='sync'.")
    choice, batch_size, batches_per_update = _workers_and_batch(options, pace, data, facts)
    mode, workers = choice.mode, min(choice.most_workers or facts.workers, facts.workers)
    batch_rows = (data.batch_rows or 1) if data.is_dataset else batch_size
    side_by_side = workers if mode == "local" else 1  # The batches in one step of the optimizers.
    schedule = _schedule(options, pace, max(data.rows / batch_rows / side_by_side, 1), facts)
    if mode == "ps":
        schedule = replace(schedule, peak_rate=min(_UNHARMED_BY_LAG / workers, 1))
    steps = math.ceil(data.rows / batch_rows / (1 if mode == "sync" else workers))  # By worker.
    updates = steps * schedule.epochs * (workers if mode == "ps" else 1)
    size = FitSize(
        data, batch_rows * side_by_side, updates if schedule.rate_control == "optimizer" else None
    )
    needs = own.needs
    if resumed and resumed.needs.literal:  # Its columns were read as their types said.
        needs = replace(needs, literal=True, as_given=False)
    feed = _feed(given, options, model, facts)
    return Plan(
        model=model.with_size(size),
        inherited=passed_on,
        data=data,
        feed=feed,
        needs=needs,
        holdout=holdout,
        order=_order(feed, facts),
        members=options.folds or facts.members,
        mode=mode,
        most_workers=choice.most_workers,
        workers=workers,
        reason=choice.reason,
        warns=choice.warns,
        local_steps=options.local_steps,
        batch_size=batch_size,
        batches_per_update=batches_per_update,
        validation_batch_size=options.validation_batch_size
        or options.batch_size
        or (KERAS_BATCH if (data.is_arrays or data.is_dataset) and not pace else feed.batch_size),
        steps_per_epoch=options.steps_per_epoch,
        validation_steps=options.validation_steps,
        shards_tables=facts.has_ps and (resumed is None or resumed.shards_tables),
        uses_ps=mode == "ps" or facts.step.has_sharded_tables,
        class_weight=_class_weights(options.class_weight, facts.encoding, is_built_in=bool(pace)),
        schedule=schedule,
        compiled_steps=_compiled_steps(steps, schedule, facts),
    )


def with_inherited(given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
    """Return the call's options, with those that it inherits from the fit which it continues."""
    inherited = dict(facts.previous.inherited) if facts.previous else {}
    if facts.members > 1:
        inherited["folds"] = facts.members
    dropped = []
    if facts.data.is_dataset or given.get("validation_data") is not None:
        dropped += ["validation_split", "validation_by", "folds"]
    elif "validation_split" in given:
        dropped += ["folds"] if given["validation_split"] else ["folds", "validation_by"]
    if facts.prepared:
        dropped.append("shuffle")
    return {name: value for name, value in inherited.items() if name not in dropped} | dict(given)


def _passed_on(given: Mapping[str, Any], facts: Facts) -> dict[str, Any]:
    """Return the options that a further fit inherits, also those that this call sets aside."""
    kept = {**(facts.previous.inherited if facts.previous else {}), **given}
    if facts.split_made:
        kept["validation_split"] = facts.split_made
    return {name: kept[name] for name in INHERITED if kept.get(name) is not None}


def _holdout(options: FitOptions, own: ModelFacts, facts: Facts) -> Holdout:
    chooses = options.epochs == "auto" and options.validation_data is None
    share = options.validation_split or (None if chooses else 0.0)
    by = options.validation_by if share != 0 or options.folds else None  # It may be inherited.
    holdout = Holdout(share, by, options.folds, own.held_share)
    if resumed := facts.resumed:
        return replace(holdout, usual=resumed.holdout.usual, by_value=resumed.holdout.by_value)
    return holdout


def _refuse_conflicts(options: FitOptions, holdout: Holdout, facts: Facts) -> None:
    holds_out = bool(holdout.shares(1))
    if options.epochs == "auto" and options.validation_freq != 1:
        raise ArgumentError("epochs='auto' validates after every epoch. Leave validation_freq out.")
    if isinstance(options.epochs, int) and options.epochs <= options.initial_epoch:
        raise ArgumentError(f"epochs must be more than initial_epoch={options.initial_epoch}.")
    if (options.folds or facts.members > 1) and options.checkpoint_dir is not None:
        raise ArgumentError("A fit with folds has no checkpoint_dir, also when it is continued.")
    if options.folds and facts.step.has_preprocessor:
        raise ArgumentError("folds cannot average models that each have a preprocessor.")
    if facts.data.is_dataset:
        _refuse_options_for_tables(options, holds_out)
    if options.validation_by is not None and not holds_out and _asks_for_groups(options, facts):
        raise ArgumentError(
            "validation_by needs validation_split, folds or epochs='auto', and no validation_data."
        )
    # Two classes are 0 and 1, for which any such loss is sound.
    fields = facts.encoding.fields if facts.encoding else ()
    if any(len(one.classes) > 2 for one in fields) and _REGRESSION.fullmatch(facts.step.loss):
        raise ArgumentError(
            "The label holds classes, which are numbered in sorted order, and the loss "
            f"{facts.step.loss} would take them for amounts. Use sparse_categorical_crossentropy, "
            "or map the classes to numbers of your own."
        )


def _asks_for_groups(options: FitOptions, facts: Facts) -> bool:
    """An inherited `validation_by` applies only if the continued fit holds rows out."""
    inherited = facts.previous.inherited.get("validation_by") if facts.previous else None
    return options.validation_by != inherited


def _refuse_options_for_tables(options: FitOptions, holds_out: bool) -> None:
    if holds_out and not (options.folds or options.validation_split):
        raise ArgumentError("With a dataset, epochs='auto' needs validation_data.")
    split = holds_out and ("folds" if options.folds else "validation_split")
    if option := options.feed.for_columns or (options.feed.transform and "transform") or split:
        raise ArgumentError(
            f"{option} is for tables, and for arrays that are read whole. A dataset yields the "
            "batches as the model takes them, and validation_data may be another."
        )


def _feed(given: Mapping[str, Any], options: FitOptions, model: Model, facts: Facts) -> FeedOptions:
    epochs = options.epochs if isinstance(options.epochs, int) else _MOST_EPOCHS
    feed = replace(options.feed, epochs=epochs - options.initial_epoch)
    if (prepared := facts.prepared) is None:
        return model.feed_options(feed)
    # Prepared rows bring their own options. A call may repeat them, but not change them.
    for name in given.keys() & {*feed.names()} - {*OF_EACH_FIT}:
        if (own := getattr(prepared, name)) != getattr(feed, name):
            raise ArgumentError(
                f"The rows were prepared with {name}={own!r}. Leave it out here, or prepare them "
                "again."
            )
    return replace(prepared, **{name: getattr(feed, name) for name in OF_EACH_FIT})


def _order(feed: FeedOptions, facts: Facts) -> RowOrder | None:
    if facts.order or not (facts.resumed and facts.resumed.order):
        return facts.order
    return (
        facts.resumed.order if feed.seed is None else replace(facts.resumed.order, seed=feed.seed)
    )


def _workers_and_batch(
    options: FitOptions, pace: Pace | None, data: DataFacts, facts: Facts
) -> tuple[worker_choice.Choice, int, int]:
    """Return the choice of workers, the rows behind an update, and the plan's `batches_per_update`.

    The batch of the user's own model never depends on the workers, and a built-in model's workers
    never depend on the batch.
    """
    workers = min(options.workers or facts.workers, facts.workers)
    kept = _resumed_batch(options, pace, data, facts.resumed, workers)
    size, batches = kept or (options.batch_size or _usual_batch(data), 1)
    if batches > 1:  # Its updates were made by all of these workers.
        options = replace(options, workers=options.workers or facts.workers)
    rows = data.batch_rows if data.is_dataset else size
    choice = worker_choice.choose(options, pace, facts.step, data, rows, facts.workers)
    if data.is_dataset:
        return choice, WHOLE_BATCHES, batches if choice.mode == "sync" else 1
    if pace and not (kept or options.batch_size):
        size = _paced_batch(options, pace, data, min(choice.most_workers or workers, workers))
    return choice, size, batches


def _usual_batch(data: DataFacts) -> int:
    """A small table gets Keras's batch, and a large one a batch that pays for many workers."""
    if data.is_arrays:
        return KERAS_BATCH
    modest = min(data.rows // _ENOUGH_UPDATES, _USUAL_BATCH)
    return max(KERAS_BATCH, modest, min(data.rows // _MANY_UPDATES, _LARGEST_BATCH))


def _paced_batch(options: FitOptions, pace: Pace | None, data: DataFacts, workers: int) -> int:
    """Return the batch of a built-in model that starts on so many workers."""
    sharing = workers if options.mode in (None, "sync") else 1
    if pace and options.epochs == "auto":
        if pace.batch_per_worker:
            return pace.batch_rows * sharing
        return max(pace.batch_rows // (workers if options.mode == "local" else 1), 1)
    least = math.ceil(KERAS_BATCH / workers)
    return sharing * min(max(data.rows // _ENOUGH_UPDATES // workers, least), _USUAL_BATCH)


def _resumed_batch(
    options: FitOptions, pace: Pace | None, data: DataFacts, resumed: Plan | None, workers: int
) -> tuple[int, int] | None:
    """Return a checkpoint's batch and `batches_per_update`, unless the call names another."""
    if resumed is None:
        return None
    if resumed.workers:
        named = resumed.batch_size // resumed.batches_per_update
        is_same = data.is_dataset or options.batch_size in (None, named)
        return (resumed.batch_size, resumed.batches_per_update) if is_same else None
    # Before format 7, a checkpoint knew at most the batch of each worker, and not their number.
    sharing, is_paced = (
        workers if options.mode in (None, "sync") else 1,
        pace and options.epochs == "auto",
    )
    each = options.batch_size or (0 if is_paced else resumed.batch_size)
    if is_paced and not each:
        return None
    return each * sharing or _paced_batch(options, pace, data, workers), sharing


def _schedule(options: FitOptions, pace: Pace | None, updates: float, facts: Facts) -> Schedule:
    stops_early, resumed = options.epochs == "auto", facts.resumed
    rate_control: RateControl = "optimizer"
    if pace and (
        facts.callback_sets_rate or (resumed and resumed.schedule.rate_control == "callback")
    ):
        rate_control = "callback"
    elif pace and (stops_early or options.time_limit):
        rate_control = "driver"
    last_epoch = options.epochs if isinstance(options.epochs, int) else _MOST_EPOCHS
    schedule = Schedule(
        epochs=last_epoch - options.initial_epoch,
        initial_epoch=options.initial_epoch,
        epoch_updates=updates,
        stops_early=stops_early,
        time_limit=options.time_limit,
        validation_freq=options.validation_freq,
        validates_last=facts.is_trial,
        pace=pace,
        rate_control=rate_control,
    )
    return replace(schedule, epochs=schedule.paced_epochs) if pace and stops_early else schedule


def _compiled_steps(epoch_steps: int, schedule: Schedule, facts: Facts) -> int:
    is_hurried = (schedule.time_limit or math.inf) < _XLA_PAYS_SECONDS
    # A dataset's batches may all differ in shape, and each shape would be compiled.
    if is_hurried or facts.data.is_dataset or not facts.xla:
        return 0
    epochs = min(schedule.epochs, _LIKELY_EPOCHS) if schedule.stops_early else schedule.epochs
    return epoch_steps * epochs


def _class_weights(
    given: Any, encoding: Encoding | None, is_built_in: bool
) -> dict[int, float] | None:
    """Return the weights by class number. Those of a text label may be given by its values."""
    if not (given and encoding):
        return None
    labels, classes = encoding.role("y"), encoding.classes or []
    if len(labels) != 1 or not isinstance(given, Mapping):
        raise ArgumentError("class_weight must be a dict, and needs exactly one label.")
    if is_built_in and math.prod(labels[0].shape) > 1:  # The user's own may be one-hot.
        raise ArgumentError("class_weight needs a label with one class in each row. Leave it out.")
    weights: dict[int, float] = {}
    for key, weight in given.items():
        number = list(classes).index(key) if key in classes else key
        if not isinstance(number, Integral) or (classes and int(number) not in range(len(classes))):
            known = listing(classes) if classes else "whole numbers"
            raise ArgumentError(f"class_weight names {key!r}; the classes are {known}.")
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise ArgumentError(f"class_weight gives {key!r} the weight {weight!r}.")
        weights[int(number)] = float(weight)
    if counts := getattr(labels[0].columns[0], "counts", ()):
        # The regularization of a model that asks for the counts is meant for a mean weight of 1.
        every = [weights.get(number, 1.0) for number in range(len(counts))]
        mean = float(np.average(every, weights=counts)) or 1.0
        return {number: weight / mean for number, weight in enumerate(every)}
    return weights
