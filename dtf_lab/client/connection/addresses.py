"""Where a cluster's nodes listen, and what the user must know of who can reach them."""

from __future__ import annotations

from distributed import Client

from dtf_lab.protocol.status import ClusterStatus
from dtf_lab.protocol.transport import network

NETWORK_TRUSTED = (
    "The nodes span several hosts. The Dask cluster has no authentication, so the network "
    "between the hosts must be trusted, or the Dask cluster must use TLS."
)


def trusts_network(client: Client, status: ClusterStatus) -> bool:
    secured = network.is_encrypted(client.scheduler.address)
    return not secured and any(node.host != network.LOOPBACK for node in status.nodes)


def tf_spec_of(status: ClusterStatus) -> dict[str, list[str]]:
    return {
        job: [network.address(node.host, node.port) for node in status.nodes if node.job == job]
        for job in status.counts
    }


def dask_spec_of(status: ClusterStatus) -> dict[str, list[str]]:
    return {job: [n.dask_worker for n in status.nodes if n.job == job] for job in status.counts}
