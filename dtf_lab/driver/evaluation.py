"""Score a model on the workers, for `evaluate` and `explain`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from dtf_lab.common.errors import DataError
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed import limits
from dtf_lab.data.feed.row_order import Position
from dtf_lab.data.feed.survey import EncodingRequest
from dtf_lab.data.options import FeedOptions
from dtf_lab.data.sources.base import Source
from dtf_lab.driver.inputs.base import Feed, FeedOrder
from dtf_lab.driver.inputs.opening import InputOpener
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.driver.scoring import ScoringPass
from dtf_lab.networks.state import Patch, Tally
from dtf_lab.networks.training.messages import OpenScorer, Permute, ScoreResults
from dtf_lab.protocol.to_scheduler import UpdateJob

if TYPE_CHECKING:
    from dtf_lab.networks.copying.blueprint import Blueprint


@dataclass
class Scoring:
    """Measures the metrics over one pass of a feed. It can tell a function of each batch.

    Attributes:
        notify: Takes a hook's name and arguments, and returns whether the scoring is to stop.
        changes: What the steps have written to the model.
    """

    notify: Callable[..., bool] | None = None
    steps_per_execution: int = 1
    changes: Sequence[Patch] = ()
    tally: Tally = field(default_factory=Tally)

    def __call__(self, remote: RemoteJob, feed: Feed, encoding: Encoding) -> dict[str, Any] | None:
        self._remote, done = remote, ScoringPass(self.steps_per_execution)
        watcher = self if self.notify else None
        done.run(feed, 0, encoding, remote.allocation.workers, remote.perform, watcher)
        self.changes, self.tally = done.changes, done.tally
        return self._results(done.tally) if done.tally.rows else None

    def _results(self, tally: Tally) -> dict[str, Any]:
        return self._remote.perform(self._remote.allocation.workers[:1], ScoreResults(tally))[0]

    def begin_test_batch(self, number: int) -> None:
        assert self.notify
        self.notify("on_test_batch_begin", number, {})

    def end_test_batch(self, number: int, tally: Tally) -> bool:
        assert self.notify
        return self.notify("on_test_batch_end", number, self._results(tally))


def permute(remote: RemoteJob, feed: Feed, encoding: Encoding) -> dict[Any, Any] | None:
    """Return each column's rises in the loss when it is shuffled, or None if there are no rows."""
    found = [one for one in remote.perform(remote.allocation.workers, Permute(feed.name)) if one[0]]
    if not found:
        return None
    rows = [count for count, _ in found]
    return {name: np.average([own[name] for _, own in found], 0, rows) for name in found[0][1]}


@dataclass(frozen=True)
class Evaluation:
    blueprint: Blueprint
    encoding: Encoding
    source: Source
    options: FeedOptions
    steps: int | None = None
    measure: Callable[[RemoteJob, Feed, Encoding], dict[Any, Any] | None] = field(
        default_factory=Scoring
    )
    as_one_worker: bool = False  # As in `FeedOrder`.

    def run(self, remote: RemoteJob) -> dict[Any, Any]:
        with remote:
            opener = InputOpener(remote, len(remote.allocation.workers))
            data = opener.open(
                self.source, self.options, EncodingRequest(self.encoding), self.steps
            )
            with contextlib.closing(data):
                order = FeedOrder(
                    "evaluate",
                    Position(),
                    1,
                    self.options.batch_size,
                    as_one_worker=self.as_one_worker,
                )
                feed, encoding = data.open_feed(remote, order), data.encoding
                feed.read_ahead(0)
                workers = remote.allocation.workers
                keeps_writes = len(workers) == 1 and self.measure is not permute
                remote.perform(workers, OpenScorer(self.blueprint, encoding, keeps_writes))
                rows = data.facts().rows
                remote.link.call(
                    UpdateJob(remote.attempt, epoch=1, epochs=1, rows=0, epoch_rows=rows)
                )
                if (results := self.measure(remote, feed, encoding)) is None:
                    raise DataError(limits.no_rows("evaluate", encoding))
                data.warn_of_drift()
                return results
