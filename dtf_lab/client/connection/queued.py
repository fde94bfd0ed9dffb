"""Wait for Dask workers that a cluster manager has asked for, and that have not come yet."""

from __future__ import annotations

import time
from typing import Any

from distributed import Client, LocalCluster

from dtf_lab.common.options import settings

_STRAGGLER_SECONDS = 10.0


def _planned(cluster: Any) -> int | None:
    """Dask Gateway and the Kubernetes operator do not say how many they will start."""
    return len(cluster.plan) if hasattr(cluster, "worker_spec") else None


def wait_for_workers(client: Client, nodes: int) -> None:
    """As many as there are to be nodes or, if fewer are planned, all of those."""
    from tqdm.auto import tqdm

    if (cluster := client.cluster) is None or isinstance(cluster, LocalCluster):
        return
    layout = "Waiting for Dask workers: {n} of {total} after {elapsed}. Interrupt to give up."
    with tqdm(
        total=1, bar_format=layout, delay=1, leave=False, disable=not settings.flag("progress")
    ) as bar:
        changed = time.monotonic()
        while True:
            present, planned = len(client.nthreads()), _planned(cluster)
            wanted = max(nodes, 1) if planned is None else min(nodes or planned, planned)
            changed = changed if present == bar.n else time.monotonic()
            settled = (
                planned is None and present and time.monotonic() > changed + _STRAGGLER_SECONDS
            )
            if present >= wanted or settled:
                return
            bar.total, bar.n = wanted, present
            bar.update(0)
            time.sleep(0.2)
