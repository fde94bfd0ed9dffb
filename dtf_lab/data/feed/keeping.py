"""What a driver knows of its rows in the hosts' stores, and the task that puts them there."""

from __future__ import annotations

import asyncio
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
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

    `memory` bounds what each Dask worker keeps in memory; None leaves that to its store. Of the
    partitions in `infos`, the hosts have all but the `lost` rows. Others are `coming`.
    """

    memory: int | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    infos: dict[int, tasks.BlockInfo] = field(default_factory=dict)
    lost: dict[int, list[Span]] = field(default_factory=dict)
    coming: dict[int, Any] = field(default_factory=dict)
    full: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRows, (self.memory, self.id, self.infos)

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
class Keep:
    """A Dask task: encode a partition, and leave each slot's rows on the host of its `homes`."""

    make: Callable[..., tasks.Encoded]
    index: int
    scored: bool
    dataset: str
    memory: int | None
    homes: Sequence[str]
    lost: Sequence[Span]

    def __call__(self, *inputs: Any) -> tasks.BlockInfo:
        encoded, worker = self.make(*inputs), get_worker()
        info = tasks.describe(encoded, self.scored)
        homes = destinations(Span(self.index, info.rows, 0, info.rows), self.homes, self.lost)
        storing = worker.extensions[EXTENSION].deposit(
            self.dataset, encoded.block, homes, self.memory
        )
        stored = asyncio.run_coroutine_threadsafe(storing, worker.loop.asyncio_loop).result()
        return replace(info, stored=stored)
