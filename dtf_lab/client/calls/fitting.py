"""`fit` and `search`, from the caller's arguments to a run. Importing this loads TensorFlow."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras
from distributed import LocalCluster

from dtf_lab.client.calls import keras_inputs, prepared
from dtf_lab.client.jobs.job import Job
from dtf_lab.client.jobs.progress import EpochLines, Progress
from dtf_lab.client.jobs.runs import Run, Search, listed, with_model_location
from dtf_lab.client.models import encodings
from dtf_lab.client.models.given_model import GivenModel
from dtf_lab.client.models.trained import TrainedModel, keep_results_apart_from, trained_from
from dtf_lab.common import memory, pickling
from dtf_lab.common.errors import ArgumentError, JobCancelled, TrainingFailed
from dtf_lab.common.logs import warn
from dtf_lab.common.options import settings
from dtf_lab.common.options.checks import whole_number
from dtf_lab.data.feed.prepared import PreparedRows
from dtf_lab.data.sources.base import Source
from dtf_lab.driver import detached
from dtf_lab.driver.fit.callbacks import model_copy
from dtf_lab.driver.fit.loop import Fit
from dtf_lab.driver.fit.request import FitRequest, PreviousFit
from dtf_lab.driver.folds import Folds
from dtf_lab.driver.link import Link
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.driver.search import directions, studies
from dtf_lab.driver.search.loop import Searcher, SearchRequest
from dtf_lab.formats.checkpoints import Checkpoints
from dtf_lab.models.base import Continuation, DataFacts
from dtf_lab.models.user import as_model
from dtf_lab.networks.state import StepFacts
from dtf_lab.networks.tracing import id_reads
from dtf_lab.plan.options import FitOptions
from dtf_lab.plan.resolve import Facts, resolve, with_inherited
from dtf_lab.protocol.runs import RunFacts, RunStatus
from dtf_lab.protocol.status import PS, ClusterStatus, JobKind, JobStatus


def _continued(trained: TrainedModel) -> tuple[Continuation, PreviousFit]:
    encoding, history = trained._encoding, trained.history.to_dict("records")
    going_on = trained._plan.model.continued(trained._network)
    embeddings = id_reads.paths_by_column(going_on.network, encoding)
    return going_on, PreviousFit(encoding, history, trained._report.extra_batches, embeddings)


def _earlier_fit(model: Any, source: Source) -> PreviousFit | None:
    """A Keras model keeps its encoding. As in Keras, its history and its options start anew."""
    if (encoding := encodings.encoding_for(model, source)) is None:
        return None
    return PreviousFit(encoding, [], 0, id_reads.paths_by_column(model, encoding))


def _validation(
    link: Link, model: Any, data: Any, options: FitOptions
) -> tuple[Source | None, dict[str, Any]]:
    """Return the validation data, and the options that change with it."""
    held, steps = options.validation_data, options.validation_steps
    if isinstance(held, list) and isinstance(data, tuple) and hasattr(held[-1], "shape"):
        held = tuple(held)  # Keras takes a list for a pair too.
    named = options.validation_batch_size or options.batch_size
    held, size = keras_inputs.first_steps(model, held, steps, named, "validation_steps")
    pipeline = keras_inputs.pipeline_of(held, False, steps, "validation_steps", options.callbacks)
    source = pipeline or (None if held is None else prepared.source_of(link, held))
    return source, {} if size == named else {"validation_batch_size": size}


def request_for(
    link: Link, model: Any, data: Any, given: Mapping[str, Any], counts: Mapping[str, int]
) -> FitRequest:
    """Check a call of `fit`. `counts` are the cluster's nodes by job name, if it is running."""
    facts = Facts(
        has_ps=PS in counts or not counts,
        xla=settings.flag("node.xla"),
        seed=keras_inputs.usual_seed(model),
        step=StepFacts(is_eager=bool(getattr(model, "run_eagerly", False))),
    )
    previous = None
    if isinstance(model, TrainedModel):
        going_on, previous = _continued(model)
        kind, starts = going_on.model, going_on.starts
        facts = replace(facts, previous=model._plan, members=len(starts))
    else:
        kind, start = as_model(model, reseeds=given.get("seed") is not None)
        starts = [start]
    asked = FitOptions.parse(with_inherited(given, facts))
    folder = asked.checkpoint_dir
    checkpoints = None if folder is None else Checkpoints(folder, asked.storage_options)
    resumed = checkpoints.latest_plan() if checkpoints and asked.validation_split else None
    # A checkpoint from before format 8 keeps the rows that it has held out.
    if not (resumed and resumed.holdout.share):
        data, changed = keras_inputs.with_last_rows_held_out(data, asked)
        facts = replace(facts, split_made=asked.validation_split if changed else None)
        given = {**given, **changed}
    batches, changed = keras_inputs.in_steps(data, asked)
    given = {**given, **changed}
    options = FitOptions.parse(with_inherited(given, facts))
    source: Source | None = keras_inputs.pipeline_of(
        batches, options.feed.shuffle, options.steps_per_epoch, "steps_per_epoch", options.callbacks
    )
    facts = replace(facts, data=DataFacts(is_dataset=source is not None))
    source = source or prepared.source_of(link, data)
    if (given_model := model if isinstance(model, keras.Model) else None) is not None:
        previous = _earlier_fit(model, source)
    if previous and not facts.data.is_dataset:
        prepared.require_transform(source, previous.encoding, given.get("transform"), "fit")
    if features := prepared.text_input(model, source, options.feed):
        given["features"] = features
    validation, changed = _validation(link, model, data, options)
    given, callbacks = given | changed, model_copy.checked(options.callbacks)
    facts = replace(
        facts,
        prepared=source.options if isinstance(source, PreparedRows) else None,
        callback_sets_rate=any(map(model_copy.sets_rate, callbacks)),
    )
    given |= {"callbacks": None, "validation_data": None if validation is None else True}
    try:
        feed = resolve(given, kind, facts).feed
    except ArgumentError as error:
        if batches is data:
            raise
        raise ArgumentError(f"With steps_per_epoch, arrays are fed as a dataset. {error}") from None
    if previous:
        prepared.require_same_columns(feed, previous.encoding)
    pickling.pack(options.feed.transform)
    request = FitRequest(
        given, kind, starts, facts, source, validation, previous, callbacks, checkpoints
    )
    return replace(request, given_model=given_model)


