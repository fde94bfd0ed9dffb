"""Tables and arrays as an `Input`. Dask encodes their rows, and queues them for the workers."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from dtf_lab.data.encoding.spec import Arrays, Encoding
from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.feed.view import View
from dtf_lab.data.options import FeedOptions
from dtf_lab.data.sources import engines
from dtf_lab.driver.inputs.base import Feed, FeedOrder, Input, first_difference
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.formats import old_checkpoints
from dtf_lab.formats.checkpoints import Checkpoint
from dtf_lab.models.base import DataFacts
from dtf_lab.networks.report import Report

_NO_PART_OF_THE_DATA = ("batch_size", "epochs", "seed", "transform")
_MOST_SHARED_BYTES = 64 * 2**20  # Up to this, each worker may read all rows to pick out its own.


def _without_columns(fingerprint: dict[str, Any]) -> dict[str, Any]:
    left_out = {"columns", *FeedOptions.column_options()}
    return {name: value for name, value in fingerprint.items() if name not in left_out}


class _RowFeed(Feed):
    def __init__(self, remote: RemoteJob, view: View, order: FeedOrder) -> None:
        several = len(remote.allocation.workers) > 1
        is_small = view.group_bytes <= _MOST_SHARED_BYTES and len(view.groups(0)) == 1
        is_fixed = order.is_divided and not view.shuffle
        is_shared = several and order.as_one_worker and (is_small or is_fixed)
        self._producer = remote.producer(order.purpose, is_shared, several and order.is_divided)
        self._allowed = order.start.epoch
        self.name = self._producer.name
        # Reading slows down a model that is being built, so only the first group is read by then.
        self._producer.allow(self._allowed, groups=1 if order.purpose == "fit" else 0)
        view = replace(view, batch_size=order.batch_size)
        remote.feed(self._producer, view, order.start, order.epochs, order.flexible)

    def read_ahead(self, epoch: int) -> None:
        self._allowed = max(self._allowed, epoch)
        self._producer.allow(self._allowed)


@dataclass(frozen=True)
class RowInput(Input):
    view: View

    @property
    def encoding(self) -> Encoding:
        return self.view.encoding

    @property
    def order(self) -> RowOrder:
        return self.view.order

    def facts(self) -> DataFacts:
        return DataFacts(
            rows=self.view.epoch_rows,
            row_bytes=self.encoding.row_bytes,
            is_arrays=self.encoding.fields[0].nested,
            returning=self.view.rows.survey.returning,
        )

    def open_feed(self, remote: RemoteJob, order: FeedOrder) -> Feed:
        return _RowFeed(remote, self.view, order)

    def fingerprint(self, options: FeedOptions) -> dict[str, Any]:
        view, usual = self.view, FeedOptions()
        found: dict[str, Any] = {
            name: text
            for name in sorted({*options.names()} - {*_NO_PART_OF_THE_DATA})
            if (text := str(getattr(options, name))) != str(getattr(usual, name))
        }
        found |= {
            "columns": [] if options.features else [*map(str, view.rows.survey.unused)],
            "partitions": view.rows.source.partitions,
            "rows": view.rows.survey.digests,
            "seed": view.order.seed,
            "validation_split": view.split.share,
            "validation_by": view.split.by,
            "prepared": view.prepared,
        }
        return {name: value for name, value in found.items() if value}

    def difference(self, stored: Checkpoint, options: FeedOptions) -> str | None:
        """Partitions that have not been read yet are compared as they come."""
        now = (
            self.fingerprint(options) if stored.encoding else old_checkpoints.fingerprint(self.view)
        )
        then = stored.identity.data
        if stored.encoding and stored.identity.continues:
            # The trained model has chosen the columns, whether or not a call names them again.
            now, then = (_without_columns(one) for one in (now, then))
        if name := first_difference(then, now):
            return name
        known = self.view.rows.checksums[0]
        for index, checksum in stored.checksums.items() if options.transform is None else ():
            if known.setdefault(index, checksum) != checksum:
                return f"partition {index}"
        return None

    def checksums(self) -> dict[int, int]:
        return {} if self.view.rows.recipe.transform else self.view.rows.checksums[0].copy()

    def whole_encoding(self, with_means: bool) -> Encoding:
        return self.view.learnt_encoding if with_means else self.view.rows.survey.encoding

    def blocks(self, stop: threading.Event) -> Iterator[Arrays]:
        rows, split = self.view.rows, self.view.split
        count = rows.source.partitions
        for start in range(0, count, rows.threads):
            indices = list(range(start, min(start + rows.threads, count)))
            group, _ = rows.finish(rows.start(rows.recipe_for(split), 0, indices, None), stop)
            for future in group.blocks:
                block = split.read(engines.wait(future, stop).block)
                yield {key: values[block.places] for key, values in block.arrays.items()}

    def report(self) -> Report:
        return Report(unused=self.view.rows.survey.unused, leaks=self.view.rows.survey.leaks)

    def baselines(self, loss: str) -> dict[str, float]:
        return self.view.label.baselines(loss)

    def held_out(self) -> Input | None:
        return None if self.view.split.held is None else RowInput(self.view.held_out())

    def for_fold(self, fold: int) -> Self:
        return replace(self, view=self.view.for_fold(fold))

    def warn_of_drift(self) -> None:
        self.view.rows.warn_of_drift()

    def forget(self) -> None:
        self.view.rows.forget()

    def close(self) -> None:
        if not self.view.split.held_out:  # Held-out rows are a view of the training rows.
            self.view.rows.close()
