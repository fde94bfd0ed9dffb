"""Where a trained model predicts: in this process, or lazily on the cluster."""

from __future__ import annotations

import contextlib
import itertools
import operator
import random
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import tenacity
from dask.base import get_scheduler
from dask.delayed import Delayed
from distributed import get_worker

from dtf_lab.client.models import embeddings
from dtf_lab.common import pickling
from dtf_lab.common.dask_internals import DataNode, empty_partition
from dtf_lab.common.errors import ArgumentError, NodeLost, type_name
from dtf_lab.common.logs import warn
from dtf_lab.dask_worker.agent import Agent, agent_of
from dtf_lab.data import frames, nesting
from dtf_lab.data.blocks import Block
from dtf_lab.data.encoding.columns import Table
from dtf_lab.data.encoding.infer import require_columns
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.messages import Predict
from dtf_lab.data.feed.rows import Rows, new_order
from dtf_lab.data.feed.survey import EncodingRequest
from dtf_lab.data.feed.tasks import Recipe
from dtf_lab.data.options import FeedOptions
from dtf_lab.data.predictions import KERAS_BATCH, PartitionPredictor
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.composite import joined
from dtf_lab.data.sources.engines import DaskEngine
from dtf_lab.data.sources.in_memory import MemorySource
from dtf_lab.data.sources.kinds import arrays_in, as_source
from dtf_lab.driver.link import Link
from dtf_lab.models.base import Batching, PredictOptions
from dtf_lab.protocol.messages import T, ToScheduler
from dtf_lab.protocol.to_scheduler import CallWorker, WarnOnce
from dtf_lab.readers import tables

Keyed = Sequence[tuple[Any, Callable[..., Any]]]  # Tables, each with what gives it its key column.
_outlasting_losses = tenacity.retry(
    retry=tenacity.retry_if_exception_type(NodeLost),
    stop=tenacity.stop_after_attempt(5),
    wait=tenacity.wait_incrementing(1, 1),
    reraise=True,
)


def as_inputs(network: Any, encoding: Encoding | None, data: Any) -> Any:
    """Take a tuple or list of arrays for the network's inputs, unless it is `(x, y)` or parts.

    The `encoding` is None for a network that no fit has seen.
    """
    import keras

    if isinstance(data, tuple) and len(data) > 1:
        arrays = arrays_in(data)
    elif isinstance(data, list) and data:
        arrays = data
    else:
        return data
    if not all(
        hasattr(one, "dtype") or isinstance(data, tuple) for _, one in nesting.leaves(arrays)
    ):
        return data
    leaves = [one for _, one in nesting.leaves(arrays)]
    if not all(len(getattr(one, "shape", ())) for one in leaves):
        return data
    count = len(getattr(network, "inputs", None) or ())
    fields = encoding.role("x") if encoding else []
    if fields and fields[0].nested and fields[0].path and isinstance(fields[0].path[0], int):
        are_inputs = len(leaves) == len(fields)
    elif count or encoding or isinstance(network, keras.Sequential):
        are_inputs = len(leaves) == count > 1
    else:
        are_inputs = True  # A subclassed model does not say what it takes.
    return (tuple(arrays),) if are_inputs else data


def _partition_predictor(
    trained: Any, options: PredictOptions, template: Any
) -> PartitionPredictor:
    outputs = trained._predictor().outputs
    return PartitionPredictor.checked(
        trained._encoding, outputs, options.keep, options.transform, options.as_array, template
    )


class LocalRunner:
    def __init__(self, trained: Any) -> None:
        self._trained, self.routed = trained, embeddings.routed

    def table(self, data: Any, transform: Callable[..., Any] | None = None) -> pd.DataFrame:
        if not isinstance(data, pd.DataFrame):
            data = frames.as_frame(as_source(data)).compute()
        return Recipe(FeedOptions(transform=transform).travelling).apply(data, 0, 0)

    def predict_rows(self, data: Any, options: PredictOptions) -> Any:
        from dtf_lab.client.models import keras_predict

        data = data.compute() if hasattr(data, "dask") else data
        if (frame := tables.from_stream(data)) is not None:
            data = frame
        if not isinstance(data, pd.DataFrame):
            data = arrays_in(as_inputs(self._trained.model, self._trained._encoding, data))
        if not isinstance(data, pd.DataFrame | np.ndarray | tuple | dict):
            raise ArgumentError(f"predict needs a DataFrame or an array, not {type_name(data)}.")
        if keras_predict.is_needed(self._trained, Batching()):
            return keras_predict.of_rows(self._trained, data, options, Batching())
        predictor = _partition_predictor(self._trained, options, data)
        return predictor.predict(
            data, 0, [], self._trained._predictor(), lambda text, _: warn(text)
        )

    def map_groups(self, function: Callable[..., Any], key: str, tables: Keyed) -> Any:
        return function(*(keyed(table) for table, keyed in tables))


