"""The client's handle on a TensorFlow cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack, overload

from distributed import Client

from dtf_lab.client import shutdown
from dtf_lab.client.calls import arguments, datasets, prepared
from dtf_lab.client.calls.arguments import EvaluateKeywords, PredictKeywords
from dtf_lab.client.calls.prepared import Prepared
from dtf_lab.client.connection import addresses, discovery, keys
from dtf_lab.client.connection.addresses import (
    NETWORK_TRUSTED,
    dask_spec_of,
    tf_spec_of,
    trusts_network,
)
from dtf_lab.client.jobs.job import Job
from dtf_lab.client.jobs.runs import Run, Runs, Search, listed
from dtf_lab.client.models.importances import Importances
from dtf_lab.client.models.runners import DaskRunner
from dtf_lab.client.models.trained import TrainedModel
from dtf_lab.common import pickling
from dtf_lab.common.errors import ArgumentError, ClusterError
from dtf_lab.common.logs import import_tensorflow, warn
from dtf_lab.common.options import settings
from dtf_lab.common.options.checks import whole_number
from dtf_lab.common.options.signatures import spelled_out
from dtf_lab.data.options import (
    EncodingKeywords,
    FeedKeywords,
    FeedOptions,
    ScoreKeywords,
    Transform,
)
from dtf_lab.driver.link import Link
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.plan.options import OF_EACH_FIT, FitKeywords, FitOptions
from dtf_lab.protocol.job_names import checked_counts, count_warnings
from dtf_lab.protocol.messages import Step
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.status import WORKER, FeedStatus
from dtf_lab.protocol.to_hosts import RunFunction
from dtf_lab.protocol.to_scheduler import (
    Adapt,
    CancelAll,
    DashboardPage,
    IdleGpus,
    Logs,
    OpenServers,
    RestartCluster,
    Scale,
    Status,
)
from dtf_lab.views.status_table import ShownStatus

if TYPE_CHECKING:
    import tensorflow as tf

T = TypeVar("T")


class Cluster:
    """A running TensorFlow cluster. Get one from `start` or `connect`."""

    def __init__(self, link: Link, owned: bool) -> None:
        self._line, self._owned = link, owned
        self._rescued: list[Run[Any]] = []
        self._follows = False  # A notebook's `dtf` stands for whichever cluster its scheduler has.

    @property
    def _link(self) -> Link:
        link = self._line
        if self._follows:
            with contextlib.suppress(ClusterError):
                if (status := link.call(Status())).active and status.id != link.cluster:
                    link.cluster = status.id
                    link.runs.clear()
        return link

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self.status())

    def _repr_html_(self) -> str:
        return self.status()._repr_html_()

    @property
    def client(self) -> Client:
        """The Dask client."""
        return self._link.client

    @property
    def tf_spec(self) -> dict[str, list[str]]:
        """Each job name's TensorFlow servers, as `host:port`."""
        if self.status().active:
            self._open_servers()
        return tf_spec_of(self.status())

    @property
    def dask_spec(self) -> dict[str, list[str]]:
        """Each job name's Dask workers, in the order of `tf_spec`."""
        return dask_spec_of(self.status())

    @property
    def dashboard_link(self) -> str | None:
        """The address of the TensorFlow page, or None if Dask serves no dashboard."""
        return addresses.page_link(self.client, self._link.call(DashboardPage()))

    def status(self) -> ShownStatus:
        """A frozen snapshot of the nodes, the job, the feeds and the verdict."""
        with contextlib.suppress(ClusterError):  # With no scheduler, there is no cluster.
            status = self._link.call(Status())
            if status.id == self._link.cluster:
                return ShownStatus(**vars(status))
        return ShownStatus(self._link.cluster)

    def logs(self, node: str | None = None) -> str:
        """The last lines that a node such as "worker/0" printed, or those of all, labelled."""
        status = self.status()
        if not status.active:
            raise ClusterError("The TensorFlow cluster has stopped, and its logs with it.")
        names = [one.name for one in status.nodes if node in (None, one.job)] or [str(node)]
        logs = self._link.call(Logs(dict.fromkeys(names, 0)))
        label = "{line}" if node in logs else "[{name}] {line}"
        return "\n".join(label.format(name=n, line=line) for n in logs for line in logs[n][0])

    def _open_servers(self) -> None:
        for text in self._link.long_call(OpenServers(self._link.cluster)):
            warn(text)

    @property
    def runs(self) -> Runs:
        """Every fit and trial on this cluster, from any client, oldest first."""
        return listed(self._link)

    def scale(self, **jobs: int) -> None:
        """Change the number of nodes, as in `scale(worker=8)`. A fit goes on with the new ones."""
        if not jobs:
            raise ArgumentError("Say how many nodes, as in scale(worker=8).")
        warned = trusts_network(self.client, self.status())
        self._link.long_call(Scale(self._link.cluster, jobs))
        status = self.status()
        for text in count_warnings(status.counts) + self._link.call(IdleGpus()):
            warn(text)
        if trusts_network(self.client, status) and not warned:
            warn(NETWORK_TRUSTED)

    def adapt(self, minimum: int = 1, maximum: int | None = None) -> None:
        """Keep one worker on each Dask worker as those come and go, until `scale` is called.

        While there is no Dask worker at all, a fit waits for one.
        """
        limit, least = settings.count("max-nodes", 1), max(whole_number("minimum", minimum, 0), 1)
        most = limit if maximum is None else whole_number("maximum", maximum, least)
        checked_counts({WORKER: most}, limit)
        self._link.call(Adapt(self._link.cluster, least, most))

    def restart(self) -> None:
        """Give every node a new process. Running jobs and feeds are cancelled."""
        self._link.long_call(RestartCluster(self._link.cluster))

    def stop(self, discard: bool = False) -> None:
        """End all nodes. The Dask cluster is closed only if `start` made it.

        Sharded tables that exist only on the cluster are first copied elsewhere, or else it keeps
        running and an error says why. `discard=True` lets them go.
        """
        closes_dask = self._owned and bool(self.client.cluster)
        self._rescued += shutdown.stop(self._link, closes_dask, bool(discard))
        if self._owned:
            self._owned = False
            if closes_dask:
                keys.forget(self.client.cluster.scheduler_address)
            self.client.close()
            discovery.withdraw_closed()

    def _cancel(self) -> int:
        return self._link.long_call(CancelAll())

    @spelled_out(FeedOptions)
    def feed(
        self,
        data: Any,
        name: str = "default",
        *,
        broadcast: bool = False,
        **feed_options: Unpack[FeedKeywords],
    ) -> Job[int]:
        """Stream `data` into the workers' queues, for `node.dataset(name)` to read.

        The job's result is the number of rows, and comes once all of them have been queued.

        Args:
            data: A Dask, pandas or Spark DataFrame, arrays, a path, or a list of those.
            name: What consumers ask for.
            broadcast: Whether every worker gets all rows. Otherwise they are divided.
        """
        return datasets.named_feed(self._link, data, name, broadcast, feed_options)

    @spelled_out(FeedOptions, but=OF_EACH_FIT)
    def prepare(
        self,
        data: Any,
        *,
        name: str | None = None,
        model: Any = None,
        **feed_options: Unpack[EncodingKeywords],
    ) -> Prepared:
        """Read, count and encode `data` once, and keep its rows until `release` or `stop`.

        Args:
            data: Anything that `fit` takes.
            name: What `prepared` calls it. It replaces an earlier one of that name.
            model: `tabular()` or a `TrainedModel`, to encode the rows as that needs them.
        """
        return prepared.prepare(self._link, data, name, model, feed_options)

    @property
    def prepared(self) -> Mapping[str, Prepared]:
        """What `prepare` has left on this cluster, from any client, by name."""
        return prepared.PreparedByName(self._link)

    def feeds(self) -> dict[str, FeedStatus]:
        """The named feeds. Each has `.state`, `.ready`, `.rows_queued` and `.consumers`."""
        return {feed.name: feed for feed in self.status().feeds}

    def dataset(self, name: str = "default", timeout: float | None = None) -> tf.data.Dataset:
        """Read a named feed in this process, as a `tf.data.Dataset`; wait `timeout` s for it."""
        return datasets.shared_dataset(self._link, name, timeout)

    def _on_nodes(self, step: Step[T], jobs: Sequence[str]) -> tuple[Job[list[T]], RemoteJob]:
        pickled, remote = (
            pickling.pack(step),
            RemoteJob(self._link, NodeRequest("run", tuple(jobs))),
        )

        self._open_servers()

        def call() -> list[T]:
            with remote:
                return remote.perform_packed(remote.allocation.nodes, pickled, own_code=True)

        return Job("run", call, remote.stop), remote

    @overload
    def run(
        self,
        fn: Callable[..., T],
        *args: Any,
        job: str | Sequence[str] = ...,
        wait: Literal[True] = ...,
    ) -> list[T]: ...
    @overload
    def run(
        self, fn: Callable[..., T], *args: Any, job: str | Sequence[str] = ..., wait: Literal[False]
    ) -> Job[list[T]]: ...
    def run(
        self,
        fn: Callable[..., T],
        *args: Any,
        job: str | Sequence[str] = "worker",
        wait: bool = True,
    ) -> list[T] | Job[list[T]]:
        """Call `fn(node, *args)` on each node of a job name, or of several; return the results.

        With `wait=False`, return a `Job` at once.
        """
        if not callable(fn):
            raise ArgumentError(f"run needs a function of the node, not {type(fn).__name__}.")
        running, remote = self._on_nodes(
            RunFunction(fn, args), [job] if isinstance(job, str) else job
        )
        return running._block() if wait else running._start(remote.begun)

    @overload
    def fit(
        self,
        model: Any,
        data: Any = ...,
        y: Any = ...,
        *in_order: Any,
        x: Any = ...,
        sample_weight: Any = ...,
        wait: Literal[True] = ...,
        detach: Literal[False] = ...,
        **options: Unpack[FitKeywords],
    ) -> TrainedModel: ...
    @overload
    def fit(
        self,
        model: Any,
        data: Any = ...,
        y: Any = ...,
        *in_order: Any,
        x: Any = ...,
        sample_weight: Any = ...,
        wait: Literal[False],
        detach: bool = ...,
        **options: Unpack[FitKeywords],
    ) -> Run[TrainedModel]: ...
    @overload
    def fit(
        self,
        model: Any,
        data: Any = ...,
        y: Any = ...,
        *in_order: Any,
        x: Any = ...,
        sample_weight: Any = ...,
        wait: bool = ...,
        detach: Literal[True],
        **options: Unpack[FitKeywords],
    ) -> Run[TrainedModel]: ...
    @spelled_out(FeedOptions, FitOptions, order=arguments.FIT_ORDER)
    def fit(
        self,
        model: Any,
        data: Any = None,
        y: Any = None,
        *in_order: Any,
        x: Any = None,
        sample_weight: Any = None,
        wait: bool = True,
        detach: bool = False,
        **options: Unpack[FitKeywords],
    ) -> TrainedModel | Run[TrainedModel]:
        """Train `model` on `data`, as Keras's `fit` does, and return a `TrainedModel` of it.

        Args:
            model: A compiled Keras 3 model, a function that returns one, or a `TrainedModel`.
            data: A table, a path, arrays, a `tf.data.Dataset` or a `PyDataset`.
            y: The labels, where `data` is the inputs' arrays.
            x: Keras's name for `data`.
            sample_weight: A weight for each row of those arrays.
            wait: False returns a `Run` at once.
            detach: True returns a `Run` at once, which goes on without this process.
        """
        import_tensorflow()
        from dtf_lab.client.calls import fitting, keras_inputs

        data = arguments.inputs(data, x)
        given = arguments.of_fit(data, in_order, options, sample_weight)
        data = keras_inputs.joined(data, y, given.pop("sample_weight", None))
        request = fitting.request_for(self._link, model, data, given, self.status().counts)
        run = fitting.start_fit(self._link, replace(request, detached=bool(detach)), wait)
        if detach or not wait:
            return run
        return fitting.wait_for(run, self.status, request)

    @overload
    def search(
        self,
        model: Callable[..., Any],
        data: Any,
        *,
        trials: int,
        metric: str = ...,
        study: Any = ...,
        direction: Literal["minimize", "maximize"] | None = ...,
        detach: Literal[False] = ...,
        **fit_options: Unpack[FitKeywords],
    ) -> Search: ...
    @overload
    def search(
        self,
        model: Callable[..., Any],
        data: Any,
        *,
        trials: int,
        metric: str = ...,
        study: Any = ...,
        direction: Literal["minimize", "maximize"] | None = ...,
        detach: Literal[True],
        **fit_options: Unpack[FitKeywords],
    ) -> Run[Search]: ...
    @spelled_out(
        FeedOptions, FitOptions, but=("checkpoint_dir", "storage_options", "folds"), workers=1
    )
    def search(
        self,
        model: Callable[..., Any],
        data: Any,
        *,
        trials: int,
        metric: str = "val_loss",
        study: Any = None,
        direction: Literal["minimize", "maximize"] | None = None,
        detach: bool = False,
        **fit_options: Unpack[FitKeywords],
    ) -> Search | Run[Search]:
        """Train many models side by side, each on `workers` of its own, as Optuna suggests.

        Args:
            model: A function from an Optuna trial to a compiled Keras 3 model.
            data: Anything that `fit` takes. It is read and encoded once for all trials.
            trials: How many trials to add to the study.
            metric: The column of a fit's history that judges a trial.
            study: An Optuna study, with your own sampler, pruner, direction and storage.
            direction: "minimize" or "maximize". None asks the Keras metric.
            detach: True returns a `Run` at once, which goes on without this process.
        """
        import_tensorflow()
        from dtf_lab.client.calls import fitting

        request = fitting.search_request(
            self._link,
            model,
            data,
            trials,
            metric,
            study,
            direction,
            fit_options,
            self.status().counts,
        )
        request = replace(request, fit=replace(request.fit, detached=bool(detach)))
        return fitting.search(self._link, request, self.status)

    @overload
    def evaluate(
        self,
        trained: Any,
        data: Any = ...,
        y: Any = ...,
        *,
        x: Any = ...,
        return_dict: Literal[True] = ...,
        **options: Unpack[EvaluateKeywords],
    ) -> dict[str, Any]: ...
    @overload
    def evaluate(
        self,
        trained: Any,
        data: Any = ...,
        y: Any = ...,
        *in_order: Any,
        x: Any = ...,
        return_dict: bool = ...,
        **options: Unpack[EvaluateKeywords],
    ) -> Any: ...
    @spelled_out(
        FeedOptions,
        arguments.EvaluateArguments,
        only=(*ScoreKeywords.__annotations__, *arguments.EVALUATE_ORDER),
        order=arguments.EVALUATE_ORDER,
    )
    def evaluate(
        self,
        trained: Any,
        data: Any = None,
        y: Any = None,
        *in_order: Any,
        x: Any = None,
        **options: Any,
    ) -> Any:
        """The model's loss and metrics on `data`, computed on the workers.

        Args:
            trained: What `fit` or `load` returned, or any compiled Keras model.
            data: Anything that `fit` takes, with the same columns.
            y: The labels, where `data` is the inputs' arrays.
            x: Keras's name for `data`.
        """
        import_tensorflow()
        from dtf_lab.client.calls import keras_inputs, scores, scoring

        own, given = arguments.of_evaluate(in_order, options)
        data = keras_inputs.joined(arguments.inputs(data, x), y, own.sample_weight)
        logs = scoring.evaluate(self._link, trained, data, own.steps, given, own.callbacks)
        return scores.as_asked(trained, logs, own)

    def explain(self, trained: TrainedModel, data: Any, transform: Transform = None) -> Importances:
        """By how much the loss rises when each raw column's values are shuffled among the rows.

        Args:
            trained: What `fit` or `load` returned.
            data: Anything that `fit` takes, with the label. Held-out rows say the most.
            transform: As in `predict`.
        """
        import_tensorflow()
        from dtf_lab.client.calls import scoring

        return scoring.explain(self._link, trained, data, transform)

    def recommend(self, trained: TrainedModel, users: Any, k: int = 10, exclude: Any = None) -> Any:
        """A lazy Dask DataFrame of each user's best items, with their `rank` and `score`.

        Args:
            trained: What `fit` or `load` returned for a `recommender`.
            users: A table with the user column. An unseen user gets the most popular items.
            k: How many items each user gets.
            exclude: A table of the pairs of a user and an item to leave out.
        """
        if not isinstance(trained, TrainedModel):
            raise ArgumentError("recommend needs what fit returns for a recommender.")
        return trained._recommend(users, k, exclude, DaskRunner(self._link, trained))

    @spelled_out(arguments.PredictArguments, order=arguments.PREDICT_ORDER)
    def predict(
        self,
        trained: Any,
        data: Any = None,
        *in_order: Any,
        x: Any = None,
        **options: Unpack[PredictKeywords],
    ) -> Any:
        """A lazy Dask DataFrame with the index of `data` and a column per output unit.

        A dataset, `steps`, `callbacks`, a stateful layer or outputs of varying shape make it run
        at once and in this process. Column names in the place of `batch_size` stand for `keep`.

        Args:
            trained: What `fit` or `load` returned, or any Keras model.
            data: A table or a path with the same feature columns, arrays, a dataset or a generator.
            x: Keras's name for `data`.
        """
        import_tensorflow()
        from dtf_lab.client.calls import predicting

        data = arguments.inputs(data, x)
        given = arguments.of_predict(data, in_order, options)
        return predicting.predict(self._link, trained, data, given)
