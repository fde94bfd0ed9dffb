"""`tabular` for counts and for quantiles, against LightGBM with the same objective."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dtf_lab
from benchmarks import real_tables, training
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured

_LEVELS = 0.1, 0.9


def _boosted(train: pd.DataFrame, test: pd.DataFrame, **objective: Any) -> Any:
    import lightgbm

    x = pd.concat([train, test]).drop(columns="y")
    x = x.astype({name: "category" for name in x if x[name].dtype.kind == "O"})
    cut, end = round(0.85 * len(train)), len(train)
    fitted, stopping = (
        lightgbm.Dataset(x[:cut], train.y[:cut]),
        lightgbm.Dataset(x[cut:end], train.y[cut:]),
    )
    options, stop = (
        {"learning_rate": 0.05, "verbose": -1},
        lightgbm.early_stopping(50, verbose=False),
    )
    return lightgbm.train(
        options | objective, fitted, 10_000, [stopping], callbacks=[stop]
    ).predict(x[end:])


def _deviance(y: Any, predicted: Any) -> Measured:
    return Measured(float(2 * np.mean(y * np.log(np.maximum(y, 1e-9) / predicted) - y + predicted)))


def _pinball(y: Any, predicted: list[Any]) -> Measured:
    errors, levels = y - np.array(predicted), np.array(_LEVELS)[:, None]
    return Measured(float(np.maximum(levels * errors, (levels - 1) * errors).mean()))


def suite(folder: Path) -> Suite:
    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            for name, load in real_tables.COUNTS.items():
                train, test, _ = real_tables.split(load)
                ours = dtf.fit(dtf_lab.tabular("counts"), train, label="y", seed=0).predict(test)
                yield name, _deviance(y := test.y.to_numpy(), ours.prediction.to_numpy())
                yield f"LightGBM|{name}", _deviance(y, _boosted(train, test, objective="poisson"))
            for name in real_tables.QUANTILES:
                train, test, _ = real_tables.split(real_tables.REPORTED_ON[name])
                ours = dtf.fit(
                    dtf_lab.tabular(quantiles=_LEVELS), train, label="y", seed=0
                ).predict(test)
                yield name, _pinball(y := test.y.to_numpy(), [ours[f"q{q}"] for q in _LEVELS])
                theirs = [_boosted(train, test, objective="quantile", alpha=q) for q in _LEVELS]
                yield f"LightGBM|{name}", _pinball(y, theirs)

    losses = dict.fromkeys(real_tables.COUNTS, "Poisson deviance")
    losses |= dict.fromkeys(real_tables.QUANTILES, "pinball loss at 0.1 and 0.9")
    return Suite(
        one_round,
        [Comparison(f"{n}, {loss}", n, (f"LightGBM|{n}",), "") for n, loss in losses.items()],
    )