class _RemoteModel:
    """A model in a Dask graph. Its tasks encode the rows, and a node runs the network."""

    def __init__(
        self, link: Link, trained: Any, predictor: PartitionPredictor, batch_size: int | None
    ) -> None:
        self.id, self.predictor = uuid.uuid4().hex, predictor
        self._cluster, self._batch_size = link.cluster, batch_size
        # `keras.utils.set_random_seed` seeds Python's generator, so a seeded program repeats.
        self._seed = random.getrandbits(63) if trained._predictor().draws else 0
        blueprint = trained._blueprint(trains=False)
        self._pickled = pickling.pack((blueprint, predictor.encoding.bare()))

    def __dask_tokenize__(self) -> str:
        return self.id

    def _ask(self, message: ToScheduler[T], on_agent: Callable[[Agent], T]) -> T:
        try:
            dask_worker = get_worker()
        except ValueError:  # The frame is being computed on the client's own threads.
            return Link.to(self._cluster).long_call(message)
        return on_agent(agent_of(dask_worker))

    def predict(self, partition: Any, number: int, past: list[Table]) -> Any:
        def warn_once(text: str, key: str) -> None:
            notice = WarnOnce(self.id + key, text)
            self._ask(notice, lambda agent: agent.tell_scheduler(notice))

        def ask_node(request: Predict) -> Any:
            relayed = CallWorker(self._cluster, number, request)
            return self._ask(relayed, lambda agent: agent.call_any_worker(request, number))

        @_outlasting_losses
        def outlasting(request: Predict) -> Any:
            values = ask_node(request)
            return ask_node(replace(request, pickled=self._pickled)) if values is None else values

        blocks = itertools.count()

        def on_a_node(block: Block) -> Any:
            seed = self._seed, number, next(blocks)
            return outlasting(Predict(self.id, None, block, self._batch_size, seed))

        return self.predictor.predict(partition, number, past, on_a_node, warn_once)


def _predict_frame(partition: Any, model: _RemoteModel, partition_info: Any = None) -> Any:
    return model.predict(partition, (partition_info or {}).get("number", 0), [])


def _numbered(frame: pd.DataFrame, start: int) -> pd.DataFrame:
    return frame.set_axis(pd.RangeIndex(start, start + len(frame)))


def _rows(partition: Any) -> int:
    return len(nesting.first(partition))


