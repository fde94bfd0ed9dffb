"""Messages about feeds. They stand here because they carry tickets, encodings and rows."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dtf_lab.common.errors import DtfError
from dtf_lab.common.pickling import Pickled
from dtf_lab.data.blocks import Block
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.row_order import Ticket
from dtf_lab.data.feed.splits import Split
from dtf_lab.data.store.pieces import Span
from dtf_lab.protocol.messages import Attempt, Step, ToNode, ToScheduler


@dataclass(frozen=True)
class Layout:
    """What a consumer must know to turn a feed's tickets into batches."""

    feed: str
    encoding: Encoding
    batch_size: int
    epoch_rows: int = 0
    split: Split = Split()  # noqa: RUF009 (it is frozen)
    dataset: str = ""  # The dataset that holds the kept rows.
    flexible: bool = False  # Whether any worker may take any row.
    is_shared: bool = False  # Whether each worker gets all rows, and picks out its own.
    is_divided: bool = False  # Whether a batch is made of a part from each worker.
    workers: tuple[str, ...] = ()


class NoTicket(enum.Enum):
    AGAIN = "nothing yet: ask again"
    WHEN_HUNGRY = "only other consumers' rows are left: ask again once out of rows"
    END = "the feed is over"


class MissingRows(NamedTuple):
    """Rows of a dataset that a consumer needs in this epoch, and has found on no host."""

    dataset: str
    epoch: int
    spans: list[Span]


class OpenFeed(ToScheduler[tuple[str, dict[str, str], int]]):
    """Open a feed, and get its id, each worker's Dask worker, and the bytes of a queue.

    A feed with an `attempt` fills only that job's workers, and ends with the attempt.
    """

    cluster: str
    name: str
    owner: str
    attempt: Attempt | None
    broadcast: bool


class LayOut(ToScheduler[None]):
    layout: Layout


class Room(ToScheduler[tuple[int, bool] | None]):
    """Ask for the free bytes and whether all queues are empty. None means no rows are wanted."""

    feed: str
    wanted: int
    wait: bool


class Publish(ToScheduler[None]):
    feed: str
    tickets: list[tuple[str, Ticket]]
    last: bool


class EndFeed(ToScheduler[bool]):
    feed: str
    error: DtfError | None


class Attach(ToScheduler[Layout]):
    name: str
    consumer: str
    timeout: float | None


class Detach(ToScheduler[None]):
    """Leave the feeds. A feed ends once all its consumers have left, even with rows unread."""

    consumer: str


class TakeTickets(ToScheduler[NoTicket | list[Ticket]]):
    """Ask for a consumer's next tickets."""

    feed: str
    consumer: str
    hungry: bool  # Whether it has run out of rows.
    helps: bool  # Whether it also takes the rows of workers that lag behind it.
    done: Sequence[str] = ()  # The temporary datasets that it has read since it last asked.


class ReportMissingRows(ToScheduler[None]):
    feed: str
    missing: MissingRows


class AwaitMissingRows(ToScheduler[list[MissingRows] | None]):
    """Wait for reports of missing rows. The answer is None once the feed is over."""

    feed: str


class FillQueues(ToScheduler[Layout]):
    """Have every worker put its share of a feed in a queue on its TensorFlow server."""

    attempt: Attempt
    name: str
    timeout: float | None


class FillQueue(Step[None]):
    name: str


class Predict(ToNode[list[NDArray[Any]] | None]):
    """Predict a block. The answer is None if the node lacks the model and it was not sent."""

    model: str
    pickled: Pickled | None
    block: Block
    batch_size: int | None = None
    seed: Sequence[int] = ()  # For a model that draws random numbers as it predicts.
