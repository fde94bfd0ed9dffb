"""Choose a job's way to its rows: from prepared ones, kept for later epochs, or streamed."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace

import dask.config
from distributed import Client

from dtf_lab.common import settings
from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.keeping import KeptRows
from dtf_lab.data.feed.pipeline import Pipeline, held_bytes
from dtf_lab.data.feed.prepared import PreparedPipeline, PreparedRows
from dtf_lab.data.feed.splits import Holdout
from dtf_lab.data.feed.survey import Survey
from dtf_lab.data.options import DataNeeds, FeedOptions
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import DaskEngine
from dtf_lab.protocol.status import NodeStatus


def _allowed_bytes() -> int | None:
    if dask.config.get("dtf.feed.cache-bytes") is None:
        return None
    return settings.size("feed.cache-bytes", 0)


def store_memory(client: Client) -> int | None:
    """What the user allows each Dask worker's store, if the user has said."""
    allowed = _allowed_bytes()
    return None if allowed is None else allowed // max(len(client.nthreads()), 1)


def group_bytes_for(workers: Sequence[NodeStatus], each: int) -> int:
    """The size of a group, for fits that will each have so many of these workers."""
    if not workers:
        raise ArgumentError("The cluster has no worker nodes. Add worker=2.")
    return min(node.queue_capacity for node in workers) * each // 4


def pipeline_for(
    client: Client,
    source: Source,
    options: FeedOptions,
    stop: threading.Event,
    *,
    given: Encoding | None = None,
    needs: DataNeeds | None = None,
    holdout: Holdout = Holdout(),  # noqa: B008 (it is frozen)
    shared: bool = False,
    regroups: bool = True,
) -> Pipeline:
    """Rows that several fits have `shared` are kept even for a single epoch."""
    engine = DaskEngine(client)
    if isinstance(source, PreparedRows):
        if not given and needs and needs not in (DataNeeds(), source.needs):
            raise ArgumentError(
                f"The model needs another encoding than the rows {source.name!r} have. Prepare "
                "them with the same model, as in prepare(data, model=tabular())."
            )
        if source.suit(given, options, holdout):
            return PreparedPipeline(source, options, engine, holdout, stop)
        options = replace(options, transform=options.transform or source.options.transform)
        given, source = given or source.encoding, source.raw()
    survey = Survey(source, options, engine, given, needs, (), holdout, regroups)
    keeps = (shared or options.epochs > 1) and options.transform is None
    pipeline = Pipeline(survey, stop, KeptRows(store_memory(client)) if keeps else None)
    if shared and not keeps:
        allowed = _allowed_bytes()
        pipeline.shared_bytes = held_bytes(engine) if allowed is None else allowed
    return pipeline
