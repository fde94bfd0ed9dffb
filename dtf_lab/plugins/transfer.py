"""Bring a ticket's rows from the Dask workers that hold them to the consumer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np
from distributed.protocol import to_serialize

from dtf_lab.data.blocks import Block
from dtf_lab.data.plan import Part, Ticket
from dtf_lab.data.streams import Delivery, NoTicket
from dtf_lab.plugins import rpc

HANDLER = "dtf_rows"

_RECHECK_SECONDS = 2.0


def local_rows(dask_worker: Any, part: Part) -> Block | None:
    try:
        return dask_worker.data[part.key].block.cut(part.start, part.stop)
    except KeyError:
        return None


def rows_handler(dask_worker: Any) -> Callable[..., Any]:
    def rows(key: str, start: int, stop: int) -> Any:
        block = local_rows(dask_worker, Part(key, start, stop))
        if block is None:
            return {}
        # One frame per array, which Dask sends and receives without copying.
        arrays = {k: to_serialize(np.ascontiguousarray(a)) for k, a in block.arrays.items()}
        return {"lead": block.lead, "arrays": arrays}

    return rows


class Courier:
    """`pool` is Dask's connection pool. `dask_worker` is this process's own, if it is one."""

    def __init__(self, scheduler: Any, pool: Any, dask_worker: Any = None) -> None:
        self._scheduler, self._pool, self._dask_worker = scheduler, pool, dask_worker

    async def take(self, feed: str, consumer: str, hungry: bool) -> Delivery | NoTicket:
        answer = await rpc.call(self._scheduler, "take", feed, consumer, hungry)
        if isinstance(answer, NoTicket):
            return answer
        ticket: Ticket = answer[0]
        fetches = [self._fetch(feed, part, answer[1][part.key]) for part in ticket.parts]
        blocks = await rpc.all_or_first_error(list(fetches))
        if ticket.parts:
            await rpc.call(self._scheduler, "fetched", feed, ticket)
        return Delivery(ticket, blocks)

    async def _fetch(self, feed: str, part: Part, holder: str | None) -> Block:
        """Dask computes a block again if its holder dies, so this asks until the feed is over."""
        while True:
            if self._dask_worker and (block := local_rows(self._dask_worker, part)):
                return block
            if holder and (block := await self._ask(feed, part, holder)):
                return block
            await asyncio.sleep(0.1)
            holder = await rpc.call(self._scheduler, "holder", feed, part.key)

    async def _ask(self, feed: str, part: Part, holder: str) -> Block | None:
        method = getattr(self._pool(holder), HANDLER)
        asking = asyncio.ensure_future(method(key=part.key, start=part.start, stop=part.stop))
        try:
            while not (await asyncio.wait([asking], timeout=_RECHECK_SECONDS))[0]:
                if holder != await rpc.call(self._scheduler, "holder", feed, part.key):
                    return None
            answer = asking.result()
        except OSError:
            return None
        finally:
            asking.cancel()
        return Block(answer["arrays"], answer["lead"]) if answer else None
