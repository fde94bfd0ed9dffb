"""`%%dtf run`: run a cell on nodes and print what they print."""

from __future__ import annotations

from collections.abc import Sequence

from dtf_lab.client.cluster import Cluster
from dtf_lab.protocol.to_hosts import RunCell
from dtf_lab.protocol.to_scheduler import Logs


def run(cluster: Cluster, source: str, jobs: Sequence[str]) -> None:
    compile(source, "<cell>", "exec")  # A syntax error shows here, once.
    names = [node.name for node in cluster.status().nodes if node.job in jobs]
    seen = {n: total for n, (_, total) in cluster._link.call(Logs(dict.fromkeys(names, 0))).items()}

    def relay() -> None:
        for name, (lines, total) in cluster._link.call(Logs(seen)).items():
            if (dropped := total - seen[name] - len(lines)) > 0:
                print(f"[{name}] … {dropped} lines came too fast to show")
            seen[name] = total
            for line in lines:
                print(f"[{name}] {line}", flush=True)

    try:
        cluster._on_nodes(RunCell(source), jobs)[0]._block(relay)
    finally:
        if cluster.status().active:
            relay()
