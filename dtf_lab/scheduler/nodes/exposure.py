"""Who can reach TensorFlow's own servers once they are open."""

from __future__ import annotations

from collections.abc import Iterable

from dtf_lab.protocol.transport import network
from dtf_lab.scheduler.nodes.record import NodeRecord


def warnings(scheduler: str, nodes: Iterable[NodeRecord]) -> list[str]:
    found = []
    if network.is_encrypted(scheduler):  # Without TLS, the Dask cluster is as open as they are.
        found.append(
            "TensorFlow's own servers are now open. They do not use the cluster's TLS, and any "
            "peer that reaches one, such as another user of its host, can run code on it."
        )
    if exposed := [node.name for node in nodes if not node.confined]:
        found.append(
            f"The server of {exposed[0]} listens on every interface, because this system cannot "
            "confine it, and any peer that reaches it can run code. Use a firewall."
        )
    return found
