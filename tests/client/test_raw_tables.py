"""From a raw table to a served model."""

import pickle
import re
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import dtf_lab
from dtf_lab.common.errors import DtfError
from tests.support import (
    COUNTED,
    learnable,
    numbered,
    partitioned,
    sleeper,
    small_model,
    visit_counter,
    visits,
)

SERVE = """
import pickle, sys
sys.modules["dtf_lab"] = sys.modules["keras"] = None
import tensorflow as tf
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
specs = serve.structured_input_signature[1]
given = pickle.load(sys.stdin.buffer)
answer = serve(**{name: tf.constant(given[name], spec.dtype) for name, spec in specs.items()})
pickle.dump({name: value.numpy() for name, value in answer.items()}, sys.stdout.buffer)
"""
RAW = {
    "ids": ["user", "Shop-No", "tags"],
    "categories": ["month"],
    "calendar": ["at"],
    "max_length": 3,
}


def orders(rows, seed=0):
    random = np.random.default_rng(seed)
    user = random.integers(50, size=rows)
    return pd.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "Shop-No": 2**60 + random.integers(9, size=rows),
            "tags": [list(random.choice(list("abcd"), n)) for n in random.integers(5, size=rows)],
            "past": [list(random.random(n)) for n in random.integers(5, size=rows)],
            "month": random.integers(1, 5, size=rows),
            "at": pd.Timestamp("2024") + pd.to_timedelta(random.integers(10**7, size=rows), "s"),
            "wait": pd.to_timedelta(random.integers(99, size=rows), "s"),
            "unit price": random.normal(size=rows),
            "gift": random.random(rows) < 0.5,
            "color": random.choice(["red", "grün"], rows),
            "kind": np.array(["low", "mid", "top"])[user % 3],
        }
    )


def with_gaps_and_strangers():
    frame = orders(8, seed=1)
    frame.loc[0, ["user", "Shop-No", "month", "color"]] = "stranger", 5, 11, "mauve"
    for name in ["user", "at", "wait", "unit price", "color", "tags", "past"]:
        frame.loc[1, name] = None
    return frame


def as_tensors(frame):
    def padded(lists, padding):
        return [[*(items or []), *[padding] * (4 - len(items or []))] for items in lists]

    given = {re.sub("[ -]", "_", name): frame[name].tolist() for name in frame if name != "kind"}
    given |= {name: frame[name].fillna("").tolist() for name in ("user", "color")}
    given |= {"tags": padded(frame.tags, ""), "past": padded(frame.past, np.nan)}
    given["at"] = (frame["at"] - pd.Timestamp(0)).dt.total_seconds().tolist()
    return given | {
        "wait": frame.wait.dt.total_seconds().tolist(),
        "gift": (frame.gift * 1.0).tolist(),
    }


@pytest.fixture(scope="module")
def trained(shared_cluster):
    data = partitioned(orders(3000), [1000, 0, 2000])
    options = {"epochs": 6, "batch_size": 64, "validation_split": 0.1, "mode": "sync", "seed": 0}
    return shared_cluster.fit(dtf_lab.tabular(), data, label="kind", **RAW, **options)


def test_tabular_learns_from_ids(trained):
    assert trained.classes == ["low", "mid", "top"]
    assert trained.history.val_accuracy.iloc[-1] > 0.95


def test_an_export_gives_what_predict_gives_without_dtf_lab(trained, tmp_path):
    frame = with_gaps_and_strangers()
    with pytest.warns(UserWarning, match="'unit price' is 'unit_price'"):
        trained.export(tmp_path / "1")
    command = [sys.executable, "-c", SERVE, tmp_path / "1"]
    done = subprocess.run(
        command, input=pickle.dumps(as_tensors(frame)), stdout=subprocess.PIPE, check=True
    )
    served, expected = pickle.loads(done.stdout), trained.predict(frame).to_numpy()
    np.testing.assert_allclose(served["prediction"], expected, atol=1e-5)
    assert [c.decode() for c in served["class"]] == [trained.classes[i] for i in expected.argmax(1)]


@pytest.mark.slow
def test_ids_are_saved_with_the_model_and_checked(trained, cluster, tmp_path):
    frame = with_gaps_and_strangers()
    trained.save(tmp_path)
    loaded = dtf_lab.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.predict(frame), trained.predict(frame))
    assert cluster.evaluate(loaded, orders(200, 2))["accuracy"] > 0.9
    assert len(cluster.fit(loaded, orders(200, 2), label="kind", epochs=1, **RAW).history) == 7
    next(tmp_path.glob("ids-*")).write_bytes(b"x")
    with pytest.raises(DtfError, match=r"ids-.*damaged"):
        dtf_lab.load(tmp_path)


def test_kept_columns_stay_with_their_rows_where_the_index_repeats(trained, cluster):
    frame = orders(60, 3).set_axis([0, 1, 2] * 20)
    expected = trained.predict(frame, keep=["user", "tags"])
    assert expected.user.tolist() == frame.user.tolist() and expected.shape == (60, 5)
    for data in (partitioned(frame, [30, 30]), frame):
        found = cluster.predict(trained, data, keep=["user", "tags"]).compute(
            scheduler=cluster.client
        )
        pd.testing.assert_frame_equal(found, expected, atol=1e-5)
    with pytest.raises(DtfError, match="Did you mean 'user'"):
        cluster.predict(trained, frame, keep="usr")


def counter(sizes):
    return visit_counter(sizes["id"])


