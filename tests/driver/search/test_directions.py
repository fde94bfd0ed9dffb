import pickle
import time

import keras
import numpy as np
import optuna
import pandas as pd
import pytest

from dtf_lab import DtfError
from dtf_lab.driver.search import directions, optuna_internals, studies
from tests.support import small_model

M = keras.metrics
X = np.random.default_rng(0).normal(size=400)
SIGNS = pd.DataFrame({"x": X, "y": (X > 0) * 1.0})


def hits(y_true, y_pred):
    return keras.ops.cast(keras.ops.equal(y_true, keras.ops.round(y_pred[:, 0])), "float32")


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("val_mean_io_u", lambda: M.MeanIoU(2), "maximize"),
        ("pearson_correlation", M.PearsonCorrelation, "maximize"),
        ("val_caught", lambda: M.SensitivityAtSpecificity(0.5, name="caught"), "maximize"),
        ("val_f1_error", lambda: M.MeanAbsoluteError(name="f1_error"), "minimize"),
        ("val_first_acc", lambda: "acc", "maximize"),
        ("mae", lambda: "mae", "minimize"),
        ("val_auc", lambda: "AUC", "maximize"),
        ("val_previous_loss", lambda: "accuracy", "minimize"),
        ("val_hits", lambda: hits, None),
    ],
)
def test_the_direction_is_the_keras_metrics_own(name, make, expected):
    assert directions.of(name, lambda: small_model(metrics=[make()])) == expected


def good_or_bad(metric):
    """Even trials are right about every row and odd ones wrong, and neither learns."""

    def model(trial):
        trial.suggest_categorical("unused", [0, 1])
        start = keras.initializers.Constant(-5.0 if trial.number % 2 else 5.0)
        built = keras.Sequential([keras.layers.Dense(1, "sigmoid", kernel_initializer=start)])
        built.compile(keras.optimizers.SGD(0.0), "binary_crossentropy", metrics=[metric()])
        return built

    return model


def search(cluster, metric, name, **options):
    options = {"label": "y", "trials": 2, "metric": name} | options
    found = cluster.search(good_or_bad(metric), SIGNS, **options)
    return found.best.model.get_weights()[0].item() > 0, found


def test_a_search_keeps_the_best_model_whatever_its_metric_is_called(cluster):
    good, found = search(cluster, lambda: M.BinaryIoU(), "binary_io_u")
    assert good and [trial.state.name for trial in found.study.trials] == ["COMPLETE"] * 2


def test_a_direction_that_keras_does_not_know_must_be_given(cluster):
    with pytest.raises(DtfError, match=r"'hits' should rise or fall\. Pass direction="):
        search(cluster, lambda: hits, "hits")
    assert search(cluster, lambda: hits, "hits", direction="maximize")[0]


def test_a_study_of_another_direction_or_metric_is_refused(cluster):
    with pytest.raises(DtfError, match="would minimize 'accuracy', which should be maximized"):
        search(cluster, lambda: "accuracy", "accuracy", study=optuna.create_study())
    search(cluster, lambda: "mae", "loss", study=(study := optuna.create_study()), trials=1)
    with pytest.raises(DtfError, match="judged by 'loss'"):
        search(cluster, lambda: "mae", "mae", study=study)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler",
    [optuna.samplers.GridSampler({"unused": [0, 1]}), optuna.samplers.BruteForceSampler()],
)
def test_a_sampler_that_runs_out_ends_the_search(cluster, sampler):
    study = optuna.create_study(sampler=sampler)
    good, _ = search(cluster, lambda: "mae", "loss", study=study, trials=30)
    assert good and {t.params["unused"] for t in study.trials} == {0, 1} and len(study.trials) < 9


@pytest.mark.parametrize(("silent", "states"), [(5, ["RUNNING"]), (90, ["FAIL", "WAITING"])])
def test_a_trial_whose_driver_on_another_host_has_fallen_silent_is_tried_again(silent, states):
    study = optuna.create_study()
    study.ask().set_user_attr("dtf_driver", ["elsewhere", 1, time.time() - silent])
    studies.requeue_orphans(study)
    assert [trial.state.name for trial in study.trials] == states


def test_an_sqlite_study_travels_to_another_folder_or_host_and_back(tmp_path, monkeypatch):
    def travelled(study):
        return pickle.loads(pickle.dumps(studies.portable(study)))

    monkeypatch.chdir(tmp_path)
    study = optuna.create_study(storage="sqlite:///study.db", direction="maximize")
    study.tell(study.ask(), 1.0)
    sent = pickle.dumps(studies.portable(study))
    monkeypatch.chdir(tmp_path.parent)
    assert optuna_internals.storage_url(pickle.loads(sent)) == f"sqlite:///{tmp_path}/study.db"
    (tmp_path / "study.db").rename(tmp_path / "out-of-sight")
    copy = pickle.loads(sent)
    with pytest.warns(UserWarning, match="cannot see sqlite"):
        studies.warn_if_copied(copy)
    copy.tell(copy.ask(), 2.0)
    assert not (tmp_path / "study.db").exists() and travelled(copy).best_value == 2
    (tmp_path / "out-of-sight").rename(tmp_path / "study.db")
    travelled(copy), travelled(copy)
    assert [trial.value for trial in study.trials] == [1, 2]
