"""`tabular` against LightGBM and CatBoost: held-out error, and time on the same cores."""

from __future__ import annotations

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import dask
import numpy as np
import pandas as pd

import dtf_lab
from benchmarks import real_tables, training
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured

_STOPPING_SHARE, _PATIENCE, _SMALL_ROWS = 0.15, 50, 1000
_CALLS: dict[str, dict[str, Any]] = {"auto": {}, "folds=5": {"folds": 5}}


def error(predicted: Any, test: pd.DataFrame, classes: list[Any] | None) -> float:
    """The log loss, or else the root of the mean squared error."""
    predicted = np.asarray(predicted, float).reshape(len(test), -1)
    if classes is None:
        return float(np.sqrt(np.mean((predicted[:, 0] - test.y) ** 2)))
    shares = np.hstack([1 - predicted, predicted]) if predicted.shape[1] == 1 else predicted
    own = shares[np.arange(len(test)), test.y.map(classes.index).to_numpy(int)]
    return float(-np.log(np.clip(own, 1e-7, 1)).mean())


def boosted(
    train: pd.DataFrame, test: pd.DataFrame, is_class: bool
) -> dict[str, tuple[float, float]]:
    """Each library's error and seconds. CatBoost gets free text as text, which LightGBM lacks."""
    import catboost
    import lightgbm

    classes = sorted(train.y.unique()) if is_class else None
    x = (
        pd.concat([train, test])
        .drop(columns="y")
        .rename(columns=lambda name: name.replace(":", ""))
    )
    y = train.y.map(classes.index).astype(int) if classes else train.y
    words = [name for name in x if x[name].dtype.kind == "O"]
    prose = [name for name in words if x[name].astype(str).str.count(" ").mean() > 5]
    cut, end, found = round(len(train) * (1 - _STOPPING_SHARE)), len(train), {}

    started, coded = time.perf_counter(), x.astype(dict.fromkeys(words, "category"))
    options: dict[str, Any] = {"objective": "regression", "learning_rate": 0.05, "verbose": -1}
    if classes:
        many = {"objective": "multiclass", "num_class": len(classes)}
        options |= many if len(classes) > 2 else {"objective": "binary"}
    fitted, stopping = (
        lightgbm.Dataset(coded[:cut], y[:cut]),
        lightgbm.Dataset(coded[cut:end], y[cut:]),
    )
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    booster = lightgbm.train(options, fitted, 10_000, [stopping], callbacks=[stop])
    seconds = time.perf_counter() - started
    found["LightGBM"] = error(booster.predict(coded[end:]), test, classes), seconds

    started, plain = (
        time.perf_counter(),
        x.fillna(dict.fromkeys(words, "")).astype(dict.fromkeys(words, object)),
    )
    model = (catboost.CatBoostClassifier if classes else catboost.CatBoostRegressor)(
        cat_features=[name for name in words if name not in prose],
        early_stopping_rounds=_PATIENCE,
        allow_writing_files=False,
        verbose=False,
        **({"text_features": prose} if prose else {}),
    )
    model.fit(plain[:cut], y[:cut], eval_set=(plain[cut:end], y[cut:]))
    seconds = time.perf_counter() - started
    predicted = (model.predict_proba if classes else model.predict)(plain[end:])
    return found | {"CatBoost": (error(predicted, test, classes), seconds)}


def _by_tabular(dtf: dtf_lab.Cluster, train: pd.DataFrame, is_class: bool, **options: Any) -> Any:
    model = dtf_lab.tabular("classes" if is_class else "number")
    return dtf.fit(model, train, label="y", epochs="auto", seed=0, **options)


def times(folder: Path) -> Suite:
    tables = [real_tables.split(load) for load in real_tables.REPORTED_ON.values()]

    def one_round() -> Round:
        ours = theirs = 0.0
        with training.usual_cluster() as dtf, warnings.catch_warnings(action="ignore"):
            for train, test, is_class in tables:
                theirs += boosted(train, test, is_class)["CatBoost"][1]
                started = time.perf_counter()
                _by_tabular(dtf, train, is_class)
                ours += time.perf_counter() - started
        yield from (("tabular", Measured(ours)), ("CatBoost", Measured(theirs)))

    return Suite(one_round, [Comparison("`tabular` on ten tables", "tabular", ("CatBoost",), "s")])


def small_fit(folder: Path) -> Suite:
    train, test, is_class = real_tables.split(real_tables.REPORTED_ON["deliveries"])
    train = train[:_SMALL_ROWS]

    def one_round() -> Round:
        with training.usual_cluster() as dtf:
            for _ in range(2):
                started = time.perf_counter()
                _by_tabular(dtf, train, is_class)
            yield "tabular", Measured(time.perf_counter() - started)
        yield "CatBoost", Measured(boosted(train, test, is_class)["CatBoost"][1])

    title = f"`tabular` on {_SMALL_ROWS:,} rows, a cluster's second fit"
    return Suite(one_round, [Comparison(title, "tabular", ("CatBoost",), "s")])


def report(tuned_on: bool) -> None:
    ratios: dict[str, list[float]] = {call: [] for call in _CALLS}
    totals = dict.fromkeys(["LightGBM", "CatBoost", *_CALLS], 0.0)
    print(f"| Table | Rows | {' | '.join(totals)} |\n|---|---|{'---|' * len(totals)}", flush=True)
    with training.usual_cluster() as dtf, warnings.catch_warnings(action="ignore"):
        for name, load in (real_tables.TUNED_ON if tuned_on else real_tables.REPORTED_ON).items():
            train, test, is_class = real_tables.split(load)
            found = boosted(train, test, is_class)
            best = min(loss for loss, _ in found.values())
            for call, options in _CALLS.items():
                started = time.perf_counter()
                trained = _by_tabular(dtf, train, is_class, **options)
                seconds = time.perf_counter() - started
                found[call] = error(trained.predict(test), test, trained.classes), seconds
                ratios[call].append(found[call][0] / best)
            totals = {who: total + found[who][1] for who, total in totals.items()}
            cells = [f"{loss:.4g} in {seconds:.1f} s" for loss, seconds in found.values()]
            print(f"| {name} | {len(train):,} | {' | '.join(cells)} |", flush=True)
    for call, own in ratios.items():
        print(
            f"{call}: geometric mean {np.exp(np.log(own).mean()):.3f}, worst {max(own):.3f}, "
            f"{totals[call]:.0f} s against CatBoost's {totals['CatBoost']:.0f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuned-on", action="store_true", help="the tables that chose the recipe")
    dask.config.set({"dtf.progress": False})
    report(parser.parse_args().tuned_on)
