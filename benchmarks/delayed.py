"""Training between two hosts in network namespaces, with or without delay on the link."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.hosts import Network
from benchmarks.workloads import Measured, Task

# The mode, the batch size and the number of files.
CASES = {
    f"{mode}, batch {size}": (mode, size, files)
    for mode, size, files in [
        ("local", 256, 16),
        ("local", 4096, 16),
        ("sync", 4096, 4),
        ("ps", 4096, 4),
    ]
}


def run(folder: Path, slow: bool) -> dict[str, Measured]:
    with (
        tempfile.TemporaryDirectory() as scratch,
        Network(3, (2,) if slow else (), Path(scratch)) as network,
    ):
        command = network.command(
            0, sys.executable, "-m", __name__, network.start_dask([1, 2]), folder
        )
        printed = subprocess.run(command, check=True, capture_output=True, timeout=600).stdout
    return {case: Measured(**values) for case, values in json.loads(printed).items()}


def _client(address: str, folder: str) -> None:
    from distributed import Client

    import dtf_lab
    from benchmarks.training import fit_on

    with Client(address) as client:
        client.wait_for_workers(2)
        with dtf_lab.start(client, ps=1, worker=2) as dtf:
            found = {
                case: vars(fit_on(dtf, Task(Path(folder), "dense", size, files), mode))
                for case, (mode, size, files) in CASES.items()
            }
    print(json.dumps(found))


if __name__ == "__main__":
    _client(*sys.argv[1:])
