"""Open a job's rows: prepared ones as they are, and any others from their source."""

from __future__ import annotations

import threading
from dataclasses import replace

from distributed import Client

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.codecs.numbers import Number
from dtf_lab.data.encoding.columns import as_table
from dtf_lab.data.encoding.spec import Encoding, array_field
from dtf_lab.data.feed.passes import Progress, ignore_progress
from dtf_lab.data.feed.prepared import PreparedRows
from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.feed.rows import Rows, held_bytes, new_order
from dtf_lab.data.feed.survey import EncodingRequest
from dtf_lab.data.feed.view import View
from dtf_lab.data.options import DataNeeds, FeedOptions
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import DaskEngine
from dtf_lab.protocol.status import ClusterStatus


def group_bytes_for(status: ClusterStatus, workers: int) -> int:
    """Return the size of a group for a fit with so many workers. Two groups fill their queues."""
    if not status.workers:
        raise ArgumentError("The cluster has no worker nodes. Add worker=2.")
    return status.queue_bytes // 2 * workers // 2


def open_view(
    client: Client,
    source: Source,
    options: FeedOptions,
    group_bytes: int,
    stop: threading.Event,
    *,
    request: EncodingRequest = EncodingRequest(),  # noqa: B008 (it is frozen)
    order: RowOrder | None = None,
    seed: int | None = None,
    shared: bool = False,
    progress: Progress = ignore_progress,
) -> View:
    """Open the rows. They are stored if another epoch, validation or another fit reads them too."""
    engine = DaskEngine(client)
    if isinstance(source, PreparedRows):
        if not request.given and request.needs not in (DataNeeds(), source.needs):
            raise ArgumentError(
                f"The model needs another encoding than the rows {source.name!r} have. Prepare "
                "them with the same model, as in prepare(data, model=tabular())."
            )
        if source.can_serve(options, request):
            # Their transform has been applied.
            order = order or new_order(replace(options, transform=None), seed)
            view = View.of(source.rows(engine), options, order, group_bytes)
            return replace(view, split=request.holdout.split(view.epoch_rows), prepared=True)
        options = replace(options, transform=options.transform or source.options.transform)
        request = replace(request, given=request.given or source.survey.encoding)
        source = source.required_origin().given.twin()
    order = order or new_order(options, seed)
    splits = bool(request.holdout.shares(1))
    can_keep = options.transform is None and order.fixed_shares
    can_keep &= not (splits and order.splits_first)
    keeps = can_keep and (shared or splits or options.epochs > 1)
    rows = Rows.open(
        source, options, engine, stop, request=request, order=order, keeps=keeps, progress=progress
    )
    if shared:
        rows.shared_bytes = held_bytes(engine)
    try:
        return View.of(rows, options, order, group_bytes)
    except BaseException:
        rows.close()
        raise


def with_own_weights(encoding: Encoding, source: Source) -> Encoding:
    """Return the encoding for rows to score, which may have weights or not of their own."""
    if source.meta is None:
        return encoding
    present, weights = as_table(source.meta), encoding.role("w")
    if weights and weights[0].columns[0].name not in present:
        return encoding.only("x", "y")
    if not weights and "w" in present and not hasattr(source.meta, "columns"):
        weight = array_field(Number("w", "float", present["w"].shape[1:]))
        return replace(encoding, fields=(*encoding.fields, weight))
    return encoding
