"""Drive `prepare`: read, count and encode a source, and leave its rows on the hosts."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from distributed import futures_of

from dtf_lab.common import pickling, settings
from dtf_lab.common.errors import DataError
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed import limits
from dtf_lab.data.feed.keeping import KeptRows
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.prepared import PreparedRows
from dtf_lab.data.feed.splits import Split
from dtf_lab.data.feed.survey import Survey
from dtf_lab.data.options import DataNeeds, FeedOptions
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import DaskEngine
from dtf_lab.data.store.messages import HoldRows, KeepPrepared
from dtf_lab.driver.feed.pipelines import group_bytes_for, store_memory
from dtf_lab.driver.feed.supply import Supply
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.protocol.to_scheduler import Status


def prepare(
    remote: RemoteJob,
    name: str,
    source: Source,
    options: FeedOptions,
    needs: DataNeeds,
    given: Encoding | None,
) -> PreparedRows:
    link, client = remote.link, remote.link.client
    with remote:
        workers = link.call(Status()).workers
        group_bytes = group_bytes_for(workers, len(workers))
        # The seed is fixed, so that a lost partition comes out the same, and so do a fit's results.
        survey = Survey(source, replace(options, seed=0), DaskEngine(client), given, needs)
        survey.split, survey.progress = Split(late=True), remote.show_reading
        pipeline = Pipeline(survey, remote.stop, kept := KeptRows(store_memory(client)))
        with contextlib.closing(pipeline):
            link.call(HoldRows(kept.id, remote.attempt.job, client.id))
            pipeline.prepare(group_bytes)
            count = pipeline.source.partitions
            supply = Supply(pipeline, [node.dask_worker for node in workers])
            for done in supply.store(list(range(count))):
                remote.show_reading("encoding", done, count)
            if not pipeline.epoch_rows:
                raise DataError(limits.no_rows("prepare", pipeline.encoding))
        rows = PreparedRows.of(name, pipeline, options, needs)
        shared = pickling.pack(rows if pipeline.source.repeatable else replace(rows, origin=None))
        if len(shared) > settings.size("runs.kept-bytes", 0):
            shared = pickling.pack(replace(rows, origin=None))
        keys = [future.key for future in futures_of(source.collections)]
        link.long_call(KeepPrepared(link.cluster, name, kept.id, shared, keys))
        return rows
