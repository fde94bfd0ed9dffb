"""Searches, with real trials on real nodes."""

import sys
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest

import dtf_lab
from dtf_lab.common.errors import DtfError
from tests.support import (
    COUNTED,
    dask_client,
    learnable,
    numbered,
    partitioned,
    sleeper,
    small_model,
    until,
    visit_counter,
    visits,
)

pytestmark = pytest.mark.slow

OPTIONS = {"label": "y", "validation_split": 0.2, "batch_size": 32, "seed": 0}


@pytest.fixture
def tuned():
    def model(trial):
        import keras

        rate = trial.suggest_float("rate", 1e-5, 1e-1, log=True)
        if rate < 2e-5:
            raise ValueError("too slow")
        layers = [keras.layers.Dense(trial.suggest_int("units", 2, 8)), keras.layers.Dense(1)]
        built = keras.Sequential(layers)
        built.compile(keras.optimizers.SGD(1e30 if rate == 0.1 else rate), "mse")
        return built

    return model


def study_of(*rates, **options):
    study = optuna.create_study(**{"pruner": optuna.pruners.NopPruner()} | options)
    for rate in rates:
        study.enqueue_trial({"rate": rate})
    return study


def test_the_best_trial_is_a_whole_model_and_failures_are_marked(cluster, tuned):
    study = study_of(1e-4, 1e-5, 0.05, 0.1, 2e-4, 3e-4, 4e-4)
    found = cluster.search(tuned, learnable(), trials=7, epochs=2, study=study, **OPTIONS)
    assert found.study.best_trial.number == 2 and len(found.runs) == 7
    assert found.best.history.val_loss.loc[2] == study.best_value
    assert found.best.model.layers[0].units == study.best_params["units"]
    assert "too slow" in study.trials[1].user_attrs["error"]
    assert "NaN" in study.trials[3].user_attrs["error"]
    frame = found.runs.to_frame().set_index("rate")
    assert frame.state[[1e-5, 0.1, 0.05]].tolist() == ["failed", "failed", "finished"]
    assert sum(run.trained is not None for run in found.runs) == 3
    assert repr(found.runs).split("\n")[1].split()[0].endswith("trial-2")
    assert len(cluster.fit(found.best, learnable(), label="y").history) == 3


def test_trials_share_each_read_and_see_every_row_once(cluster, tmp_path):
    def noting(partition):
        (tmp_path / uuid.uuid4().hex).touch()
        return partition

    def model(trial, sizes):
        return visit_counter(sizes["id"])

    data, options = partitioned(numbered(400), [100] * 4), {"ids": "id", "transform": noting}
    found = cluster.search(model, data, trials=3, metric="loss", epochs=2, **options, **COUNTED)
    assert [visits(run.trained) for run in found.runs] == [{0, 2}] * 3  # Row 0 is padding.
    assert len(list(tmp_path.iterdir())) == 2 + 4 + 2 * 4, "probes, statistics and two epochs"


def test_a_search_grows_and_shrinks_and_its_trials_see_every_row_once():
    def model(trial):
        return visit_counter(800, 0.03)

    def trains(name):
        return any(one.name == name and one.rows for one in cluster.status().nodes)

    options = {"trials": 16, "metric": "loss", "epochs": 2, "batch_size": 16, **COUNTED}
    with (
        ThreadPoolExecutor() as pool,
        dask_client(2) as client,
        dtf_lab.start(client, worker=2) as cluster,
    ):
        search = pool.submit(cluster.search, model, numbered(800), study=study_of(), **options)
        until(lambda: trains("worker/1"), 60)
        cluster.scale(worker=3)
        until(lambda: trains("worker/2"), 60)
        assert not search.done()
        cluster.scale(worker=2)
        found = search.result(120)
        assert [trial.state.name for trial in found.study.trials] == ["COMPLETE"] * 16
        assert visits(found.best) == {2} and cluster.status().counts == {"worker": 2}
        assert len({trial.value for trial in found.study.trials}) == 1


def test_the_pruner_ends_a_trial(cluster, tuned):
    study = study_of(1e-4, 0.05, pruner=optuna.pruners.ThresholdPruner(upper=0.3))
    found = cluster.search(tuned, learnable(), trials=2, epochs=4, study=study, **OPTIONS)
    states = {run.name[-1]: (run.state, len(run.history)) for run in found.runs}
    assert states == {"0": ("pruned", 1), "1": ("finished", 4)}
    assert study.trials[0].state.name == "PRUNED"


def test_a_stored_study_goes_on_and_its_best_model_comes_back(cluster, tuned, tmp_path):
    stored = {
        "storage": f"sqlite:///{tmp_path}/study.db",
        "study_name": "s",
        "load_if_exists": True,
    }
    for rate in (0.05, 1e-4):
        with warnings.catch_warnings(record=True, action="always") as said:
            study = study_of(rate, **stored)
            found = cluster.search(tuned, learnable(), trials=1, study=study, **OPTIONS)
    assert any("trained again" in str(one.message) for one in said) and len(study.trials) == 2
    assert found.best.history.val_loss.loc[1] == pytest.approx(study.best_value)


def test_a_cancelled_search_keeps_what_had_finished(cluster):
    def model(trial):
        return small_model(*[sleeper(1)] * (trial.number > 0))

    def cancel():
        until(lambda: any(job.kind == "search" and job.epoch > 1 for job in cluster.status().jobs))
        cluster.runs[cluster.status().job.name].cancel()

    threading.Thread(target=cancel).start()
    with pytest.warns(UserWarning, match="stopped early"):
        found = cluster.search(model, learnable(), trials=99, **OPTIONS)
    assert len(found.best.history) == 1 and not cluster.status().jobs
    assert {trial.state.name for trial in found.study.trials} == {"COMPLETE", "FAIL"}


def test_tabular_can_be_searched(cluster):
    def model(trial):
        return dtf_lab.tabular(width=trial.suggest_int("width", 8, 16))

    found = cluster.search(model, learnable(), trials=1, metric="val_accuracy", epochs=3, **OPTIONS)
    assert found.study.direction.name == "MAXIMIZE" and found.study.best_value > 0.8


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda trial: 1 / 0, {}, "first 5 trials all failed alike: ZeroDivisionError"),
        (lambda trial: small_model(), {"metric": "val_los"}, "Did you mean 'val_loss'"),
        (lambda trial: small_model(), {"validation_split": 0}, "needs validation_split"),
        (lambda trial: small_model(), {"label": "yy"}, "Did you mean 'y'"),
        (lambda: small_model(), {}, "takes an Optuna trial"),
    ],
)
def test_a_hopeless_search_stops_with_its_cause(cluster, model, options, message):
    with pytest.raises(DtfError, match=message):
        cluster.search(model, learnable(50), trials=50, **OPTIONS | options)
    assert not cluster.status().jobs


def test_a_missing_optuna_is_named(cluster, tuned, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(DtfError, match=r"dtf_lab\[search\]"):
        cluster.search(tuned, learnable(), trials=1, **OPTIONS)