class DaskRunner:
    def __init__(self, link: Link, trained: Any, batching: Batching | None = None) -> None:
        self._batching = batching or Batching()
        self._link, self._trained, self._engine = link, trained, DaskEngine(link.client)
        self.routed = embeddings.routed

    def table(self, data: Any, transform: Callable[..., Any] | None = None) -> dd.DataFrame:
        return frames.as_frame(as_source(data), transform)

    def predict_rows(self, data: Any, options: PredictOptions) -> Any:
        from dtf_lab.client.models import keras_predict

        trained, batching = self._trained, self._batching
        source = as_source(as_inputs(trained.model, trained._encoding, data))
        if keras_predict.is_needed(trained, batching):
            found = keras_predict.of_rows(trained, self._gathered(source), options, batching)
            return keras_predict.on_dask(found)
        size = batching.batch_size or KERAS_BATCH
        source = source.in_batches(size)
        predictor = replace(_partition_predictor(trained, options, source.meta), batch_size=size)
        remote = _RemoteModel(self._link, trained, predictor, batching.batch_size)
        model = dask.delayed(remote, name=f"dtf-model-{remote.id}")
        encoding, template = predictor.encoding, pd.DataFrame(columns=predictor.keep)
        if isinstance(source.meta, pd.DataFrame):
            template = source.meta
            require_columns([] if predictor.transform else encoding.column_names, template.columns)
        meta = None if options.as_array else predictor.empty_frame(template)
        if source.frame is None or encoding.window or options.as_array:
            return self._predict_partitions(source, model, predictor, meta)
        used = list(dict.fromkeys([*encoding.column_names, *predictor.keep]))
        inputs = source.frame if predictor.transform else source.frame[used]
        return inputs.map_partitions(_predict_frame, model, meta=meta, enforce_metadata=False)

    def _gathered(self, source: Source) -> Any:
        """Return all of a source's rows in this process."""
        if isinstance(source, MemorySource):
            return source.data
        with contextlib.closing(source):
            source.open(self._engine)
            parts = []
            for index in range(source.partitions):
                graph, (key,) = source.graph([index])
                parts.append(Delayed(key, graph, layer=None))
            rows = joined(*self._link.client.compute(parts, sync=True))
        is_numbered = isinstance(rows, pd.DataFrame) and not source.has_index
        return _numbered(rows, 0) if is_numbered else rows

    def _predict_partitions(
        self, source: Source, model: Any, predictor: PartitionPredictor, meta: Any
    ) -> Any:
        """For what is no Dask DataFrame, and for windows, which need the partitions before."""
        transform, compute = predictor.transform, self._link.client.compute
        options = FeedOptions(shuffle=False, transform=transform.function if transform else None)
        request = EncodingRequest(predictor.encoding, also=predictor.keep, regroups=False)
        stop, order = threading.Event(), new_order(options)
        rows = Rows.open(source, options, self._engine, stop, request=request, order=order)
        with contextlib.closing(rows):
            parts, lengths = [], []
            for index in range(rows.source.partitions):
                graph, (key,) = rows.source.graph([index])
                partition, past = Delayed(key, graph, layer=None), rows.survey.past(index)
                parts.append(dask.delayed(_RemoteModel.predict)(model, partition, index, past))
                lengths.append(dask.delayed(_rows)(partition))
            lengths = rows.source.lengths() or lengths
            if predictor.as_array:
                counted = [dask.delayed(_rows)(part) for part in parts] if transform else lengths
                return self._arrays(parts, compute(counted, sync=True), predictor)
            if not source.has_index:
                # Arrays and Spark have no index, so their rows are numbered throughout.
                starts = np.cumsum([0, *compute(lengths, sync=True)]).tolist()
                parts = [dask.delayed(_numbered)(part, starts[i]) for i, part in enumerate(parts)]
        with frames.keeping_types():
            return dd.from_delayed(parts, meta=meta, verify_meta=False)

    def _arrays(self, parts: list[Any], lengths: list[int], predictor: PartitionPredictor) -> Any:
        arrays = [
            da.concatenate(
                [
                    da.from_delayed(part[place], (rows, *blank.shape[1:]), meta=blank)
                    for part, rows in zip(parts, lengths, strict=True)
                ]
            )
            for place, blank in enumerate(predictor.blank(0))
        ]
        return self._trained._predictor().as_outputs(arrays)

    def map_groups(self, function: Callable[..., Any], key: str, tables: Keyed) -> Any:
        count = max(self._engine.threads, *(table.npartitions for table, _ in tables))
        metas, parts = [], []
        with frames.keeping_types():
            for table, keyed in tables:
                metas.append(keyed(empty_partition(table)))
                sent = self._sent(keyed)
                own = [dask.delayed(operator.call)(sent, part) for part in table.to_delayed()]
                frame = dd.from_delayed(own, metas[-1], verify_meta=False)
                parts.append(frames.gathered_by(frame, [key], count).to_delayed())
            sent = self._sent(function)
            found = [
                dask.delayed(operator.call)(sent, *group) for group in zip(*parts, strict=True)
            ]
            return dd.from_delayed(found, function(*metas), verify_meta=False)

    def _sent(self, value: Any) -> Any:
        """In a graph, Dask would take a record apart, hash its arrays and warn of their size."""
        key = f"dtf-model-{uuid.uuid4().hex}"
        graph = {key: DataNode(key, value)}
        # Only its own client can read a future, and `compute` goes to the default one.
        is_default = get_scheduler() == self._link.client.get
        return (
            self._engine.submit(graph, [key])[0] if is_default else Delayed(key, graph, layer=None)
        )
