"""Random faults during training, and many start, fit and stop cycles. Exits 1 on any defect."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from distributed import Client

import dtf_lab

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
MODES = ("sync", "ps", "local")
_HANG_SECONDS = 180


def counting_model() -> Any:
    """Weight number i rises by exactly one for each kept update that saw row i."""
    import keras
    import tensorflow as tf

    def pause(x: Any) -> Any:
        time.sleep(0.01)
        return x

    class Total(keras.Loss):
        def call(self, y_true: Any, y_pred: Any) -> Any:
            return tf.reshape(tf.numpy_function(pause, [0.0], tf.float32), []) - y_pred

    ids = keras.Input((), dtype="int64", name="id")
    model = keras.Model({"id": ids}, keras.layers.Embedding(ROWS, 1, "zeros")(ids))
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


def _fit(dtf: dtf_lab.Cluster, mode: str, batch_size: int = 16, folder: Path | None = None) -> Any:
    data = dd.from_pandas(pd.DataFrame({"id": np.arange(ROWS), "y": 0.0}), npartitions=12)
    options: dict[str, Any] = {"features": {"id": "id"}, "label": "y", "batch_size": batch_size}
    return dtf.fit(
        counting_model(),
        data,
        mode=mode,
        epochs=EPOCHS,
        wait=False,
        checkpoint_dir=folder,
        **options,
    )


def _client() -> Client:
    return Client(
        n_workers=3, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )


def _strike(dtf: dtf_lab.Cluster, node: Any, fault: str) -> None:
    if fault == "retire Dask worker":
        dtf.client.retire_workers([node.dask_worker])
        dtf.client.cluster.scale(len(dtf.client.cluster.workers) + 1)
        return
    victim = psutil.Process(node.pid)
    for _ in range({"kill launcher": 1, "kill Dask worker": 2}.get(fault, 0)):
        victim = psutil.Process(victim.ppid())
    victim.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)


def _block(folder: Path) -> None:
    """For two seconds a file stands in the folder's place, so that every write fails."""
    aside = folder.rename(folder.with_suffix(".aside"))
    folder.touch()
    time.sleep(2)
    folder.unlink()
    aside.rename(folder)


def _left_behind(seen: set[psutil.Process]) -> list[str]:
    time.sleep(1)
    left = []
    for process in seen:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                left.append(f"process {process.pid}")
    return left


def chaos(faults: int, seed: int) -> list[str]:
    """Three faults per fit. Returns the defects."""
    chance, defects, struck = random.Random(seed), [], Counter[str]()
    noticed, resumed, seen = [], [], set[psutil.Process]()
    shared_memory = set(Path("/dev/shm").iterdir())
    with (
        tempfile.TemporaryDirectory() as store,
        _client() as client,
        dtf_lab.start(client, ps=2, worker=3) as dtf,
    ):
        for number in range(0, faults, 3):
            mode, folder = MODES[number // 3 % 3], Path(store, str(number))
            job, deadline = _fit(dtf, mode, 16, folder), time.monotonic() + _HANG_SECONDS

            def wait_for(test: Any, job: Any = job, deadline: float = deadline) -> float:
                started = time.monotonic()
                while not (job.done() or test(dtf.status()) or time.monotonic() > deadline):
                    time.sleep(0.02)
                return time.monotonic() - started

            def training(status: Any) -> bool:
                return bool(status.state == "running" and status.job.epoch and not status.job.note)

            for _ in range(min(3, faults - number)):
                wait_for(training)
                time.sleep(chance.uniform(0.05, 0.5))
                status, fault = dtf.status(), chance.choice(FAULTS)
                if job.done() or status.job is None:
                    break
                node = chance.choice(status.nodes if mode == "ps" else status.workers)
                seen |= {
                    p
                    for n in status.nodes
                    for p in (psutil.Process(n.pid), psutil.Process(n.pid).parent())
                    if p
                }
                struck[fault] += 1
                if fault == "scale":
                    dtf.scale(worker=chance.choice(list({2, 3, 4} - {len(status.workers)})))
                    continue
                if fault == "store outage":
                    _block(folder)
                    continue
                _strike(dtf, node, fault)
                noticed.append(
                    wait_for(lambda now, before=status.job.restarts: now.job.restarts > before)
                )
                resumed.append(noticed[-1] + wait_for(training))
            try:
                counts = job.result(_HANG_SECONDS).model.get_weights()[0]
                if wrong := int((counts != EPOCHS).sum()):
                    defects.append(f"{mode}: {wrong} rows were lost or repeated")
            except dtf_lab.DtfError as error:
                defects.append(f"{mode}: {error}")
                job.cancel()
        seen |= {psutil.Process(node.pid) for node in dtf.status().nodes}
    defects += _left_behind(seen) + [
        str(p) for p in set(Path("/dev/shm").iterdir()) - shared_memory if "sem.mp" not in p.name
    ]
    print(f"{struck.total()} faults: {dict(struck)}")
    for name, seconds in (("noticed", noticed), ("training again", resumed)):
        median, worst = statistics.median(seconds), max(seconds)
        print(f"{name} after {median:.1f} s (median), {worst:.1f} s (worst)")
    return defects + (["some faults came too late"] if struck.total() < faults else [])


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
                _fit(dtf, MODES[number % 3], 500).result(_HANG_SECONDS)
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
    dask.config.set({"dtf.recovery.checkpoint-interval": "200ms", "dtf.feed.queue-bytes": "16KiB"})
    defects = chaos(chosen.faults, chosen.seed) if chosen.faults else []
    defects += cycles(chosen.cycles) if chosen.cycles else []
    print("\n".join(defects) or "No defects.")
    raise SystemExit(bool(defects))


if __name__ == "__main__":
    main()
