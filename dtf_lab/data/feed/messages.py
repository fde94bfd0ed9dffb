"""Messages about feeds. They stand here because they carry tickets, encodings and rows."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from dtf_lab.common.errors import DtfError
from dtf_lab.common.pickling import Pickled
from dtf_lab.data.feed.blocks import Block
from dtf_lab.data.feed.plan import Ticket
from dtf_lab.data.feed.streams import Delivery, Layout, NoTicket
from dtf_lab.protocol.messages import Attempt, Step, ToAgent, ToNode, ToScheduler

Holders = dict[str, str | None]


class OpenFeed(ToScheduler[tuple[str, list[str], int]]):
    """Answered with the feed's id, the workers that it fills, and the bytes each may have queued.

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
    """The free bytes and whether all queues are empty, or None once nobody wants more rows."""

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
    """A feed ends once its consumers have all left, even if that leaves rows unread."""

    consumer: str


class TakeTicket(ToScheduler[NoTicket | tuple[Ticket, Holders]]):
    feed: str
    consumer: str
    hungry: bool


class FindHolders(ToScheduler[Holders]):
    """The Dask worker that holds each block, or None while it is being computed again."""

    feed: str
    keys: list[str]


class Fetched(ToScheduler[None]):
    feed: str
    ticket: Ticket


class FillQueues(ToScheduler[Layout]):
    """Have every worker put its share of a feed in a queue on its TensorFlow server."""

    attempt: Attempt
    name: str
    timeout: float | None


class FillQueue(Step[None]):
    name: str


class TakeRows(ToAgent[Delivery | NoTicket]):
    feed: str
    consumer: str
    hungry: bool


class Predict(ToNode[NDArray[np.float32] | None]):
    """Answered with None if the model is not there yet and was not sent along."""

    model: str
    pickled: Pickled | None
    block: Block
