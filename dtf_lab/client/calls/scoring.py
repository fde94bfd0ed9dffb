"""`evaluate` and `explain` on the cluster. Importing this loads TensorFlow."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from dtf_lab.client.calls import keras_inputs, prepared
from dtf_lab.client.jobs.job import Job
from dtf_lab.client.models import encodings
from dtf_lab.client.models.importances import Importances
from dtf_lab.client.models.trained import TrainedModel, history_frame
from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.rows import Rows, new_order
from dtf_lab.data.feed.survey import EncodingRequest
from dtf_lab.data.options import (
    DataNeeds,
    FeedOptions,
    Name,
    ScoreKeywords,
    Transform,
    names_in,
)
from dtf_lab.data.sources.engines import DaskEngine
from dtf_lab.driver.evaluation import Evaluation, Scoring, permute
from dtf_lab.driver.feed.opening import with_own_weights
from dtf_lab.driver.fit.callbacks import model_copy, watching
from dtf_lab.driver.link import Link
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.networks import hub, keras_internals, metric_objects
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.tracing.logs import as_in_keras
from dtf_lab.plan.resolve import KERAS_BATCH
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.status import WORKER


def require_trained(trained: Any) -> TrainedModel:
    if not isinstance(trained, TrainedModel):
        raise ArgumentError(
            f"Expected a Keras model, or what fit or load returns, not {type(trained).__name__}."
        )
    return trained


def network_encoding(
    link: Link, network: Any, data: Any, options: FeedOptions, kept: Sequence[Name] = ()
) -> Encoding:
    """Return the encoding that a Keras model was trained with, or else find one."""
    source, options = prepared.source_of(link, data), replace(options, shuffle=False)
    if known := encodings.encoding_for(network, source):
        return known
    if hasattr(source.meta, "columns") and not (options.features or options.transform):
        targets = names_in(options.label) + names_in(options.weight)
        columns = [name for name in source.meta if name not in targets]
        inputs = [one.name for one in getattr(network, "inputs", None) or []]
        if inputs and all(name in columns for name in inputs):
            options = replace(options, features={name: name for name in inputs})
        else:  # The columns that are kept are no features, unless there are no others.
            options = replace(options, features=[c for c in columns if c not in kept] or columns)
    if features := prepared.text_input(network, source, options):
        options = replace(options, features=features)
    request, engine = EncodingRequest(needs=DataNeeds(as_given=True)), DaskEngine(link.client)
    rows = Rows.open(
        source, options, engine, threading.Event(), request=request, order=new_order(options)
    )
    with contextlib.closing(rows):
        return rows.encoding


def evaluate(
    link: Link,
    trained: Any,
    data: Any,
    steps: int | None,
    given: Mapping[str, Any],
    callbacks: Sequence[Any] | None = None,
) -> dict[str, Any]:
    network = trained.model if isinstance(trained, TrainedModel) else trained
    data, size = keras_inputs.first_steps(network, data, steps, given.get("batch_size"), "steps")
    given = {key: one for key, one in {**given, "batch_size": size}.items() if one is not None}
    pipeline = keras_inputs.pipeline_of(data, False, steps, "steps", callbacks)
    allowed = ("batch_size", "seed") if pipeline else tuple(ScoreKeywords.__annotations__)
    options = FeedOptions.parse(given, allowed)
    if (given_model := trained if isinstance(trained, keras.Model) else None) is not None:
        if not trained.compiled:
            raise ArgumentError("The model is not compiled. Call model.compile(loss=...) first.")
        encoding = pipeline.encoding if pipeline else network_encoding(link, trained, data, options)
        trained = TrainedModel(trained, encoding, history_frame([]))
    if pipeline:
        blueprint = require_trained(trained)._blueprint(trains=False)
        evaluation = Evaluation(blueprint, pipeline.encoding, pipeline, options, steps)
    else:
        evaluation = _of_rows(link, trained, data, {**given, "shuffle": False}, "evaluate")
        if not evaluation.options.transform:
            encoding = with_own_weights(evaluation.encoding, evaluation.source)
            evaluation = replace(evaluation, encoding=encoding)
    evaluation = replace(evaluation, as_one_worker=True)
    logs, scoring = _scored(link, trained.model, evaluation, model_copy.checked(callbacks))
    if given_model is not None:  # As in Keras, metrics, seeds and stateful layers have moved on.
        metric_objects.show(given_model, scoring.tally)
        own = variables.state_of(given_model)
        for patch in (one for one in scoring.changes if one.name in own):
            own[patch.name].assign(patch.values)
    return logs


def _needs_one_worker(network: Any) -> bool:
    """Whether its batches depend on each other, or a metric's state may be no sum."""
    is_stateful = any(
        getattr(one, "stateful", False) for one in keras_internals.all_layers(network)
    )
    own_classes = (one for one in user_code.custom_objects(network) if isinstance(one, type))
    own_metrics = (one for one in own_classes if issubclass(one, keras.Metric))
    is_unknown = any(
        not (issubclass(one, keras.metrics.Mean) or one.__module__.startswith("dtf_lab."))
        for one in own_metrics
    )
    return is_stateful or is_unknown or bool(network.run_eagerly)


def _scored(
    link: Link, network: Any, evaluation: Evaluation, callbacks: list[Any]
) -> tuple[dict[str, Any], Scoring]:
    """Return the logs and the scoring that has ended. The callbacks run in this thread."""
    workers = 1 if _needs_one_worker(network) else None
    remote = RemoteJob(link, NodeRequest("evaluate", (WORKER,), workers))
    steps = evaluation.steps or getattr(evaluation.source, "batches", 0) or None
    listeners = keras.callbacks.CallbackList(
        callbacks, model=network, verbose=0, epochs=1, steps=steps
    )

    def notify(hook: str, number: int, logs: dict[str, Any]) -> bool:
        job._caller.ask(partial(getattr(listeners, hook), number, as_in_keras(logs)), remote.stop)
        return bool(network.stop_evaluating)

    is_watched = any(map(watching.watches_test_batches, callbacks))
    scoring = Scoring(notify if is_watched else None, network.steps_per_execution)
    job = Job("evaluate", partial(replace(evaluation, measure=scoring).run, remote), remote.stop)
    network.stop_evaluating = False
    listeners.on_test_begin()
    listeners.on_test_end(as_in_keras(logs := job._block()))
    return logs, scoring


def explain(link: Link, trained: Any, data: Any, transform: Transform) -> Importances:
    evaluation = _of_rows(link, trained, data, {"seed": 0, "transform": transform}, "explain")
    remote = RemoteJob(link, NodeRequest("evaluate", (WORKER,)))
    work = partial(replace(evaluation, measure=permute).run, remote)
    return Importances(Job("evaluate", work, remote.stop)._block())


def _of_rows(
    link: Link, trained: Any, data: Any, given: Mapping[str, Any], call: str
) -> Evaluation:
    encoding, model = require_trained(trained)._encoding, trained._plan.model
    is_large = hub.preprocesses(trained.model) or any(f.form == "image" for f in encoding.fields)
    is_as_in_keras = encoding.fields[0].nested and call == "evaluate"
    options = FeedOptions.parse(
        {"batch_size": KERAS_BATCH if is_large or is_as_in_keras else 1024, **given}
    )
    rows = model.rows_to_score(data, options.transform, call)
    prepared.require_same_columns(options := model.feed_options(options), encoding)
    source = prepared.source_for(link, rows, encoding, given.get("transform"), call)
    return Evaluation(trained._blueprint(trains=False), encoding, source, options)
