"""A model of throughput on many hosts, from costs measured on this one."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import dask
import keras
import psutil

from benchmarks import coordination, training
from benchmarks.workloads import Task, make_model, write_files
from dtf_lab.node.exchange import outer

HOSTS = (8, 64, 256)
LINK_BYTES_PER_SECOND = 10e9 / 8
LINK_SECONDS = 100e-6
WORKERS_PER_PS = 8


@dataclass(frozen=True)
class Step:
    """CPU seconds on one core: of a worker in each mode, and of a lone ps node."""

    task: Task
    nbytes: int
    local: float
    sync: float
    worker: float
    server: float


def _cpu_seconds(pid: int | None = None) -> float:
    return float(sum(psutil.Process(pid).cpu_times()[:2]))


def _step(dtf: Any, task: Task) -> Step:
    pids = {node.job: node.pid for node in dtf.status().nodes if node.index == 0}
    steps = math.ceil(task.total_rows / task.batch_size)

    def cost(mode: str, workers: int) -> dict[str, float]:
        ends: list[dict[str, float]] = []
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: ends.append({j: _cpu_seconds(p) for j, p in pids.items()})
        )
        model, data = make_model(keras, task.model), training.frame(task)
        options = {"label": "y", "epochs": 4, "batch_size": task.batch_size * workers}
        dtf.fit(model, data, mode=mode, workers=workers, callbacks=[note], **options)
        epoch = {j: statistics.median(b[j] - a[j] for a, b in pairwise(ends)) for j in pids}
        return {job: seconds * workers / steps for job, seconds in epoch.items()}

    alone, sync, ps = cost("local", 1), cost("sync", 2), cost("ps", 1)
    nbytes = 4 * make_model(keras, task.model).count_params()
    return Step(task, nbytes, alone["worker"], sync["worker"], ps["worker"], ps["ps"])


def _reading_limit(task: Task, workers: int) -> float:
    """Rows per second from the source, through one core that runs the client and the scheduler.

    Here the feed takes long, since all nodes share the cores. So the cost of idling through that
    time is taken out, and counted as a fixed share of the core.
    """

    def drain(node: Any) -> None:
        for _ in node.dataset():
            pass

    with training.cluster(worker=workers) as dtf:
        for size in (replace(task, files=4), task):  # The first only warms the nodes up.
            idle = psutil.Process().cpu_percent(5) / 100
            before, started = _cpu_seconds(), time.monotonic()
            dtf.feed(training.frame(size), label="y", batch_size=task.batch_size)
            dtf.run(drain)
        busy = _cpu_seconds() - before - idle * (time.monotonic() - started)
        return float(task.total_rows * (1 - idle) / busy)


def _sum_seconds(nbytes: int, hosts: int) -> float:
    transfer = 2 * (hosts - 1) / hosts * nbytes / LINK_BYTES_PER_SECOND
    return transfer + 2 * math.log2(hosts) * LINK_SECONDS


def local_rate(step: Step, hosts: int) -> float:
    """A merge carries Adam's two moments too."""
    merge = _sum_seconds(3 * step.nbytes, hosts)
    steps = outer.local_steps(10**6, step.local, merge)
    return hosts * step.task.batch_size / (step.local + merge / steps)


def sync_rate(step: Step, hosts: int) -> float:
    return hosts * step.task.batch_size / (step.sync + _sum_seconds(step.nbytes, hosts))


def ps_rate(step: Step, hosts: int, fixed: float) -> float:
    """Every ps node serves every step: `fixed` is the part of that which sharding cannot divide."""
    servers = hosts // WORKERS_PER_PS
    update = min(fixed, step.server) + max(step.server - fixed, 0) / servers
    transfer = step.nbytes / LINK_BYTES_PER_SECOND
    unhindered = hosts / (step.worker + update + 2 * (transfer + LINK_SECONDS))
    return step.task.batch_size * min(unhindered, 1 / max(update, transfer / servers))


def report(folder: Path) -> None:
    write_files(folder, 160)
    dense = Task(folder, batch_size=4096, files=4)
    tasks = [replace(dense, batch_size=256, files=8), dense]
    tasks.append(replace(dense, model="large", batch_size=256, files=1, rows=2048))
    with dask.config.set({"dtf.node.threads": 1}), training.cluster(ps=1, worker=2) as dtf:
        steps = [_step(dtf, task) for task in tasks]
    with training.cluster(worker=2) as dtf:
        rows = coordination.prepare(dtf)
        limits = {hosts: coordination.with_simulated_nodes(dtf, rows, hosts) for hosts in HOSTS}

    def cell(rate: float, hosts: int) -> str:
        return f"{min(rate, limits[hosts]) / 1000:,.0f}{' (feed)' * (rate > limits[hosts])}"

    heads = [f"{mode}, {hosts} hosts" for mode in ("local", "sync", "ps") for hosts in HOSTS]
    print(
        f"\n| Model | Step: local, sync, ps worker, ps node (ms) | Gradient | {' | '.join(heads)} |"
    )
    print("|---" * (3 + len(heads)) + "|")
    for step in steps:
        times = ", ".join(
            f"{1000 * t:.3g}" for t in (step.local, step.sync, step.worker, step.server)
        )
        cells = [f"{step.task.model}, batch {step.task.batch_size}", times]
        cells.append(dask.utils.format_bytes(step.nbytes))
        cells += [cell(local_rate(step, hosts), hosts) for hosts in HOSTS]
        cells += [cell(sync_rate(step, hosts), hosts) for hosts in HOSTS]
        cells += [cell(ps_rate(step, hosts, steps[0].server), hosts) for hosts in HOSTS]
        print(f"| {' | '.join(cells)} |")
    for hosts, limit in limits.items():
        print(f"One core hands {hosts} workers {limit / 1e6:,.0f}M stored rows/s.")
    reading = _reading_limit(replace(dense, files=160), HOSTS[0])
    print(f"From the source, it hands {HOSTS[0]} workers {reading / 1e6:,.0f}M rows/s.")
