"""The client's handle on a TensorFlow cluster."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from distributed import Client

from dtf_lab.client import datasets, discovery, scoring
from dtf_lab.client.job import Job
from dtf_lab.client.progress import Progress
from dtf_lab.client.trained import TrainedModel
from dtf_lab.data.engines import DaskEngine
from dtf_lab.data.options import FeedOptions
from dtf_lab.data.pipeline import Pipeline
from dtf_lab.data.plan import Position
from dtf_lab.data.sources import as_source
from dtf_lab.driver.link import Link
from dtf_lab.driver.producer import Producer
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.protocol import links, network, parcels
from dtf_lab.protocol.errors import ArgumentError, ClusterError, JobCancelled
from dtf_lab.protocol.status import ClusterStatus, FeedStatus
from dtf_lab.readers import read


def tf_spec_of(status: ClusterStatus) -> dict[str, list[str]]:
    return {
        job: [network.address(node.host, node.port) for node in status.nodes if node.job == job]
        for job in status.counts
    }


def dask_spec_of(status: ClusterStatus) -> dict[str, list[str]]:
    return {job: [n.dask_worker for n in status.nodes if n.job == job] for job in status.counts}


class Cluster:
    """A running TensorFlow cluster. Get one from `start` or `connect`."""

    def __init__(self, link: Link, owned: bool) -> None:
        self._link, self._owned = link, owned

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        return repr(self.status())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from dtf_lab.notebook.display import bundle

        return bundle(self)

    @property
    def client(self) -> Client:
        """The Dask client."""
        return self._link.client

    @property
    def tf_spec(self) -> dict[str, list[str]]:
        """Each job name's TensorFlow servers, as `host:port`."""
        return tf_spec_of(self.status())

    @property
    def dask_spec(self) -> dict[str, list[str]]:
        """Each job name's Dask workers, in the order of `tf_spec`."""
        return dask_spec_of(self.status())

    @property
    def dashboard_link(self) -> str | None:
        """The address of the TensorFlow page, or None if Dask serves no dashboard."""
        return links.page_link(self.client, self._link.call("dashboard"))

    def status(self) -> ClusterStatus:
        """A frozen snapshot of the nodes, the job, the feeds and the verdict."""
        with contextlib.suppress(ClusterError):
            status: ClusterStatus = self._link.call("status")
            if status.id == self._link.cluster:
                return status
        return ClusterStatus(self._link.cluster)

    def logs(self, node: str | None = None) -> str:
        """The last lines that a node such as "worker/0" printed, or those of all, labelled."""
        status = self.status()
        if not status.active:
            raise ClusterError("The TensorFlow cluster has stopped, and its logs with it.")
        names = [one.name for one in status.nodes if node in (None, one.job)] or [str(node)]
        logs = self._link.call("logs", dict.fromkeys(names, 0))
        label = "{line}" if node in logs else "[{name}] {line}"
        return "\n".join(label.format(name=n, line=line) for n in logs for line in logs[n][0])

    def restart(self) -> None:
        """Give every node a new process. Running jobs and feeds are cancelled."""
        self._link.long_call("restart_cluster", self._link.cluster)

    def stop(self) -> None:
        """End all nodes. The Dask cluster is closed only if `start` made it."""
        with contextlib.suppress(ClusterError):
            self._link.long_call("stop_cluster", self._link.cluster)
        if self._owned:
            self._owned = False
            self.client.close()
            discovery.withdraw_closed()

    def _cancel(self) -> int:
        return int(self._link.long_call("cancel"))

    def feed(
        self, data: Any, name: str = "default", *, broadcast: bool = False, **feed_options: Any
    ) -> Job[int]:
        """Stream `data` into the workers' queues, for `node.dataset(name)` to read.

        The rows are divided among the consumers, or with `broadcast` go to every worker. The
        job's result is the number of rows, and comes once all of them have been queued.
        """
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"A feed's name must be text, not {name!r}.")
        options, stop = FeedOptions.parse(feed_options), threading.Event()
        pipeline = Pipeline(as_source(data, read), options, DaskEngine(self.client), stop)
        producer = Producer(self._link, name, broadcast=broadcast)

        def produce() -> int:
            with producer.reporting(), contextlib.closing(pipeline):
                pipeline.prepare(producer.group_bytes)
                return producer.produce(pipeline, Position(), options.epochs, stop)

        cancelled = JobCancelled(f"The feed {name!r} was cancelled.")
        return Job("feed", produce, stop, lambda: producer.end(cancelled))

    def feeds(self) -> dict[str, FeedStatus]:
        """The named feeds. Each has `.state`, `.ready`, `.rows_queued` and `.consumers`."""
        return {feed.name: feed for feed in self.status().feeds}

    def dataset(self, name: str = "default", timeout: float | None = None) -> Any:
        """Read a named feed in this process, as a `tf.data.Dataset`; wait `timeout` s for it."""
        return datasets.shared_dataset(self._link, name, timeout)

    def run(
        self,
        fn: Callable[..., Any],
        *args: Any,
        job: str | Sequence[str] = "worker",
        wait: bool = True,
    ) -> Any:
        """Call `fn(node, *args)` on each node of a job, or of several; return the results."""
        if not callable(fn):
            raise ArgumentError(f"run needs a function of the node, not {type(fn).__name__}.")
        parcel = parcels.pack((fn, args))
        remote = RemoteJob(self._link, "run", [job] if isinstance(job, str) else list(job))

        def call() -> list[Any]:
            with remote:
                return remote.perform_packed(remote.nodes, "run", parcel)

        running = Job("run", call, remote.stop)
        return running._block() if wait else running

    def fit(
        self,
        model: Any,
        data: Any,
        *,
        mode: str | None = None,
        validation_data: Any = None,
        callbacks: Sequence[Any] | None = None,
        class_weight: Mapping[Any, float] | None = None,
        checkpoint_dir: Any = None,
        storage_options: Mapping[str, Any] | None = None,
        wait: bool = True,
        **feed_options: Any,
    ) -> Any:
        """Train a copy of `model` on `data` and return it as a `TrainedModel`.

        `model` is a compiled Keras 3 model, a function that returns one, or a `TrainedModel`
        to continue from. `mode` is "ps", the default when there are ps nodes, or "sync".
        """
        from dtf_lab.driver.fit import Fit
        from dtf_lab.driver.request import FitRequest

        request = FitRequest.checked(
            model,
            data,
            mode=mode,
            validation_data=validation_data,
            callbacks=callbacks,
            class_weight=class_weight,
            checkpoint_dir=checkpoint_dir,
            storage_options=storage_options,
            feed_options=feed_options,
        )
        fit = Fit(self._link, request, self.status().counts)
        running = Job("fit", fit.run, fit.remote.stop)
        if not wait:
            return running
        with Progress(self.status) as progress:
            return running._block(progress.update)

    def evaluate(self, trained: TrainedModel, data: Any, **feed_options: Any) -> dict[str, Any]:
        """The model's loss and metrics on `data`, computed on the workers."""
        return scoring.evaluate(self._link, trained, data, feed_options)

    def predict(self, trained: TrainedModel, data: Any) -> Any:
        """A lazy Dask DataFrame with the index of `data` and a column per output unit."""
        return scoring.predict(self._link, trained, data)
