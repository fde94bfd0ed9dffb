import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pandas as pd
import pytest

import dtf_lab
from dtf_lab.common.files import storage
from dtf_lab.formats import migrations
from tests.support import ROOT, learnable, small_model

SAMPLE = ROOT / "tests/samples/model-1"
RAW = pd.DataFrame({"kind": ["b", "unseen", None], "a": [0.5, np.nan, -1.0]}, index=[5, 3, 9])


@pytest.fixture(scope="module")
def trained(shared_cluster):
    frame = learnable().assign(kind=lambda f: np.where(f.b > 0, "a", "b"))
    frame["y"] = frame.y.map({0: "no", 1: "yes"})
    model = keras.Sequential([keras.layers.Dense(2, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    options = {"label": "y", "features": ["a", "kind"], "normalize": True, "epochs": 2}
    return shared_cluster.fit(model, frame, **options)


@pytest.mark.slow
def test_a_fresh_process_without_dask_predicts_the_same(trained, tmp_path):
    trained.save(tmp_path / "model")
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == [
        "dtf.json",
        "model.keras",
    ]
    assert keras.saving.load_model(tmp_path / "model/model.keras").count_params() == 10
    RAW.to_parquet(tmp_path / "raw.parquet")
    script = (
        "import dtf_lab, pandas as pd\n"
        "dtf_lab.load('model').predict(pd.read_parquet('raw.parquet')).to_parquet('out.parquet')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), trained.predict(RAW))


@pytest.mark.slow
def test_a_model_saved_to_s3_loads_and_trains_on(cluster, trained, s3):
    for _ in range(2):
        trained.save("s3://lab/model", storage_options=s3)
    loaded = dtf_lab.load("s3://lab/model", storage_options=s3)
    pd.testing.assert_frame_equal(loaded.history, trained.history)
    assert len(cluster.fit(loaded, RAW.assign(y="no")).history) == 3


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_a_save_cut_short_leaves_a_whole_model(trained, tmp_path, monkeypatch, writes):
    folder = shutil.copytree(SAMPLE, tmp_path / "model")
    allowed, write = iter(range(writes)), storage.write

    def write_until_full(*args):
        if next(allowed, None) is None:
            raise OSError("No space left on device")
        write(*args)

    monkeypatch.setattr(storage, "write", write_until_full)
    with pytest.raises(ValueError, match="No space"):
        trained.save(folder)
    expected = trained if writes == 2 else dtf_lab.load(SAMPLE)
    pd.testing.assert_frame_equal(dtf_lab.load(folder).predict(RAW), expected.predict(RAW))


def test_format_1_opens_whole():
    loaded = dtf_lab.load(SAMPLE)
    assert loaded.classes == ["no", "yes"] and list(loaded.history) == ["loss"]
    expected = json.loads((SAMPLE.parent / "model-1-predictions.json").read_text())
    np.testing.assert_allclose(loaded.predict(RAW)["prediction_yes"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dtf.json", lambda b: b.replace(b'"format": 1', b'"format": 9'), "format 9.*Upgrade"),
        ("dtf.json", lambda b: b[:99], "dtf.json is damaged"),
        ("model.keras", lambda b: b[:-1], "model.keras is missing or damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_explained(tmp_path, name, change, message):
    path = shutil.copytree(SAMPLE, tmp_path / "model") / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        dtf_lab.load(path.parent)


def test_format_1_with_windows_dates_lists_and_two_inputs_opens_whole():
    loaded = dtf_lab.load(SAMPLE.with_name("model-1-windows"))
    n = np.arange(8)
    raw = pd.DataFrame(
        {
            "when": pd.date_range("2024-01-01", periods=8, freq="7h"),
            "took": pd.to_timedelta(n, unit="m"),
            "pair": [[i, 1.5] for i in n],
            "kind": list("abcabcab"),
            "id": n % 7,
        }
    )
    expected = json.loads((SAMPLE.parent / "model-1-windows-predictions.json").read_text())
    np.testing.assert_allclose(loaded.predict(raw).prediction[2:], expected, atol=1e-6)


def test_a_column_whose_kind_has_changed_is_refused_by_name(cluster):
    trained = cluster.fit(small_model(), learnable(50).assign(a=range(50)), label="y")
    with pytest.raises(ValueError, match=r"'a' held numbers in training, and here it holds dates"):
        trained.predict(learnable(2).assign(a=pd.to_datetime([1, 2], unit="s")))


def test_format_2_with_ids_lists_and_a_calendar_opens_whole_and_is_saved_alike(tmp_path):
    loaded, n = dtf_lab.load(SAMPLE.with_name("model-2")), np.arange(12)
    raw = pd.DataFrame(
        {
            "user": ["new" if k == 3 else f"u{k}" for k in n],
            "shop": n % 5,
            "tags": [[f"t{j}" for j in range(k % 4)] for k in n],
            "when": pd.date_range("2024-01-01", periods=12, freq="7h"),
            "prices": [[1.5 * j for j in range(k % 3)] for k in n],
            "month": n,
            "kind": [None if k % 9 == 0 else "abc"[k % 3] for k in n],
            "x": np.where(n % 11 == 0, np.nan, np.sin(n)),
        }
    )
    expected = json.loads((SAMPLE.parent / "model-2-predictions.json").read_text())
    np.testing.assert_allclose(loaded.predict(raw).prediction, expected, rtol=1e-5)
    loaded.save(tmp_path)
    assert json.loads((tmp_path / "dtf.json").read_text())["format"] == migrations.MODEL_FORMAT
    np.testing.assert_allclose(dtf_lab.load(tmp_path).predict(raw).prediction, expected, rtol=1e-5)
