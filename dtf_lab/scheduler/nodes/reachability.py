"""Find out whether the nodes of different hosts can reach each other, before a fit needs it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from dtf_lab.protocol.messages import ToNode
from dtf_lab.protocol.to_hosts import Listen, Reach
from dtf_lab.protocol.transport import network, rpc
from dtf_lab.scheduler.nodes.record import NodeRecord


async def probe(
    nodes: Iterable[NodeRecord],
    new: set[str],
    shut: bool,
    ask: Callable[[NodeRecord, ToNode[Any]], Awaitable[Any]],
) -> None:
    """Have one node on each `new` host reach one on every other, and be reached from there.

    Servers that are `shut` answer nobody, so then the nodes open another port for a moment.
    """
    one_each = {
        (n.host, n.home.loopback): n for n in nodes if n.host != network.LOOPBACK and n.home
    }
    chosen = list(one_each.values())
    pairs = [(a, b) for a in chosen for b in chosen if a is not b and {a.host, b.host} & new]
    listeners = chosen if shut and pairs else []
    opened = await rpc.all_finished([ask(node, Listen(True)) for node in listeners])
    ports = {node.name: port for node, port in zip(listeners, opened, strict=True)}
    try:
        await rpc.all_finished(
            [ask(a, Reach(b.name, b.host, ports.get(b.name, b.port))) for a, b in pairs]
        )
    finally:
        await asyncio.gather(*(ask(n, Listen(False)) for n in listeners), return_exceptions=True)
