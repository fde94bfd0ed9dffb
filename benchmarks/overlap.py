"""A large model's step between two hosts, on a fast link and on a narrow one."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from distributed import Client

import dtf_lab
from benchmarks import training
from benchmarks.hosts import Network
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured, Task, write_files

_MODES = ("sync", "ps")
_NARROWING = "tc qdisc add dev eth0 root tbf rate 2gbit burst 1m latency 50ms"


def suite(folder: Path) -> Suite:
    write_files(folder, 1)
    task = Task(folder, "deep", files=1, rows=24 * 512, timed_epochs=1)

    def steps(dtf: dtf_lab.Cluster, link: str) -> Round:
        for mode in _MODES:
            rate = training.fit_on(dtf, task, mode).value
            yield f"{link}|{mode}", Measured(1000 * 2 * task.batch_size / rate)

    def one_round() -> Round:
        if os.geteuid():
            print("The overlap suite needs root.", file=sys.stderr)
            return
        with Network(3) as network, network.inside(0), Client(network.start_dask([1, 2])) as client:
            client.wait_for_workers(2)
            with dtf_lab.start(client, ps=1, worker=2) as dtf:
                yield from steps(dtf, "no limit")
                for host in (1, 2):
                    subprocess.run(network.command(host, *_NARROWING.split()), check=True)
                yield from steps(dtf, "narrow")

    title = "A {} step with 32 MiB of gradients, at 2 Gbit/s"
    return Suite(
        one_round,
        [Comparison(title.format(m), f"narrow|{m}", (f"no limit|{m}",), "ms") for m in _MODES],
    )
