"""Random faults during training, and many start, fit and stop cycles. Exits 1 on any defect."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client

import dtf_lab
from benchmarks.faults import Stage, block, blockable

ROWS, EPOCHS = 4000, 2
FAULTS = (
    "kill",
    "kill",
    "freeze",
    "kill launcher",
    "kill Dask worker",
    "retire Dask worker",
    "scale",
    "store outage",
)
CUTS = ("cut a host off", "cut the hosts apart")
MODES = ("sync", "ps", "local")
_HANG_SECONDS = 180
_CUT_SECONDS = 30
# Frequent checkpoints and short queues put the faults in the middle of an epoch.
_SETTINGS = {"dtf.recovery.checkpoint-interval": "200ms", "dtf.feed.queue-bytes": "16KiB"}


def counting_model(sharded: bool) -> Any:
    """Weight number i rises by exactly one for each kept update that saw row i."""
    import keras
    import tensorflow as tf

    def pause(x: Any) -> Any:
        time.sleep(0.01)
        return x

    class Total(keras.Loss):
        def call(self, y_true: Any, y_pred: Any) -> Any:
            return tf.reshape(tf.numpy_function(pause, [0.0], tf.float32), []) - y_pred

    table = dtf_lab.ShardedEmbedding if sharded else keras.layers.Embedding
    ids = keras.Input((), dtype="int64", name="id")
    model = keras.Model({"id": ids}, table(ROWS, 1, "zeros")(ids))
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


def _fit(dtf: dtf_lab.Cluster, mode: str, sharded: bool = False, **chosen: Any) -> Any:
    data = dd.from_pandas(pd.DataFrame({"id": np.arange(ROWS), "y": 0.0}), npartitions=12)
    options: dict[str, Any] = {"features": {"id": "id"}, "label": "y", "batch_size": 16} | chosen
    with dask.config.set({"dtf.tables.local-bytes": 0}):
        return dtf.fit(
            counting_model(sharded), data, mode=mode, epochs=EPOCHS, wait=False, **options
        )


def kernel(address: str, mode: str, folder: str) -> None:
    """Begin a detached fit, and wait to be killed."""
    dask.config.set(_SETTINGS)
    _fit(dtf_lab.connect(address), mode, name=folder[-8:], checkpoint_dir=folder, detach=True)
    print(flush=True)
    sys.stdin.read()


def _left_behind(seen: set[psutil.Process]) -> list[str]:
    time.sleep(1)
    left = []
    for process in seen:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                left.append(f"process {process.pid}")
    return left


class Trouble:
    """Fits that each meet up to three faults. Every fourth is detached, and loses its kernel."""

    def __init__(self, stage: Stage, dtf: dtf_lab.Cluster, seed: int) -> None:
        self._stage, self._dtf, self._chance = stage, dtf, random.Random(seed)
        self.struck = Counter[str]()
        self.seen = set[psutil.Process]()
        self.noticed: dict[str, list[float]] = {}
        self.resumed: dict[str, list[float]] = {}

    def note_processes(self) -> None:
        for node in self._dtf.status().nodes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(node.pid)
                self.seen |= {process, *process.parents()[:1]}

    def _wait(self, job: Any, test: Callable[[Any], bool], most: float = _HANG_SECONDS) -> float:
        started = time.monotonic()
        while not (job.done() or test(self._dtf.status()) or time.monotonic() > started + most):
            self._stage.replenish()
            time.sleep(0.05)
        return time.monotonic() - started

    def _training(self, job: Any) -> float:
        return self._wait(
            job, lambda now: now.state == "running" and now.job.epoch and not now.job.note
        )

    def _orphaned(self, mode: str, folder: Path) -> Any:
        arguments = self._stage.client.scheduler.address, mode, str(folder)
        command = [sys.executable, "-c", f"from benchmarks.chaos import kernel; kernel{arguments}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline(), "the kernel began no fit"
            job = self._dtf.runs[folder.name]
            time.sleep(self._chance.uniform(0, 2))
            process.kill()
        self.struck["kill kernel"] += 1
        return job

    def _strike(self, job: Any, mode: str, folder: Path) -> None:
        dtf, chance = self._dtf, self._chance
        status, fault = dtf.status(), chance.choice(FAULTS + CUTS * bool(self._stage.network))
        node = chance.choice(
            [n for n in status.nodes if status.job and n.name in status.job.nodes] or status.workers
        )
        self.note_processes()
        self.struck[fault] += 1
        print(f"{folder.name}, {mode}: {fault}, {node.name}", file=sys.stderr)
        if fault == "scale":
            return dtf.scale(worker=chance.choice(list({2, 3, 4} - {len(status.workers)})))
        if fault == "store outage":
            return block(folder)
        assert status.job
        before, kind = status.job.restarts, "cut links" if fault in CUTS else "lost processes"
        with self._stage.strike(node, fault):
            if fault == "retire Dask worker":  # It hands over, so there is no loss to notice.
                return None
            seconds = self._wait(job, lambda now: now.job.restarts > before, _CUT_SECONDS)
        if not job.done():
            print(f"noticed after {seconds:.1f} s: {dtf.status().job}", file=sys.stderr)
            self.noticed.setdefault(kind, []).append(seconds)
            self.resumed.setdefault(kind, []).append(seconds + self._training(job))
        if fault in CUTS and (resumed := dtf.status().job):
            # A cut can cost two losses, so let some training be kept before the next fault.
            self._wait(job, lambda now: now.job.progress > resumed.progress + 0.1)

    def fit(self, number: int, store: Path, faults: int) -> list[str]:
        """Return the defects."""
        mode, folder = MODES[number % 3], blockable(store / f"fit{number:05}")
        end = min(self.struck.total() + 3, faults)
        job = (
            self._orphaned(mode, folder)
            if number % 4 == 1
            else _fit(
                self._dtf, mode, number % 2 == 0, checkpoint_dir=folder if number % 4 else None
            )
        )
        while self.struck.total() < end and not job.done():
            self._training(job)
            time.sleep(self._chance.uniform(0.05, 0.5))
            if not job.done() and self._dtf.status().state == "running":
                self._strike(job, mode, folder)
        try:
            trained = job.result(_HANG_SECONDS)
            counts = trained.predict(pd.DataFrame({"id": np.arange(ROWS)})).to_numpy()
        except dtf_lab.DtfError as error:
            job.cancel()
            return [f"{folder.name}, {mode}: {error}"]
        wrong = int((counts != EPOCHS).sum())
        return [f"{folder.name}, {mode}: {wrong} rows were lost or repeated"] * bool(wrong)


def chaos(faults: int, seed: int) -> list[str]:
    """Returns the defects. It stops at the first fit that has one."""
    shared_memory, defects, fits = set(Path("/dev/shm").iterdir()), list[str](), 0
    with tempfile.TemporaryDirectory() as store, Stage() as stage:
        with dtf_lab.start(stage.client, ps=2, worker=3) as dtf:
            trouble = Trouble(stage, dtf, seed)
            while trouble.struck.total() < faults and not defects:
                defects, fits = trouble.fit(fits, Path(store), faults), fits + 1
            trouble.note_processes()
        defects += _left_behind(trouble.seen)
    defects += [
        str(p) for p in set(Path("/dev/shm").iterdir()) - shared_memory if "sem.mp" not in p.name
    ]
    print(f"{trouble.struck.total()} faults in {fits} fits: {dict(trouble.struck)}")
    for name, kinds in (("noticed", trouble.noticed), ("training again", trouble.resumed)):
        for kind, seconds in kinds.items():
            median, worst = statistics.median(seconds), max(seconds)
            print(f"{kind}: {name} after {median:.1f} s (median), {worst:.1f} s (worst)")
    return defects


def _usage(pids: list[int]) -> dict[str, float]:
    processes = [psutil.Process(pid) for pid in pids]
    return {
        "MiB": sum(process.memory_info().rss for process in processes) / 2**20,
        "threads": sum(process.num_threads() for process in processes),
        "descriptors": sum(process.num_fds() for process in processes),
    }


def cycles(count: int) -> list[str]:
    """Growth per cycle in this process and its Dask worker, once the first third has warmed up."""
    readings = []
    with Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        pids = [os.getpid(), *client.run(os.getpid).values()]
        for number in range(count):
            with dtf_lab.start(client, ps=1, worker=2) as dtf:
                _fit(dtf, MODES[number % 3], batch_size=500).result(_HANG_SECONDS)
            time.sleep(0.3)
            gc.collect()
            readings.append(_usage(pids))
    warm = count // 3
    defects = []
    for name, allowed in {"MiB": 1.0, "threads": 0.2, "descriptors": 0.2}.items():
        first, last = readings[warm][name], readings[-1][name]
        print(f"{name}: {first:.0f} after cycle {warm + 1}, {last:.0f} after cycle {count}")
        # Dask opens connections and threads on demand, so a few may come late without leaking.
        if last - first > allowed * (count - 1 - warm) + (16 if name == "MiB" else 3):
            defects.append(f"{name} grew from {first:.0f} to {last:.0f}")
    return defects


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--cycles", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    dask.config.set(_SETTINGS)
    defects = chaos(chosen.faults, chosen.seed) if chosen.faults else []
    defects += cycles(chosen.cycles) if chosen.cycles else []
    print("\n".join(defects) or "No defects.")
    raise SystemExit(bool(defects))


if __name__ == "__main__":
    main()
