"""Each mode beside "the cores": the sum of two one-thread Keras processes that exchange nothing."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from unittest import mock

import dtf_lab
from benchmarks import boosting, peers, real_tables, training
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured, Task, write_files

T = TypeVar("T")

_MODES, _SMALL_ROWS = ("local", "sync"), 1000


@contextlib.contextmanager
def _usual_cluster() -> Iterator[dtf_lab.Cluster]:
    """As `start` makes it, with TLS."""
    with mock.patch.dict(os.environ):
        started = dtf_lab.start(worker=2)
    with started:
        yield started


def _on_each_core(work: Callable[[], T], cores: int) -> list[T]:
    """TensorFlow runs several ops at once, so a process would borrow its neighbour's core."""

    def pinned(core: int) -> T:
        os.sched_setaffinity(0, {core})  # That is this thread's, which its processes inherit.
        return work()

    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(pinned, sorted(os.sched_getaffinity(0))[:cores]))


def suite(folder: Path) -> Suite:
    write_files(folder, 16)
    tasks = [Task(folder, "dense", size, timed_epochs=n) for size, n in ((256, 2), (4096, 4))]
    best = peers.tuned("tensorflow", tasks)
    (alone,) = _on_each_core(lambda: list(peers.tuned("tensorflow", tasks).items()), cores=1)

    def one_round() -> Round:
        with _usual_cluster() as dtf:
            for mode in _MODES:
                for task in tasks:
                    yield f"{mode}|{task.batch_size}", training.fit_on(dtf, task, mode)
        both = _on_each_core(lambda: peers.run("tensorflow", alone), cores=2)
        for order in alone:
            yield (
                f"The cores|{order[0].batch_size}",
                Measured(sum(one[order].value for one in both)),
            )
        for (task, _), measured in peers.run("tensorflow", list(best.items())).items():
            yield f"One Keras process|{task.batch_size}", measured

    return Suite(
        one_round,
        [
            Comparison(f"{mode}, batch {size}", f"{mode}|{size}", (f"{rival}|{size}",))
            for rival in ("The cores", "One Keras process")
            for mode in _MODES
            for size in (task.batch_size for task in tasks)
        ],
    )


def small_fit(folder: Path) -> Suite:
    train, test, is_class = real_tables.split(real_tables.REPORTED_ON["deliveries"])

    def one_round() -> Round:
        with _usual_cluster() as dtf:
            for _ in range(2):
                started = time.perf_counter()
                dtf.fit(dtf_lab.tabular("number"), train[:_SMALL_ROWS], label="y", seed=0)
            yield "tabular", Measured(time.perf_counter() - started)
        yield (
            "CatBoost",
            Measured(boosting.boosted(train[:_SMALL_ROWS], test, is_class)["CatBoost"][1]),
        )

    title = f"`tabular` on {_SMALL_ROWS:,} rows, a cluster's second fit"
    return Suite(one_round, [Comparison(title, "tabular", ("CatBoost",), "s")])
