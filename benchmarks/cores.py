"""Each mode beside "the cores": the sum of two one-thread Keras processes that exchange nothing."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from benchmarks import peers, training
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured, Task, write_files

T = TypeVar("T")

_MODES = ("local", "sync")
# One process is sometimes slower on two cores than on one, so the better of the two counts.
_ONE_PROCESS = ("One Keras process", "One Keras process on one core")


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
        with training.usual_cluster() as dtf:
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
            yield f"{_ONE_PROCESS[0]}|{task.batch_size}", measured
        (pinned,) = _on_each_core(lambda: peers.run("tensorflow", alone), cores=1)
        for (task, _), measured in pinned.items():
            yield f"{_ONE_PROCESS[1]}|{task.batch_size}", measured

    return Suite(
        one_round,
        [
            Comparison(
                f"{mode}, batch {size}", f"{mode}|{size}", tuple(f"{one}|{size}" for one in rivals)
            )
            for rivals in (["The cores"], _ONE_PROCESS)
            for mode in _MODES
            for size in (task.batch_size for task in tasks)
        ],
    )
