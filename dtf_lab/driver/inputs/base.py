"""What a job asks of its data, whether that is rows or a dataset."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dtf_lab.data.encoding.spec import Arrays, Encoding
from dtf_lab.data.feed.row_order import Position, RowOrder
from dtf_lab.data.options import FeedOptions
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.formats.checkpoints import Checkpoint
from dtf_lab.models.base import DataFacts
from dtf_lab.networks.report import Report
from dtf_lab.networks.state import Progress


@dataclass(frozen=True)
class FeedOrder:
    """What the workers are to read of an input."""

    purpose: str  # "fit", "validation" or "evaluate".
    start: Position
    epochs: int
    batch_size: int
    flexible: bool = False  # Whether workers may take over each other's rows.
    is_divided: bool = False  # Whether each worker takes a part of every batch.
    as_one_worker: bool = False  # Whether to make the batches of a lone worker, if that is cheap.
    defers_maps: bool = True  # Whether the workers are to share a dataset's costly maps.


class Feed:
    """An input as the workers of one attempt read it, by its `name`."""

    name: str
    is_dealt = False  # Whether the driver deals its batches, and so alone knows its place.

    def read_ahead(self, epoch: int) -> None:
        """Allow data up to this epoch to be prepared before it is needed."""

    def begin(self, epoch: int, steps_per_execution: int = 1, is_paced: bool = False) -> None:
        """Make this epoch ready to be read. It may be called again within the epoch.

        If it `is_paced`, the user's code runs only for the batches that `allow` has asked for.
        """
        self.read_ahead(epoch)

    def has_step(self, progress: Sequence[Progress]) -> bool:
        """Return whether a paced epoch has another step, given the workers' latest progress."""
        return not progress or any(one.has_more for one in progress)

    def allow(self, batches: int) -> None:
        pass

    def most_steps(self, least_bytes: int) -> int | None:
        """Return the steps after which to `commit`, if batches are kept in memory until then."""
        return None

    def commit(self, progress: Sequence[Progress], has_ended: bool) -> None:
        """Note that the results of what the workers have read are safe with the driver."""


class Input:
    """Data that has been opened for one job."""

    @property
    def encoding(self) -> Encoding:
        """What the nodes build their network for. It has no vocabularies."""
        raise NotImplementedError

    @property
    def order(self) -> RowOrder:
        raise NotImplementedError

    def facts(self) -> DataFacts:
        raise NotImplementedError

    def open_feed(self, remote: RemoteJob, order: FeedOrder) -> Feed:
        raise NotImplementedError

    def fingerprint(self, options: FeedOptions) -> dict[str, Any]:
        """Return what must stay the same for a position in the data to keep its meaning.

        It leaves out whatever has its default, so a new entry never disowns old checkpoints.
        """
        raise NotImplementedError

    def difference(self, stored: Checkpoint, options: FeedOptions) -> str | None:
        """Name something in which this data differs from that of a checkpoint."""
        return first_difference(stored.identity.data, self.fingerprint(options))

    def checksums(self) -> dict[int, int]:
        """Return those of the partitions that have been read, if they must not change."""
        return {}

    def whole_encoding(self, with_means: bool) -> Encoding:
        """Return the encoding with its vocabularies, and with the means met so far if asked."""
        return self.encoding

    def blocks(self, stop: threading.Event) -> Iterator[Arrays]:
        """Bring the encoded rows to this process, one partition at a time."""
        return iter(())

    def report(self) -> Report:
        """Return what the data has shown of its columns."""
        return Report()

    def baselines(self, loss: str) -> dict[str, float]:
        """Return the scores of always guessing the label's mean, as far as they are known."""
        return {}

    def held_out(self) -> Input | None:
        """Return the rows that it sets aside, if there are any."""
        return None

    def for_one_fit(self) -> Input:
        """Return what one of several fits reads, which leaves the others' reading as it is."""
        return self

    def for_fold(self, fold: int) -> Self:
        return self

    def warn_of_drift(self) -> None:
        """Warn of columns whose values lay far from those of the training."""

    def forget(self) -> None:
        """Let go of what Dask holds for it, which a lost Dask worker may have taken along."""

    def close(self) -> None:
        pass


def first_difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    return next((key for key in now | then if then.get(key) != now.get(key)), None)
