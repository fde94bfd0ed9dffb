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
from dtf_lab.driver.evaluation import Evaluation, permute
from dtf_lab.driver.feed.opening import with_own_weights
from dtf_lab.driver.link import Link
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.networks import hub
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.status import WORKER


def _require_trained(trained: Any) -> TrainedModel:
    if not isinstance(trained, TrainedModel):
        raise ArgumentError(
            f"Expected a Keras model, or what fit or load returns, not {type(trained).__name__}."
        )
    return trained


def _encoding_for(
    link: Link, network: Any, data: Any, options: FeedOptions, kept: Sequence[Name] = ()
) -> Encoding:
    """Find an encoding for a Keras model that no fit has seen."""
    source, options = prepared.source_of(link, data), replace(options, shuffle=False)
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
    given = {key: value for key, value in given.items() if value is not None}
    data = keras_inputs.first_steps(data, steps, given.get("batch_size"), "steps")
    pipeline = keras_inputs.pipeline_of(data, False, steps, "steps")
    allowed = ("batch_size", "seed") if pipeline else tuple(ScoreKeywords.__annotations__)
    options = FeedOptions.parse(given, allowed)
    if isinstance(trained, keras.Model):
        if not trained.compiled:
            raise ArgumentError("The model is not compiled. Call model.compile(loss=...) first.")
        encoding = pipeline.encoding if pipeline else _encoding_for(link, trained, data, options)
        trained = TrainedModel(trained, encoding, history_frame([]))
    if pipeline:
        blueprint = _require_trained(trained)._blueprint(trains=False)
        return _run(link, Evaluation(blueprint, pipeline.encoding, pipeline, options, steps))
    evaluation = _of_rows(link, trained, data, {**given, "shuffle": False}, "evaluate")
    if not evaluation.options.transform:
        encoding = with_own_weights(evaluation.encoding, evaluation.source)
        evaluation = replace(evaluation, encoding=encoding)
    return _run(link, evaluation)


def explain(link: Link, trained: Any, data: Any, transform: Transform) -> Importances:
    evaluation = _of_rows(link, trained, data, {"seed": 0, "transform": transform}, "explain")
    return Importances(_run(link, replace(evaluation, measure=permute)))


def _of_rows(
    link: Link, trained: Any, data: Any, given: Mapping[str, Any], call: str
) -> Evaluation:
    encoding, model = _require_trained(trained)._encoding, trained._plan.model
    is_large = hub.preprocesses(trained.model) or any(f.form == "image" for f in encoding.fields)
    options = FeedOptions.parse({"batch_size": 32 if is_large else 1024, **given})
    rows = model.rows_to_score(data, options.transform, call)
    prepared.require_same_columns(options := model.feed_options(options), encoding)
    source = prepared.source_for(link, rows, encoding, given.get("transform"), call)
    return Evaluation(trained._blueprint(trains=False), encoding, source, options)


def _run(link: Link, evaluation: Evaluation) -> dict[Any, Any]:
    remote = RemoteJob(link, NodeRequest("evaluate", (WORKER,)))
    return Job("evaluate", partial(evaluation.run, remote), remote.stop)._block()
