import json
import shutil

import dask
import keras
import pytest

import dtf_lab
from dtf_lab.formats import run_records
from tests.support import ROOT, learnable, small_model, until


def test_a_run_is_on_disk_as_it_goes_and_its_model_knows_it(cluster, tmp_path):
    learnable(60).to_parquet(data := tmp_path / "rows.parquet")
    rows, runs = dtf_lab.read(data).dropna(), tmp_path / "runs"
    wait = keras.callbacks.LambdaCallback(
        on_train_end=lambda _: until(
            lambda: [len(run.history) for run in dtf_lab.runs(runs)] == [2]
        )
    )
    options = {"label": "y", "epochs": 2, "name": "day", "storage_options": {"secret": "hush"}}
    with dask.config.set({"dtf.runs.directory": str(runs)}):
        trained = cluster.fit(small_model(), rows, callbacks=[wait], **options)
        trained.save(tmp_path / "model")
        with pytest.raises(dtf_lab.DtfError):
            cluster.fit(small_model(), rows, label="z")
        day, failed = dtf_lab.runs().to_frame().to_dict("records")
    assert (day["state"], day["saved"], day["loss"]) == (
        "finished",
        str(tmp_path / "model"),
        trained.history.loss.loc[2],
    )
    assert str(data) in day["source"] and day["versions"]["Keras"] == keras.__version__
    assert failed["state"] == "failed" and "No column 'z'" in failed["error"]
    record = dtf_lab.runs(runs)["day"].trained.run
    assert (record["state"], record["seed"]) == ("finished", day["seed"]) and day["seed"]
    assert not any("hush" in path.read_text() for path in tmp_path.rglob("*.json"))


def test_a_folder_that_cannot_be_written_stops_no_fit(cluster, tmp_path):
    (tmp_path / "file").touch()
    unwritable = dask.config.set({"dtf.runs.directory": str(tmp_path / "file/runs")})
    with unwritable, pytest.warns(UserWarning, match="cannot be recorded"):
        assert len(cluster.fit(small_model(), learnable(9), label="y").history) == 1


def test_format_1_opens_and_a_crashed_run_counts_as_failed(tmp_path):
    (sample,) = (ROOT / "tests/samples/runs-1").iterdir()
    shutil.copy(sample, tmp_path)
    (tmp_path / f"{'0' * 14}-{'a' * 32}.json").write_text("{")
    with pytest.warns(UserWarning, match="damaged"):
        (run,) = dtf_lab.runs(tmp_path)
    assert (run.state, run.trained, list(run.history.loss)) == ("failed", None, [0.5, 0.25])
    (tmp_path / sample.name).write_text(json.dumps({"format": 99}))
    with pytest.raises(dtf_lab.DtfError, match="newer"):
        dtf_lab.runs(tmp_path)


@pytest.mark.filterwarnings("error")
def test_saving_a_model_that_was_trained_elsewhere_leaves_no_damaged_run(tmp_path):
    (sample,) = (ROOT / "tests/samples/runs-1").iterdir()
    record, folder = json.loads(sample.read_text()), tmp_path / "runs[1]"
    folder.mkdir()
    with dask.config.set({"dtf.runs.directory": str(folder)}):
        run_records.note_saved(record, tmp_path / "copy")
        assert not list(folder.iterdir()) and len(dtf_lab.runs()) == 0
        shutil.copy(sample, folder)
        run_records.note_saved(record, tmp_path / "model")
    orphan = {"format": 1, "place": "elsewhere", "time": 0}
    (folder / f"{'9' * 14}-{'a' * 32}.saved-0123.json").write_text(json.dumps(orphan))
    (run,) = run_records.read(folder, newest=1)
    assert (run.job.id, run.facts.options["saved"]) == (record["id"], str(tmp_path / "model"))