def test_held_out_rows_are_spread_and_never_trained_on_or_counted(cluster, mode):
    data = partitioned(numbered(1000), [300, 700])
    options = {"ids": ["id"], "validation_split": 0.2, "epochs": 2, "mode": mode}
    trained = cluster.fit(counter, data, **COUNTED, **options)
    known = trained._encoding.vocabularies["id"].values.to_numpy()
    # A hash holds rows out, so each count is binomial with a standard deviation of 4.
    assert np.histogram(known, 10)[0] == pytest.approx(80, abs=12)
    table = trained.model.get_weights()[0].ravel()
    assert len(table) == len(known) + 2 and set(table[2:]) == {2}
    assert trained.predict(pd.DataFrame({"id": [-5]})).prediction[0] == 2, "the mean of the others"


def test_no_window_is_in_both_parts_and_predictions_keep_their_rows(cluster, tmp_path):
    frame = numbered(600).assign(site=[0, 1, 2] * 200)
    ids = keras.Input((3,), dtype="int64", name="id")
    model = keras.Model({"id": ids}, keras.layers.Embedding(600, 1, "zeros")(ids[:, -1]))
    model.compile(keras.optimizers.SGD(1.0), visit_counter(1).loss, metrics=["mae"])
    data = partitioned(frame.assign(v=0.0), [100, 2, 498])
    options = {"window": 3, "window_by": "site", "validation_split": 0.25, "mode": "sync"}
    trained = cluster.fit(model, data, **COUNTED, **options)
    assert visits(trained) == {0, 1} and trained.history.val_mae.loc[1] == 0
    counts = trained.model.get_weights()[0].ravel()
    assert counts.sum() == pytest.approx(0.75 * 594, abs=4)
    for found in (
        trained.predict(frame),
        cluster.predict(trained, data).compute(scheduler=cluster.client),
    ):
        np.testing.assert_array_equal(found.prediction, [np.nan] * 6 + counts[6:].tolist())
    trained.export(tmp_path)
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    windows = np.arange(6, 600)[:, None] + [-6, -3, 0]
    assert serve(id=windows)["prediction"].numpy().ravel().tolist() == counts[6:].tolist()


@pytest.mark.slow
def test_a_number_is_predicted_in_its_own_units_and_many_words_become_ids(cluster):
    frame = learnable(3000).assign(name=[f"n{number % 1500}" for number in range(3000)])
    frame["y"] = 5e6 + 1e5 * frame.a
    trained = cluster.fit(dtf_lab.tabular(), frame, label="y", epochs=8, batch_size=64, seed=0)
    assert {tensor.name for tensor in trained.model.inputs} == {"features", "name"}
    assert (trained.predict(frame).prediction - frame.y).abs().median() < 1.5e4


def sliced():
    row = keras.Input((2,))
    model = keras.Model(row, keras.layers.Embedding(50, 1)(row[:, 1]))
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: visit_counter(50), COUNTED, "Column 'id' holds .*past the end"),
        (sliced, {"features": ["v", "id"], "label": "v"}, "Column 'id' holds .*past the end"),
        (lambda: visit_counter(50), {"label": "v", "ids": "id"}, r"102 rows.*sizes\['id'\]"),
        (small_model, {"label": "v"}, r"shape \(3,\).*shape \(1,\).*function"),
        (sliced, {}, "needs a label"),
        (dtf_lab.tabular(), {}, "needs label="),
        (sliced, {"validation_split": 1}, "from 0 to below 1"),
    ],
)
def test_a_misfit_is_named_in_one_line(cluster, model, options, message):
    with pytest.raises(DtfError, match=message) as caught:
        cluster.fit(model, numbered(100), **options)
    assert "\n" not in str(caught.value)


def test_what_cannot_be_exported_is_said(cluster, tmp_path):
    trained = cluster.fit(small_model(sleeper(0)), learnable(50), label="y", transform=lambda p: p)
    with pytest.raises(DtfError, match="calls Python"):
        trained.export(tmp_path / "1")
    assert not (tmp_path / "1").exists()


def test_a_transform_that_changed_the_features_is_never_forgotten(cluster, tmp_path):
    def scaled(rows):
        return rows.assign(a=rows.a * 10)

    trained = cluster.fit(small_model(), frame := learnable(50), label="y", transform=scaled)
    trained.save(tmp_path / "saved")
    for call in (
        lambda: trained.predict(frame),
        lambda: dtf_lab.load(tmp_path / "saved").predict(frame),
        lambda: cluster.predict(trained, frame),
        lambda: cluster.evaluate(trained, frame),
        lambda: cluster.fit(trained, frame),
        lambda: trained.export(tmp_path / "served"),
    ):
        with pytest.raises(DtfError, match="transform="):
            call()
    expected = trained.predict(scaled(frame), transform=False)
    pd.testing.assert_frame_equal(trained.predict(frame, transform=scaled), expected)


def test_an_export_renames_the_columns_that_tensorflow_cannot_name(cluster, tmp_path):
    names = {"from": "from_", "a.b": "a_b", "A b": "A_b_", "1st": "x1st", "größe": "gr__e"}
    frame = pd.DataFrame(np.random.default_rng(0).random((40, 6)), columns=[*names, "y"])
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    trained = cluster.fit(model, frame, label="y")
    with pytest.warns(UserWarning, match="'from' is 'from_'"):
        trained.export(tmp_path)
    serve = tf.saved_model.load(tmp_path).signatures["serving_default"]
    served = serve(**{new: frame[old].to_numpy() for old, new in names.items()})
    np.testing.assert_allclose(served["prediction"], trained.predict(frame), atol=1e-6)
