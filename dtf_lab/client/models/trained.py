"""A trained model together with the encoding that turns raw columns into its inputs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import dask.dataframe as dd
import pandas as pd

from dtf_lab.client.models import embeddings, encodings
from dtf_lab.client.models.history import history_frame
from dtf_lab.client.models.runners import LocalRunner
from dtf_lab.common import pickling
from dtf_lab.common.errors import ArgumentError, listing
from dtf_lab.common.formatting import format_number
from dtf_lab.common.logs import import_tensorflow
from dtf_lab.data.encoding.codecs.base import Column
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.spec import Encoding, Field
from dtf_lab.data.options import Name, Transform
from dtf_lab.driver import leases
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.models.base import PredictOptions, Runner, TrainedNetwork
from dtf_lab.networks.report import Report
from dtf_lab.plan.plan import Plan
from dtf_lab.views.model_summary import model_summary

__all__ = ["TrainedModel", "history_frame", "keep_results_apart_from", "load", "trained_from"]


_RESULTS: weakref.WeakSet[TrainedModel] = weakref.WeakSet()
_RESULTS_LOCK = threading.Lock()  # Runs add to the set from their own threads.


class TrainedModel:
    """What `fit` and `load` return.

    `model` is a plain Keras model, which no later fit changes. `history` is a DataFrame with a row
    per epoch, whose columns count by position, as in `history["loss"][-1]`.
    """

    def __init__(
        self,
        model: Any,
        encoding: Encoding,
        history: pd.DataFrame,
        plan: Plan | None = None,
        report: Report | None = None,
        builder: Callable[[Encoding], Any] | None = None,
    ) -> None:
        self.model = model
        self.history = history
        self._encoding, self._builder = encoding, builder
        self._plan, self._report = plan or Plan(), report or Report()
        self._within: dict[float, dict[str, float]] = {}  # The curves within the epochs.
        self._traced: tuple[Any, Any] | None = None

    @property
    def _network(self) -> TrainedNetwork:
        return TrainedNetwork(self.model, self._encoding, self._builder)

    @property
    def epoch(self) -> list[int]:
        """The number of each epoch in `history` as Keras counts it, from 0 or `initial_epoch`."""
        count = len(self.history)
        # The first rows may be those of a model that this one continues.
        own = self._plan.members == 1 and self._report.run.get("epoch")
        earlier = max(count - (own or count), 0)
        first = self._plan.schedule.initial_epoch or earlier
        return [*range(earlier), *range(first, first + count - earlier)]

    @property
    def classes(self) -> Any:
        """A text label's values by class number; a dict of those for several; else None."""
        return self._encoding.classes

    @property
    def run(self) -> dict[str, Any]:
        """The record of its run: the name, times, options, source, versions and seed."""
        return dict(self._report.run)

    @property
    def new_values(self) -> dict[str, int]:
        """By column, how many ids or categories were new to the model that this one continues."""
        return dict(self._report.new)

    @property
    def _figures(self) -> dict[str, float]:
        """The scores of the epoch that the weights are from."""
        epoch = min(self._report.epoch, len(self.history)) - 1
        row = self.history.iloc[epoch].items() if len(self.history) else ()
        return {name: value for name, value in row if isinstance(value, float)}

    def __repr__(self) -> str:
        figures = "".join(
            f", {name} {format_number(value)}" for name, value in self._figures.items()
        )
        best = f", best {self._report.epoch}" if 0 < self._report.epoch < len(self.history) else ""
        figures += "".join(f", {n:,} new in {name!r}" for name, n in self.new_values.items())
        return f"<TrainedModel {self.model.name}: {len(self.history)} epochs{best}{figures}>"

    def _repr_html_(self) -> str:
        from dtf_lab.views.curves import learning_curves
        from dtf_lab.views.forecasts import forecasts

        report, figures = self._report, self._figures
        scores = {
            n: (figures[f"val_{n}"], guess)
            for n, guess in report.baselines.items()
            if f"val_{n}" in figures
        }
        kinds = {column.name: column.read_as for column in self._encoding.only("x").columns}
        kinds |= dict.fromkeys(report.unused, "dropped")
        curves = learning_curves(repr(self)[1:-1], self.history, self._within)
        if (samples := report.samples) is not None:
            curves += forecasts(samples, self.predict(samples, transform=False))
        own = self._plan.model.describe()
        return curves + model_summary(
            scores, own.baseline, {**(own.columns or kinds)}, report.leaks
        )

    def _blueprint(self, trains: bool = True) -> Any:
        from dtf_lab.networks.copying.blueprint import Blueprint

        blueprint = Blueprint.of(self.model, self._builder, trains)
        return replace(blueprint, plain_loss=self._plan.model_facts.plain_loss)

    def __reduce__(self) -> tuple[Any, ...]:
        history = self.history.to_dict("records")
        outcome = Outcome(self._blueprint(), self._encoding, {}, history, self._plan, self._report)
        return _unpickled, (pickling.pack(outcome), self._within)

    def _predict(self, data: Any, options: PredictOptions, runner: Runner) -> Any:
        return self._plan.model.predict(self._network, data, options, runner)

    def _recommend(self, users: Any, k: int, exclude: Any, runner: Runner) -> Any:
        return self._plan.model.recommend(self._network, users, k, exclude, runner)

    def _write(self, path: Any, storage_options: Mapping[str, Any] | None) -> None:
        from dtf_lab.formats import saved_models

        history = self.history.to_dict("records")
        saved = saved_models.SavedModel(
            self.model, self._encoding, history, self._plan, self._report
        )
        saved_models.save(saved, path, storage_options)

    def _refuse_transform(self, given: Any, call: str) -> None:
        """A model that is handed over cannot run Python, so the user must waive the transform."""
        altered = self._encoding.only("x").altered
        if given or (altered and given is None):
            cause = f"In training, a transform changed {listing(altered)}. " if altered else ""
            raise ArgumentError(
                f"{cause}{call} cannot include a transform. With transform=False, the model takes "
                "the columns as the transform returned them."
            )

    def _predictor(self) -> Any:
        from dtf_lab.networks.inference import Predictor

        if self._traced is None or self._traced[0] is not self.model:
            self._traced = self.model, Predictor(self.model, self._encoding)
        return self._traced[1]

    def predict(
        self,
        df: Any,
        keep: Name | Sequence[Name] | None = None,
        transform: Transform = None,
    ) -> pd.DataFrame:
        """Predict in this process, from raw columns in any order. The index is kept.

        Args:
            df: A DataFrame, or arrays like those that the model was trained on.
            keep: Columns to copy beside the prediction, such as the rows' keys.
            transform: A function from DataFrame to DataFrame to apply first, as in `fit`.
                False says that the transform of the training is not wanted.
        """
        return self._predict(df, PredictOptions(keep, transform), LocalRunner(self))

    def recommend(self, users: Any, k: int = 10, exclude: Any = None) -> pd.DataFrame:
        """Each user's best items by a `recommender`, computed in this process.

        Args:
            users: A table with the user column.
            k: How many items each user gets.
            exclude: A table of the pairs of a user and an item to leave out.
        """
        return self._recommend(users, k, exclude, LocalRunner(self))

    def export(
        self,
        path: Any,
        storage_options: Mapping[str, Any] | None = None,
        transform: Literal[False] | None = None,
        k: int | None = None,
    ) -> None:
        """Write a SavedModel that takes the raw columns, and needs only TensorFlow to run.

        Its `serving_default` returns "prediction" and, for a label of classes, "class". If a
        transform changed the features in training, `transform=False` exports the model without it.
        A `recommender` answers a user with `k` items, or else 10.
        """
        from dtf_lab.networks.export import saved_model

        self._refuse_transform(transform, "export")
        serving = self._plan.model.serving(self._network, k)
        saved_model.export(self.model, self._encoding, path, storage_options, serving)

    def save(self, path: Any, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write a folder, at any fsspec URL, with `model.keras` and `dtf.json`."""
        from dtf_lab.formats import run_records
        from dtf_lab.networks.sharded_embedding import tables_of

        self._write(path, storage_options)
        leases.note_saved(tables_of(self.model))
        if "started" in self._report.run:
            run_records.note_saved(self._report.run, path)

    def log_to_mlflow(self, name: str = "model", **options: Any) -> Any:
        """Log a pyfunc model that takes raw columns, and return MLflow's `ModelInfo`.

        The `options` go to `mlflow.pyfunc.log_model`. `transform=False` is as in `export`.
        """
        from dtf_lab.client.models import mlflow_model

        self._refuse_transform(options.pop("transform", None), "log_to_mlflow")
        return mlflow_model.log(self, name, options)

    def embeddings(self, column: Name) -> dd.DataFrame:
        """The vectors of an id column, beside its ids or, if those are hashed, the `row`."""
        return embeddings.frame(self.model, self._encoding, column)


def _registered(trained: TrainedModel) -> TrainedModel:
    encodings.remember(trained.model, trained._encoding)
    with _RESULTS_LOCK:
        _RESULTS.add(trained)
    return trained


def keep_results_apart_from(model: Any) -> None:
    """Before a fit changes `model`, give a copy to each result that shares a layer with it."""
    from dtf_lab.networks.keras_internals import all_layers
    from dtf_lab.networks.tracing.tracing import built_network

    layers = {*map(id, all_layers(model))}
    with _RESULTS_LOCK:
        results = list(_RESULTS)
    for trained in results:
        if not layers.isdisjoint(map(id, all_layers(trained.model))):
            blueprint = trained._blueprint().with_own_variables()
            blueprint = replace(blueprint, is_built=not blueprint.builder)
            trained.model = built_network(blueprint, trained._encoding)
            encodings.remember(trained.model, trained._encoding)


def _trained(outcome: Outcome, network: Any) -> TrainedModel:
    encoding, history = _for_later_rows(outcome.encoding, network), history_frame(outcome.history)
    builder = outcome.blueprint.builder
    return _registered(
        TrainedModel(network, encoding, history, outcome.plan, outcome.report, builder)
    )


def _unpickled(pickled: pickling.Pickled, within: dict[float, dict[str, float]]) -> TrainedModel:
    import_tensorflow()
    from dtf_lab.networks.sharded_embedding import hold_tables, tables_of

    network = (outcome := pickling.unpack(pickled)).network()
    hold_tables(network, tuple(map(embeddings.routed, tables_of(network))))
    trained = _trained(outcome, network)
    trained._within = within
    return trained


def _for_later_rows(encoding: Encoding, model: Any) -> Encoding:
    """Let later rows come in batches of any size, and as fractions if the model takes floats."""
    types = {one.dtype for one in getattr(model, "inputs", None) or ()}

    def widened(field: Field, column: Column) -> Column:
        casts = field.role == "x" and types == {"float32"} and isinstance(column, Tensor)
        return replace(column, kind="float32") if casts and column.kind != "string" else column

    return replace(encoding.map_columns(widened), batch_rows=None)


def trained_from(outcome: Outcome, link: Link, run: str, network: Any = None) -> TrainedModel:
    """Make the model of a run. A `network` that is given holds the outcome's state already."""
    from dtf_lab.networks.sharded_embedding import hold_tables, tables_of

    network = outcome.network() if network is None else network
    if not any(table.lease.link for table in tables_of(network)):
        hold_tables(network, leases.lease_tables(link, run, tables_of(network)))
    return _trained(outcome, network)


def load(
    path: Any,
    storage_options: Mapping[str, Any] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
) -> TrainedModel:
    """Open what `TrainedModel.save` wrote. `custom_objects` is as in Keras's `load_model`."""
    import_tensorflow()
    from dtf_lab.formats import saved_models

    saved = saved_models.load(path, storage_options, custom_objects)
    history = history_frame(saved.history)
    return _registered(
        TrainedModel(saved.network, saved.encoding, history, saved.plan, saved.report)
    )
