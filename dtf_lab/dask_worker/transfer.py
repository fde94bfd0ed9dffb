"""Bring streamed rows from the Dask workers that hold them to the consumer."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np
from distributed.protocol import to_serialize

from dtf_lab.data.blocks import Block
from dtf_lab.data.feed.messages import FetchBlocks, FindHolders, Part
from dtf_lab.protocol.messages import handles
from dtf_lab.protocol.transport import rpc

HANDLER = "dtf_rows"

_RECHECK_SECONDS = 2.0


def local_rows(dask_worker: Any, part: Part) -> Block | None:
    try:
        return dask_worker.data[part.key].block.cut(part.start, part.stop)
    except KeyError:
        return None


def rows_handler(dask_worker: Any) -> Callable[..., Any]:
    def message(block: Block | None) -> Any:
        if block is None:
            return {}
        # One frame per array, which Dask sends and receives without copying.
        arrays = {k: to_serialize(np.ascontiguousarray(a)) for k, a in block.arrays.items()}
        ends = None if block.ends is None else to_serialize(block.ends)
        return {"lead": block.lead, "arrays": arrays, "ends": ends}

    def rows(parts: list[tuple[str, int, int]]) -> Any:
        return [message(local_rows(dask_worker, Part(*part))) for part in parts]

    return rows


class RowFetcher:
    """`pool` is Dask's connection pool. `dask_worker` is this process's own, if it is one."""

    def __init__(self, scheduler: Any, pool: Any, dask_worker: Any = None) -> None:
        self._scheduler, self._pool, self._dask_worker = scheduler, pool, dask_worker

    @handles(FetchBlocks)
    async def fetch(self, feed: str, parts: list[Part]) -> list[Block]:
        """Dask computes a block again if its holder dies, so this asks until the feed is over."""
        holders = await rpc.call(self._scheduler, FindHolders(feed, [part.key for part in parts]))
        found: dict[Part, Block] = {}
        while True:
            # One request per holder: one per part would exhaust Dask's pool of connections.
            wanted: dict[str, list[Part]] = {}
            for part in (part for part in parts if part not in found):
                if self._dask_worker and (block := local_rows(self._dask_worker, part)):
                    found[part] = block
                elif holder := holders[part.key]:
                    wanted.setdefault(holder, []).append(part)
            for some in await rpc.all_or_first_error([self._ask(feed, *w) for w in wanted.items()]):
                found.update(some)
            if not (missing := [part.key for part in parts if part not in found]):
                return [found[part] for part in parts]
            await asyncio.sleep(0.1)
            holders = await rpc.call(self._scheduler, FindHolders(feed, missing))

    async def _ask(self, feed: str, holder: str, parts: list[Part]) -> dict[Part, Block]:
        """Those of the parts that the holder still has."""
        method = getattr(self._pool(holder), HANDLER)
        asking = asyncio.ensure_future(method(parts=[(p.key, p.start, p.stop) for p in parts]))
        try:
            while not (await asyncio.wait([asking], timeout=_RECHECK_SECONDS))[0]:
                now = await rpc.call(self._scheduler, FindHolders(feed, [p.key for p in parts]))
                if holder not in now.values():
                    return {}
            answers = zip(parts, asking.result(), strict=True)
        except OSError:
            return {}
        finally:
            asking.cancel()
        return {part: Block(**one) for part, one in answers if one}
