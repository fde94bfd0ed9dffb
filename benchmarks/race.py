"""The time from calling `fit` to its first step and to a given loss, against plain Keras."""

from __future__ import annotations

import time
from collections.abc import Callable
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


class FirstStep(keras.callbacks.Callback):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.measured = Measured(time.perf_counter() - self._started)
        self.model.stop_training = True


RACES: dict[str, Callable[[Path], Any]] = {
    "Time to the first step, on a new cluster": FirstStep,
    f"Time to a held-out loss of {_GOAL}, on the same cluster": Finish,
}


def plain(folder: str, race: str, at_once: int, xla: bool) -> Measured:
    x, y = Task(Path(folder)).arrays()
    batches = peers.endless_batches(x, y, 256)
    judge, steps = RACES[race](Path(folder)), len(x) // 256 // at_once * at_once
    model = make_model(keras, "dense", steps_per_execution=at_once, jit_compile=xla)
    options = {"steps_per_epoch": steps, "verbose": 0, "shuffle": False, "callbacks": [judge]}
    model.fit(batches, epochs=_MOST_EPOCHS, **options)
    return judge.measured


def suite(folder: Path) -> Suite:
    write_files(folder, 17)
    best = peers.best_keras(folder)
    rival = f"Keras on TensorFlow ({best})"
    options: dict[str, Any] = {"label": "y", "epochs": _MOST_EPOCHS, "mode": "local"}

    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            for race, kind in RACES.items():
                data, judge = training.frame(Task(folder)), kind(folder)
                dtf.fit(make_model(keras, "dense"), data, callbacks=[judge], **options)
                yield race, judge.measured
        environment = peers.environment("tensorflow", best.one_thread)
        for race in RACES:
            arguments = str(folder), race, best.steps, best.xla
            yield f"{rival}|{race}", apart(plain, *arguments, env=environment)

    return Suite(one_round, [Comparison(race, race, (f"{rival}|{race}",), "s") for race in RACES])
