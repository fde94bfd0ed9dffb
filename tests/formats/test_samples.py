"""What each release wrote must keep working. `tests/samples/write.py` writes the samples."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import dtf_lab
from dtf_lab.formats import migrations, run_records
from tests.samples import write
from tests.samples.write import SAMPLES


def kind_of(sample):
    return sample.split("-", 2)[2]


def samples(prefix, kinds, since):
    """List the samples that the writer made. The tests of each feature open the older ones."""
    names = [path.name for kind in kinds for path in sorted(SAMPLES.glob(f"{prefix}-*-{kind}"))]
    return [name for name in names if int(name.split("-")[1]) >= since]


def read_json(path):
    return json.loads((SAMPLES / path).read_text())


def format_of(path):
    if path.suffix == ".json":
        return read_json(path)["format"]
    with np.load(path) as arrays:
        return json.loads(arrays["header"].tobytes())["format"]


def assert_same_answers(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, columns in expected.items():
        pd.testing.assert_frame_equal(
            pd.DataFrame(found[name]), pd.DataFrame(columns), rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize(
    ("files", "current", "kinds"),
    [
        ("model-*/dtf.json", migrations.MODEL_FORMAT, write.MODELS),
        ("checkpoint-*/checkpoint-*.npz", migrations.CHECKPOINT_FORMAT, write.CHECKPOINTS),
        ("runs-*/*.json", run_records.FORMAT, ["fits"]),
    ],
    ids=["model", "checkpoint", "run"],
)
def test_every_version_of_a_format_has_a_sample(files, current, kinds):
    formats = {path.parent.name: format_of(path) for path in SAMPLES.glob(files)}
    remedy = "Run `python -m tests.samples.write`."
    assert set(formats.values()) == set(range(1, current + 1)), remedy
    newest = {name.split("-", 2)[-1] for name, version in formats.items() if version == current}
    assert newest >= set(kinds), remedy


@pytest.mark.parametrize("sample", samples("model", write.MODELS, since=5))
def test_a_saved_model_predicts_what_it_did(sample):
    found = write.answers(kind_of(sample), dtf_lab.load(SAMPLES / sample))
    assert_same_answers(found, read_json(f"{sample}-predictions.json"))


@pytest.mark.slow
@pytest.mark.parametrize("sample", samples("model", write.MODELS, since=5))
def test_a_saved_model_goes_on_training(cluster, sample):
    kind, loaded = kind_of(sample), dtf_lab.load(SAMPLES / sample)
    new_films = write.clicks().assign(film=lambda rows: rows.film + 5)
    rows, new_values = {
        "own": (write.numbers(seed=1), {}),
        "tabular": (write.orders(first_user=9), {"user": 9}),
        "recommender": (new_films, {"film": 5}),
        "folds": (new_films, {"film": 5}),
        "forecaster": (write.sales(), {}),
    }[kind]
    trained = cluster.fit(loaded, rows, epochs=2, **write.REPEATABLE)
    assert trained.new_values == new_values
    assert trained.history.loss[:-2].tolist() == loaded.history.loss.tolist()
    assert np.isfinite(trained.history.loss).all()
    assert write.answers(kind, trained) != write.answers(kind, loaded)
    if "film" in rows:
        assert set(trained.recommend(rows[:1], k=29).film) == set(range(29))


@pytest.mark.slow
@pytest.mark.parametrize("sample", samples("checkpoint", write.CHECKPOINTS, since=6))
def test_a_checkpoint_ends_where_the_unbroken_fit_did(cluster, tmp_path, sample):
    kind, unbroken = kind_of(sample), read_json(f"{sample}-result.json")
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "saved")
    rows = write.rows_trained(cluster)
    with pytest.warns(UserWarning, match="Resuming") as warned:
        trained = write.CHECKPOINTS[kind](cluster, checkpoint_dir=folder, **unbroken["arguments"])
    assert not [one for one in warned if "new settings" in str(one.message)]
    assert 0 < write.rows_trained(cluster) - rows < unbroken["rows"]
    # Processors round differently, which adds up over the hundreds of epochs of epochs="auto".
    losses, tolerance = trained.history.loss.tolist(), 1e-2 if kind == "tabular" else 1e-4
    assert losses[:40] == pytest.approx(unbroken["loss"][:40], abs=1e-4)
    assert losses == pytest.approx(unbroken["loss"], abs=tolerance)
    assert_same_answers(write.answers(kind, trained), unbroken["answers"], tolerance)


@pytest.mark.parametrize("sample", samples("runs", ["fits"], since=1))
def test_the_records_of_a_fit_a_save_and_a_trial_open(sample, monkeypatch):
    monkeypatch.chdir(SAMPLES / sample)  # The place of the save is relative.
    runs = dtf_lab.runs(SAMPLES / sample)
    day, trial = runs.to_frame().to_dict("records")
    assert (day["name"], day["state"], day["saved"]) == ("day", "finished", "saved-model")
    assert runs["day"].trained.history.loss.tolist() == runs["day"].history.loss.tolist()
    assert (trial["state"], trial["units"], trial["epoch"]) == ("finished", 3, 2)
    assert trial["val_loss"] == runs[1].history.val_loss.loc[2]
