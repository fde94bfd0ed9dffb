"""What a driver knows of its rows in the hosts' stores, and the task that puts them there."""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distributed import get_worker
from distributed.comm.addressing import get_address_host

from dtf_lab.data.feed import plan, tasks
from dtf_lab.data.store import pieces
from dtf_lab.data.store.pieces import Span
from dtf_lab.data.store.service import EXTENSION


@dataclass(eq=False)
class KeptRows:
    """One dataset. Fits that run side by side share it, under its `lock`.

    Of the partitions in `infos`, the hosts have all but the `lost` rows. Others are `coming`.
    """

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    infos: dict[int, tasks.BlockInfo] = field(default_factory=dict)
    lost: dict[int, list[Span]] = field(default_factory=dict)
    coming: dict[int, Any] = field(default_factory=dict)
    full: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, (self.id, self.infos)

    def has(self, index: int) -> bool:
        return index in self.infos and index not in self.lost

    def check(self, stored: Callable[[], Iterable[Span]]) -> None:
        """Find out what has been lost, from all that the hosts have `stored`."""
        with self.lock:
            wholes = [Span(index, info.rows, 0, info.rows) for index, info in self.infos.items()]
            lost: dict[int, list[Span]] = {}
            for gap in pieces.all_gaps(stored() if wholes else (), wholes):
                lost.setdefault(gap.block, []).append(gap)
            self.lost = lost


def destinations(whole: Span, homes: Sequence[str], lost: Sequence[Span]) -> list[tuple[str, Span]]:
    """The rows for each slot's host. If some of this very block were `lost`, then only those."""
    found: list[tuple[str, Span]] = []
    for slot, home in enumerate(homes):
        start, stop = map(int, plan.span(whole.rows, len(homes), slot))
        if found and get_address_host(found[-1][0]) == get_address_host(home):
            start = found.pop()[1].start
        found.append((home, whole.between(start, stop)))
    wanted = lost if lost and lost[0].rows == whole.rows else [whole]
    return [
        (home, span.between(max(span.start, gap.start), min(span.stop, gap.stop)))
        for home, span in found
        for gap in wanted
        if span.start < span.stop and span.overlaps(gap)
    ]


@dataclass(frozen=True)
class Target:
    """Where blocks go: into a `dataset`, on the hosts of the slots' `homes` or else where they are.

    Of a block that has `lost` rows, only those are stored.
    """

    dataset: str
    homes: Sequence[str] = ()
    lost: Mapping[int, Sequence[Span]] = field(default_factory=dict)

    def of(self, index: int) -> Target:
        return replace(self, lost={index: self.lost.get(index, ())})


def deposit(
    make: Callable[..., tasks.Encoded], recipe: tasks.Recipe, index: int, into: Target, *inputs: Any
) -> tasks.BlockInfo:
    """A Dask task: encode a partition, and leave its rows in the stores."""
    encoded, worker = make(*inputs), get_worker()
    info = tasks.describe(encoded, recipe)
    whole = Span(index, info.rows, 0, info.rows)
    homes = destinations(whole, into.homes or [worker.address], into.lost[index])
    storing = worker.extensions[EXTENSION].deposit(into.dataset, encoded.block, homes)
    stored = asyncio.run_coroutine_threadsafe(storing, worker.loop.asyncio_loop).result()
    return replace(info, stored=stored)
