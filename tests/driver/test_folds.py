import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import dtf_lab
from dtf_lab.data.feed.splits import Holdout, Places, Split
from tests.support import COUNTED, learnable, numbered, partitioned, small_model, visit_counter


def members(trained):
    return [layer for layer in trained.model.layers if layer.name.startswith("fold_")]


def held_out(model):
    return model.get_weights()[0].ravel() == 0


@given(st.lists(st.integers(0, 30), min_size=1), st.integers(2, 5))
def test_groups_are_never_cut_and_no_fold_is_empty(groups, folds):
    table = {"group": np.array([*groups, *range(folds)])}
    edges = Places.of(table, "group").edges(Holdout(folds=folds).shares(1), "group")
    places = Split(by="group").places(table, 0)
    parts = pd.concat(
        pd.Series(fold, Split(edges, by="group", held=fold, held_out=True).chosen(places))
        for fold in range(folds)
    ).sort_index()
    assert {*parts} == {*range(folds)} and parts.groupby(table["group"]).nunique().max() == 1


def test_each_group_is_held_out_by_one_member_and_the_data_is_read_once(cluster, tmp_path):
    def noted(frame):
        with (tmp_path / "reads").open("a") as file:
            file.write("x" * len(frame))
        return frame

    frame = numbered(60).assign(shop=np.arange(60) % 10)
    data = partitioned(frame, [20] * 3).map_partitions(noted, meta=frame[:0])
    options = {"folds": 3, "validation_by": "shop", "epochs": 2, **COUNTED}
    trained = cluster.fit(visit_counter(60), data, **options)
    held = np.array([held_out(member) for member in members(trained)])
    assert (held.sum(axis=0) == 1).all() and (held.reshape(3, 6, 10).std(axis=1) == 0).all()
    np.testing.assert_allclose(trained.predict(frame).prediction, 2 * 2 / 3, rtol=1e-6)
    assert len((tmp_path / "reads").read_text()) <= 2 * 60 + 20  # Statistics, rows and a sample.


def test_by_a_date_the_latest_rows_are_held_out(cluster):
    frame = numbered(100).assign(day=pd.date_range("2024-01-01", periods=100))
    data = partitioned(frame.sample(frac=1, random_state=0), [50, 50])
    options = {"validation_split": 0.2, "validation_by": "day", "mode": "sync", **COUNTED}
    trained = cluster.fit(visit_counter(100), data, **options)
    assert np.flatnonzero(held_out(trained.model)).tolist() == [*range(80, 100)]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Skipping variable")
@pytest.mark.parametrize("detach", [False, True])
def test_an_ensemble_of_two_labels_is_saved_exported_and_evaluated(cluster, tmp_path, detach):
    frame = learnable(600).assign(z=lambda f: 3 * f.c, user=np.arange(600) % 7)
    options = {"label": {"y": "y", "z": "z"}, "ids": "user", "epochs": 25, "detach": detach}
    trained = cluster.fit(dtf_lab.tabular(width=16), frame, folds=2, batch_size=16, **options)
    trained = trained.result() if detach else trained
    scores, expected = cluster.evaluate(trained, frame), trained.predict(frame[:5])
    assert scores["y_accuracy"] > 0.9 and scores["z_rmse"] < 0.8
    trained.save(tmp_path / "saved")
    np.testing.assert_allclose(dtf_lab.load(tmp_path / "saved").predict(frame[:5]), expected)
    trained.export(tmp_path / "served")
    serve = tf.saved_model.load(tmp_path / "served").signatures["serving_default"]
    columns = {name: tf.constant(frame[name][:5], tf.float64) for name in "abc"}
    served = serve(user=tf.constant(frame.user[:5]), **columns)
    np.testing.assert_allclose(served["z"].numpy().ravel(), expected.z, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3, "validation_data": learnable(9)}, "folds or validation_data, not both"),
        ({"folds": 1}, "folds must be"),
        ({"folds": 3, "validation_by": "y"}, "2 distinct values. That is too few for 3 folds"),
        ({"validation_by": "a"}, "validation_by needs"),
        ({"validation_by": "shop", "validation_split": 0.2}, "shop"),
        ({"time_limit": "soon"}, "time_limit must be"),
        ({"epochs": "Auto!"}, "epochs must be"),
    ],
)
def test_contradictory_options_are_refused_before_training(cluster, options, message):
    with pytest.raises(ValueError, match=message):
        cluster.fit(small_model(), learnable(30), label="y", **options)


def test_a_class_with_one_row_is_refused_for_folds(cluster):
    frame = learnable(31).assign(y=["a", "b"] * 15 + ["lone"])
    with pytest.raises(ValueError, match="only one row has the class 'lone'"):
        cluster.fit(dtf_lab.tabular(), frame, label="y", folds=3)
