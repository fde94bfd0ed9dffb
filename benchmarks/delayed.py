"""Training between two hosts in network namespaces, with or without delay on the link."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.hosts import Network
from benchmarks.workloads import Measured, Task


def run(folder: Path, slow: bool) -> dict[str, Measured]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Network(3, (2,) if slow else (), Path(scratch)) as network,
    ):
        command = network.command(
            0, sys.executable, "-m", __name__, network.start_dask([1, 2]), folder
        )
        printed = subprocess.run(command, check=True, capture_output=True, timeout=600).stdout
    return {mode: Measured(*values) for mode, values in json.loads(printed).items()}


def _client(address: str, folder: str) -> None:
    from distributed import Client

    import dtf_lab
    from benchmarks.training import fit_on

    task = Task(Path(folder), batch_size=4096, files=4)
    with Client(address) as client:
        client.wait_for_workers(2)
        with dtf_lab.start(client, ps=1, worker=2) as dtf:
            found = {
                mode: list(vars(fit_on(dtf, task, mode)).values())
                for mode in ("sync", "ps", "local")
            }
    print(json.dumps(found))


if __name__ == "__main__":
    _client(*sys.argv[1:])
