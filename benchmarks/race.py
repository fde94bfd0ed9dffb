"""The time from calling `fit` to a given held-out loss, against Keras in one process."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from benchmarks import peers, training
from benchmarks.suites import Comparison, Round, Suite, apart
from benchmarks.workloads import FEATURES, Measured, Task, make_model, write_files

# No model can do better than about 0.153 on this data.
_GOAL = 0.156
_MOST_EPOCHS = 10


class Finish(keras.callbacks.Callback):
    """Stops at the end of the first epoch that reaches the goal. Scoring is not timed."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        frame = pd.read_parquet(Task(folder, files=17).paths[-1])
        self._x, self._y = frame[FEATURES].to_numpy(), frame.y.to_numpy()
        self._started, self.measured = time.perf_counter(), Measured(np.inf)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        paused = time.perf_counter()
        loss = float(keras.losses.binary_crossentropy(self._y, self.model(self._x)[:, 0]))
        if loss <= _GOAL:
            self.measured, self.model.stop_training = Measured(paused - self._started, loss), True
        self._started += time.perf_counter() - paused


def plain(folder: str, at_once: int, xla: bool) -> Measured:
    import tensorflow as tf

    x, y = Task(Path(folder)).arrays()
    batches = tf.data.Dataset.from_tensors((x, y)).rebatch(256, drop_remainder=True).repeat()
    finish, steps = Finish(Path(folder)), len(x) // 256 // at_once * at_once
    model = make_model(keras, "dense", steps_per_execution=at_once, jit_compile=xla)
    options = {"steps_per_epoch": steps, "verbose": 0, "shuffle": False, "callbacks": [finish]}
    model.fit(batches.prefetch(8), epochs=_MOST_EPOCHS, **options)
    return finish.measured


def suite(folder: Path) -> Suite:
    write_files(folder, 17)
    best = peers.best_keras(folder)
    rival = f"Keras on TensorFlow ({best})"

    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            data, finish = training.frame(Task(folder)), Finish(folder)
            options: dict[str, Any] = {"label": "y", "epochs": _MOST_EPOCHS, "callbacks": [finish]}
            dtf.fit(make_model(keras, "dense"), data, mode="local", **options)
        yield "local", finish.measured
        environment = peers.environment("tensorflow", best.one_thread)
        yield rival, apart(plain, str(folder), best.steps, best.xla, env=environment)

    title = f"Time to a held-out loss of {_GOAL}, local, batch 256"
    return Suite(one_round, [Comparison(title, "local", (rival,), "s")])