def _unstarted(remote: RemoteJob, kind: JobKind) -> RunStatus:
    return RunStatus(
        JobStatus(remote.attempt.job, kind, name=remote.name), remote.facts or RunFacts()
    )


def _detached(
    link: Link, kind: JobKind, request: FitRequest, make: Callable[[Link], Any]
) -> Run[Any]:
    if isinstance(link.client.cluster, LocalCluster):
        warn(
            "This Dask cluster was made by this kernel and ends with it, and so does the detached "
            "run. To outlive the kernel, use a cluster started elsewhere, as from the sidebar."
        )
    remote = make(link).remote
    detached.hand_over(remote, request, make)
    return Run(link, _unstarted(remote, kind))


def start_fit(link: Link, request: FitRequest, awaited: bool) -> Run[TrainedModel]:
    """Start a run. If it is `awaited`, its callbacks run in the thread that calls `wait_for`."""
    model = request.given_model if request.plan().members == 1 else None
    if model is None:
        return _started(link, replace(request, given_model=None), awaited)
    keep_results_apart_from(model)
    live = request.callbacks if awaited and not request.detached else []
    run = _started(link, replace(request, given_model=model if live else None), awaited)
    run._given_model = GivenModel(model, live)
    return run


def _started(link: Link, request: FitRequest, awaited: bool) -> Run[TrainedModel]:
    driver = Folds if request.plan().members > 1 else Fit
    if request.detached:
        return _detached(link, "fit", request, partial(driver, request=request))
    fit, before = driver(link, request), memory.resident()
    remote = fit.remote

    def work() -> TrainedModel:
        nonlocal fit
        try:
            fit.run()
        except BaseException as error:
            if outcome := fit.outcome():
                with_model_location(error, fit.remote.name, link)
                if isinstance(error, TrainingFailed):
                    error.trained = run._trained = trained_from(outcome, link, fit.remote.name)
            raise
        finally:
            outcome = fit.outcome()
            run._outcome = lambda: outcome  # The fit itself holds the data.
            run._status()
        assert outcome is not None
        run._trained = run._model_of(outcome, fit.network)
        outcome = replace(outcome, state={}, members=())  # The model has it now.
        del fit
        memory.trim_after_job(before)
        return run._trained

    run = Run(link, _unstarted(remote, "fit"), settings.inherit(work), remote.stop)
    run._outcome, fit.caller = fit.outcome, run._caller if awaited else None
    run._start(remote.begun)
    link.runs[remote.attempt.job] = link.newest_run = run
    return run


