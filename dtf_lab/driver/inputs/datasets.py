"""A `tf.data.Dataset`, a `PyDataset` or a generator as an `Input`. The driver deals its batches."""

from __future__ import annotations

import contextlib
import secrets
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dtf_lab.common import pickling
from dtf_lab.common.errors import DtfError
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.options import FeedOptions
from dtf_lab.driver.inputs.base import Feed, FeedOrder, Input
from dtf_lab.driver.inputs.dealer import Dealer
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.models.base import DataFacts
from dtf_lab.networks.pipelines.base import Pipeline
from dtf_lab.networks.state import Dealt, PipelineSetup, Progress
from dtf_lab.networks.training.messages import ConnectPipeline, OpenPipeline
from dtf_lab.protocol.messages import Attempt
from dtf_lab.protocol.to_hosts import CallNode, PutBatches
from dtf_lab.protocol.to_scheduler import FindHomes, LoseAttempt

_KEPT_BYTES = 256 * 2**20  # A round ends once the driver keeps about so much for a recovery.
_CAUSE_SECONDS = 2.0


class _DealtFeed(Feed):
    is_dealt = True

    def __init__(self, remote: RemoteJob, source: DatasetInput, order: FeedOrder) -> None:
        self.name, self._remote, self._order = f"{order.purpose}-pipeline", remote, order
        self._source, self._dealer = source, source.dealer(order)
        self._workers, self._is_open = remote.allocation.workers, False
        self._is_divided = order.is_divided and len(self._workers) > 1

    def _open(self, epoch: int) -> None:
        remote, workers, dealer = self._remote, self._workers, self._dealer
        setup = PipelineSetup(
            workers=workers,
            is_divided=self._is_divided,
            dtypes=[field.dtype for field in self._source.encoding.fields],
            maps=dealer.stream.maps,
            salt=(self._source.order.seed, self._order.start.epoch, remote.attempt.number),
            token=secrets.token_bytes(32),
        )
        places = remote.perform(workers, OpenPipeline(self.name, setup))
        if self._is_divided:
            remote.perform(
                workers, ConnectPipeline(self.name, dict(zip(workers, places, strict=True)))
            )
        dealer.seat(len(workers), self._is_divided, repeats_end=self._source.begun == epoch)
        homes, self._is_open = remote.link.call(FindHomes()), True
        for rank, name in enumerate(workers):
            send = partial(self._send, dealer.taker(rank), homes[name], name, remote.attempt)
            remote.in_background(send, threading.Event())

    def _send(
        self,
        take: Callable[[threading.Event], list[Dealt]],
        home: str,
        name: str,
        attempt: Attempt,
        stop: threading.Event,
    ) -> None:
        try:
            while not stop.is_set():
                message = PutBatches(attempt, self.name, pickling.pack(take(stop)))
                self._remote.link.call_agents([(home, CallNode(name, message))], stop)
        except DtfError as error:
            # The scheduler knows best why a node has died. One that is alive would wait for ever.
            if not stop.wait(_CAUSE_SECONDS):
                with contextlib.suppress(DtfError):
                    self._remote.link.call(LoseAttempt(attempt, str(error)))

    def begin(self, epoch: int, steps_per_execution: int = 1, is_paced: bool = False) -> None:
        if not self._is_open:
            self._open(epoch)
        if self._source.begun != epoch and not self._dealer.is_within_epoch:
            prepare = partial(self._source.prepare, self._source.begun, epoch, steps_per_execution)
            self._dealer.begin(prepare, steps_per_execution, is_paced)
        self._source.begun = epoch

    def has_step(self, progress: Sequence[Progress]) -> bool:
        return self._dealer.has_step(self._remote.stop)

    def allow(self, batches: int) -> None:
        self._dealer.allow(batches)

    def most_steps(self, least_bytes: int) -> int | None:
        batches = max(_KEPT_BYTES, least_bytes) // self._dealer.largest_bytes(self._remote.stop)
        return max(batches // (1 if self._is_divided else len(self._workers)), 1)

    def commit(self, progress: Sequence[Progress], has_ended: bool) -> None:
        self._dealer.release({number for one in progress for number in one.used}, has_ended)


class DatasetInput(Input):
    def __init__(self, pipeline: Pipeline, order: RowOrder, steps: int | None) -> None:
        """With `steps`, an epoch is so many batches and not one pass."""
        self._pipeline, self._order, self._steps = pipeline, order, steps
        self._dealer: Dealer | None = None
        self._trains = False
        self.begun: int | None = None  # The latest epoch that was begun.

    @property
    def encoding(self) -> Encoding:
        return self._pipeline.encoding

    @property
    def order(self) -> RowOrder:
        return self._order

    def facts(self) -> DataFacts:
        pipeline = self._pipeline
        batches = min(filter(None, (self._steps, pipeline.batches)), default=0)
        return DataFacts(
            is_dataset=True,
            rows=batches * pipeline.batch_rows,
            row_bytes=self.encoding.row_bytes,
            batches=batches,
            batch_rows=pipeline.batch_rows,
            has_costly_maps=pipeline.has_costly_maps,
        )

    def dealer(self, order: FeedOrder) -> Dealer:
        if self._dealer is None:
            self._dealer = Dealer(self._pipeline.open_stream(self._steps, order.defers_maps))
            if trains := order.purpose == "fit":
                self._dealer.stream.restart()
            self._trains = trains
        return self._dealer

    def prepare(self, begun: int | None, epoch: int, steps_per_execution: int) -> None:
        """Bring the stream to where an unbroken fit would have it before this epoch."""
        assert self._dealer
        if not self._trains:
            return self._dealer.stream.restart()
        has_place = bool(self._steps) and not self._pipeline.has_random_order
        for _ in range(epoch if begun is None else 0):
            self._dealer.stream.skip_epoch(steps_per_execution, reads=has_place)

    def open_feed(self, remote: RemoteJob, order: FeedOrder) -> Feed:
        return _DealtFeed(remote, self, order)

    def for_one_fit(self) -> DatasetInput:
        return DatasetInput(self._pipeline.twin(), self._order, self._steps)

    def fingerprint(self, options: FeedOptions) -> dict[str, Any]:
        found = {"tensors": str(self.encoding.columns), "batches": self.facts().batches}
        return {name: value for name, value in found.items() if value}

    def close(self) -> None:
        if self._dealer:
            self._dealer.close()
            self._dealer = None
