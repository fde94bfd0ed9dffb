"""The comparison that a user would make: this cluster against no cluster."""

from __future__ import annotations

import itertools
from pathlib import Path

from benchmarks import peers, training
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Task, write_files

_PAIRS = [
    ("local", "tensorflow"),
    ("local", "jax"),
    ("sync", "tensorflow"),
    ("sync", "ddp"),
    ("one worker", "tensorflow"),
]


def suite(folder: Path) -> Suite:
    write_files(folder, 16)
    tasks = [Task(folder, "dense", size, timed_epochs=n) for size, n in ((256, 2), (4096, 4))]
    settings = {peer: peers.tuned(peer, tasks) for peer in peers.NAMES}

    def label(peer: str, task: Task) -> str:
        return f"{peers.NAMES[peer]} ({settings[peer][task]})|{task.batch_size}"

    def one_round() -> Round:
        for workers, modes in ((2, ("local", "sync")), (1, ("sync",))):
            with training.cluster(worker=workers) as dtf:
                for mode, task in itertools.product(modes, tasks):
                    name = mode if workers > 1 else "one worker"
                    yield f"{name}|{task.batch_size}", training.fit_on(dtf, task, mode)
        for peer, chosen in settings.items():
            for (task, _), measured in peers.run(peer, list(chosen.items())).items():
                yield label(peer, task), measured

    comparisons = [
        Comparison(
            f"`fit`, {ours}, batch {task.batch_size}",
            f"{ours}|{task.batch_size}",
            (label(peer, task),),
        )
        for ours, peer in _PAIRS
        for task in tasks
    ]
    return Suite(one_round, comparisons)