def wait_for(
    run: Run[TrainedModel], status: Callable[[], ClusterStatus], request: FitRequest
) -> TrainedModel:
    options, earlier = request.options, len(request.earlier_history)
    shown = (
        EpochLines(
            run._status,
            lambda: run.history.to_dict("records")[earlier:],
            options.initial_epoch or earlier,
        )
        if options.verbose == 2
        else Progress(status, run._known.job.id, options.verbose != 0)
    )
    try:
        with run._updating_given_model(), run._ending_on_interrupt(), shown:
            return run._block(shown.update)
    except KeyboardInterrupt as interrupt:
        raise (
            with_model_location(interrupt, run.name, run._link) if run._outcome() else interrupt
        ) from None


def search_request(
    link: Link,
    model: Any,
    data: Any,
    trials: int,
    metric: str,
    study: Any,
    direction: str | None,
    given: Mapping[str, Any],
    counts: Mapping[str, int],
) -> SearchRequest:
    studies.optuna()
    if (
        not callable(model)
        or isinstance(model, keras.Layer)
        or not inspect.signature(model).parameters
    ):
        raise ArgumentError(
            "search needs a function that takes an Optuna trial and returns a model."
        )
    if given.get("checkpoint_dir") is not None:
        raise ArgumentError("search has no checkpoint_dir. To go on later, give study a storage.")
    if given.get("folds") is not None:
        raise ArgumentError(
            "search has no folds. Fit the best trial's model with folds afterwards."
        )
    # Until a trial has made its model, the request stands for a function that has no trial yet.
    request = request_for(link, partial(model, None), data, given, counts)
    if not isinstance(metric, str):
        raise ArgumentError(f"metric must be the name of a metric, not {metric!r}.")
    pickling.pack((model, request.callbacks))
    trials = whole_number("trials", trials, 1)
    if direction not in (None, *studies.DIRECTIONS):
        raise ArgumentError(f"direction must be 'minimize' or 'maximize', not {direction!r}.")
    if study is not None:
        studies.require_fit_for(study, metric, direction or directions.of(metric, lambda: None))
    return SearchRequest(request, model, trials, metric, study, direction)


def search(
    link: Link, request: SearchRequest, status: Callable[[], ClusterStatus]
) -> Search | Run[Search]:
    now = status()
    if now.active and (request.fit.options.workers or 1) > len(now.workers):
        raise ArgumentError(f"Each trial needs more workers than the cluster's {len(now.workers)}.")
    if request.fit.detached:
        return _detached(link, "search", request.fit, partial(Searcher, request=request))
    searcher = Searcher(link, request)
    job, shown = searcher.remote.attempt.job, request.fit.options.verbose != 0
    try:
        with Progress(status, job, shown) as bar:
            Job("search", settings.inherit(searcher.run), searcher.remote.stop)._block(bar.update)
    except (KeyboardInterrupt, JobCancelled):
        if searcher.outcome() is None:
            raise
        warn("The search was stopped early. Its result holds the trials that had finished.")
    if (outcome := searcher.outcome()) is None:
        raise TrainingFailed("Every trial was cancelled or pruned before it had a model.")
    return Search(
        trained_from(outcome, link, searcher.remote.name), searcher.study, listed(link, job)
    )
