"""Many models: `search` against Optuna over plain Keras."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import optuna
import pandas as pd
import psutil

import dtf_lab
from benchmarks import peers, training
from benchmarks.suites import Comparison, Round, Suite, apart
from benchmarks.workloads import Measured, dense

_TRIALS, _EPOCHS, _ROWS, _RATES = 16, 3, 10**6, np.geomspace(1e-4, 1e-2, 16)


def _csv(folder: Path) -> Path:
    if not (path := folder / "search.csv").exists():
        random = np.random.default_rng(0)
        frame = pd.DataFrame(random.normal(size=(_ROWS, 8)).round(4)).add_prefix("n")
        words = {f"t{n}": random.choice([f"word{w}" for w in range(8)], _ROWS) for n in range(3)}
        label = frame.n0 * frame.n1 + (words["t0"] == "word0") > 0
        frame.assign(**words, y=label * 1).to_csv(path, index=False)
    return path


def _study() -> Any:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(pruner=optuna.pruners.NopPruner())
    for rate in _RATES:
        study.enqueue_trial({"rate": float(rate)})
    return study


def plain(path: str, at_once: int, xla: bool) -> Measured:
    """The data is encoded once, and that is not timed."""
    frame = pd.get_dummies(pd.read_csv(path)).astype("float32")
    x, y = frame.drop(columns="y").to_numpy(), frame.y.to_numpy()
    batches = peers.endless_batches(np.ascontiguousarray(x), y, 256)
    steps = _ROWS // 256 // at_once * at_once

    def objective(trial: Any) -> float:
        rate = trial.suggest_float("rate", 1e-4, 1e-2)
        model = dense(keras, rate, steps_per_execution=at_once, jit_compile=xla)
        fitted = model.fit(batches, epochs=_EPOCHS, steps_per_epoch=steps, verbose=0, shuffle=False)
        return fitted.history["loss"][-1]

    study, started = _study(), time.perf_counter()
    study.optimize(objective, _TRIALS)
    rows = _TRIALS * _EPOCHS * steps * 256
    return Measured(rows / (time.perf_counter() - started), study.best_value)


def search(folder: Path) -> Suite:
    best, path = peers.best_keras(folder), _csv(folder)
    rival = f"Optuna over Keras ({best})"

    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            data, study, started = dtf_lab.read(path), _study(), time.perf_counter()
            options: dict[str, Any] = {"label": "y", "epochs": _EPOCHS, "metric": "loss"}
            dtf.search(
                lambda trial: dense(keras, trial.suggest_float("rate", 1e-4, 1e-2)),
                data,
                trials=_TRIALS,
                study=study,
                **options,
            )
            seconds = time.perf_counter() - started
        yield "search", Measured(_TRIALS * _EPOCHS * _ROWS / seconds, study.best_value)
        environment = peers.environment("tensorflow", best.one_thread)
        yield rival, apart(plain, str(path), best.steps, best.xla, env=environment)

    return Suite(one_round, [Comparison("`search`, 16 trials", "search", (rival,))])


def trials(folder: Path) -> Suite:
    frame = pd.DataFrame(np.random.default_rng(0).random((512, 4))).add_prefix("c")

    def one_round() -> Round:
        with training.cluster(worker=1) as dtf:
            for name, count in (("after 10", 10), ("after 100", 90)):
                found = dtf.search(
                    lambda trial: dense(keras), frame, label="c0", trials=count, metric="loss"
                )
                node = psutil.Process(dtf.status().nodes[0].pid)
                yield name, Measured(node.memory_info().rss / 2**20)
            yield "turn", Measured(found.runs.to_frame().started.diff().median().total_seconds())

    return Suite(
        one_round,
        [
            Comparison("A node's memory after 100 trials", "after 100", ("after 10",), "MiB"),
            Comparison("A whole trial of two steps, tracing included", "turn", unit="s"),
        ],
    )
