"""dtf_lab's side of the training figures: public calls with default settings."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import dask
import dask.dataframe as dd
import keras
import numpy as np
import pandas as pd
import psutil
from distributed import Client

import dtf_lab
from benchmarks.memory import peak_memory
from benchmarks.workloads import Measured, Stopwatch, Task, make_model

WATCHED_EPOCHS = 5

# Opens the page's session and receives its updates, but draws nothing.
_VIEWER = """
import re, sys, urllib.request, websocket
page = urllib.request.urlopen(sys.argv[1]).read().decode()
token = re.search('"token":"([^"]+)"', page)[1]
socket = websocket.create_connection(f"ws{sys.argv[1][4:]}/ws", subprotocols=["bokeh", token])
while "PATCH-DOC" not in str(socket.recv()):
    pass
print("watching", flush=True)
while True:
    socket.recv()
"""


def dask_client(**options: Any) -> Client:
    """Dask leaves its workers' malloc settings in `os.environ`, where they would slow the peers."""
    with mock.patch.dict(os.environ):
        return Client(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            **options,
        )


@contextlib.contextmanager
def cluster(**jobs: int) -> Iterator[dtf_lab.Cluster]:
    with dask_client() as client, dtf_lab.start(client, **jobs) as started:
        yield started


@contextlib.contextmanager
def usual_cluster() -> Iterator[dtf_lab.Cluster]:
    """As `start` makes it, with TLS."""
    with mock.patch.dict(os.environ):
        started = dtf_lab.start(worker=2)
    with started:
        yield started


def frame(task: Task) -> Any:
    data = dd.read_parquet(task.paths)
    return data.head(task.rows, compute=False) if task.rows else data


def fit_on(dtf: dtf_lab.Cluster, task: Task, mode: str = "sync", epochs: int = 0) -> Measured:
    """Each worker takes the task's batch."""
    parts = len(dtf.status().workers) if mode == "sync" else 1
    watch = Stopwatch(keras)
    options: dict[str, Any] = {
        "label": "y",
        "epochs": epochs or task.epochs,
        "batch_size": task.batch_size * parts,
    }
    dtf.fit(
        make_model(keras, task.model), frame(task), mode=mode, callbacks=[watch.callback], **options
    )
    return watch.measured(task.total_rows)


def fit_watched(dtf: dtf_lab.Cluster, task: Task, browser: bool) -> Measured:
    """With a real browser on the same cores, or with only the cost of serving one elsewhere."""
    from playwright.sync_api import sync_playwright

    link = str(dtf.dashboard_link)
    with contextlib.ExitStack() as stack:
        if browser:
            flags = [
                "--disable-background-networking",
                "--disable-gpu",
                "--disable-component-update",
            ]
            flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
            chromium = stack.enter_context(sync_playwright()).chromium
            page = chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
            page.goto(link)
            page.get_by_text("TensorFlow cluster running").wait_for()
        else:
            viewer = subprocess.Popen([sys.executable, "-c", _VIEWER, link], stdout=subprocess.PIPE)
            stack.callback(viewer.wait)
            stack.callback(viewer.kill)
            assert viewer.stdout and viewer.stdout.readline(), "the viewer got no update"
        time.sleep(2)
        return fit_on(dtf, task, epochs=WATCHED_EPOCHS)


def time_and_memory(task: Task) -> tuple[Measured, Measured]:
    """The cache is one that even the smaller task fills."""
    small = dask.config.set({"dtf.feed.cache-bytes": "64MiB"})
    with small, cluster(worker=2) as dtf, peak_memory() as peak:
        started = time.perf_counter()
        loss = fit_on(dtf, task, epochs=2).loss
        return Measured(time.perf_counter() - started, loss), Measured(peak[0] / 2**20)


def embedding_step(dtf: dtf_lab.Cluster, table_rows: int, optimizer: str, mode: str) -> Measured:
    """Milliseconds per step."""
    rows, random = 250_000, np.random.default_rng(0)
    ids = random.integers(table_rows, size=rows)
    data = pd.DataFrame({"id": ids, "y": (ids % 2).astype("float32")})
    inputs = keras.Input((), dtype="int64", name="id")
    outputs = keras.layers.Dense(1, "sigmoid")(keras.layers.Embedding(table_rows, 16)(inputs))
    model = keras.Model({"id": inputs}, outputs)
    model.compile(optimizer, "binary_crossentropy")
    watch = Stopwatch(keras)
    dtf.fit(
        model,
        data,
        features={"id": "id"},
        label="y",
        epochs=4,
        batch_size=256 * (2 if mode == "sync" else 1),
        mode=mode,
        callbacks=[watch.callback],
    )
    return Measured(1000 * 2 * 256 / watch.measured(rows).value, watch.loss)


def predict(task: Task) -> tuple[Measured, Measured]:
    """dtf_lab from Parquet, and Keras in one process from memory."""
    with usual_cluster() as dtf:
        trained = dtf.fit(make_model(keras, "dense"), frame(task).head(999), label="y")
        x = task.arrays()[0]
        trained.model.predict(x[:9000], batch_size=4096, verbose=0)
        started = time.perf_counter()
        dtf.predict(trained, frame(task)).prediction.sum().compute()
        middle = time.perf_counter()
        trained.model.predict(x, batch_size=4096, verbose=0)
        return Measured(len(x) / (middle - started)), Measured(
            len(x) / (time.perf_counter() - middle)
        )


def scheduler_cost() -> Measured:
    """The share of a core, in percent, that 64 reporting nodes add to an outside scheduler."""
    from benchmarks.hosts import outside_scheduler

    def report(node: Any) -> None:
        for second in range(9):
            node.report(second=second)
            time.sleep(1)

    with outside_scheduler() as (client, scheduler):

        def percent() -> float:
            return float(psutil.Process(scheduler).cpu_percent(5))

        idle = percent()
        with dtf_lab.start(client, worker=64) as dtf:
            job = dtf.run(report, wait=False)
            time.sleep(2)
            busy = percent()
            job.result()
        return Measured(busy - idle)


def _longest_standstill(dtf: dtf_lab.Cluster, over: Callable[[Any], bool]) -> float:
    """The longest that the first worker's count of rows stays the same, until it is `over`."""
    rows, since, longest = -1, time.perf_counter(), 0.0
    while not over(status := dtf.status()):
        now = time.perf_counter()
        longest = max(longest, now - since)
        if status.workers[0].rows != rows:
            rows, since = status.workers[0].rows, now
        time.sleep(0.05)
    return longest


def growth(task: Task, mode: str, workers: int) -> dict[str, Measured]:
    """A fit gains a worker. Its pause is watched until the new one has trained an epoch's share."""
    with cluster(worker=workers, **({"ps": 1} if mode == "ps" else {})) as dtf:
        model = make_model(keras, task.model)
        run = dtf.fit(model, frame(task), label="y", epochs=999, mode=mode, wait=False)
        while not len(run.history):
            time.sleep(0.2)
        steady = _longest_standstill(dtf, lambda now: now.job.epoch > 2)
        dtf.scale(worker=workers + 1)
        started, share = time.perf_counter(), task.total_rows / (workers + 1)
        trained_at: list[float] = []

        def over(now: Any) -> bool:
            trained_at.extend([time.perf_counter() - started] * bool(now.workers[-1].rows))
            return bool(now.workers[-1].rows >= share)

        pause = _longest_standstill(dtf, over)
        run.cancel()
    seconds = {"steady": steady, "pause": pause, "joined": trained_at[0]}
    return {name: Measured(value) for name, value in seconds.items()}
