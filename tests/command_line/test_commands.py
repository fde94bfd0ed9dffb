import json
import os
import signal
import subprocess

import mlflow
import numpy as np
import pandas as pd
import pytest
import requests

import dtf_lab
from dtf_lab.command_line.main import main
from tests.command_line.nightly import blocks, write_clicks
from tests.support import BIN, ROOT, dask_client, free_port, listening, running, until


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DASK_DTF__RUNS__DIRECTORY", str(tmp_path / "runs"))
    write_clicks(tmp_path)
    yield tmp_path
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


@pytest.mark.slow
def test_the_nightly_guide_runs_and_its_model_is_served(folder):
    done = subprocess.run(["sh", "-ec", blocks("sh")[0]], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "fit-1, epoch 1: loss" in done.stderr and "\r" not in done.stderr
    assert json.loads((folder / "tuesday.json").read_text())["new"] == {"user": 5}
    scores = pd.read_parquet("scores/wednesday")
    assert ((scores.prediction > 0.5) == scores.user % 2).all()
    runs = dtf_lab.runs(folder / "runs")
    assert done.stdout.count("finished") == len(runs) == 2
    assert "clicks/tuesday" in runs.to_frame().source[1]

    mlflow.set_tracking_uri(tracking := f"sqlite:///{folder}/mlflow.db")
    with mlflow.start_run():
        exec(blocks("python")[0], names := {})
    rows, uri, port = scores[["user", "item"]][:9], names["logged"].model_uri, free_port()
    expected = runs[-1].trained.predict(rows)
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(uri).predict(rows), expected)
    serve = ["mlflow", "models", "serve", "-m", uri, "-p", str(port), "--env-manager", "local"]
    with running("env", f"MLFLOW_TRACKING_URI={tracking}", *serve):
        until(lambda: listening(port), 90)
        sent = {"dataframe_records": rows.to_dict("records")}
        answer = requests.post(f"http://127.0.0.1:{port}/invocations", json=sent, timeout=60)
    np.testing.assert_allclose(pd.DataFrame(answer.json()["predictions"]), expected, 1e-5)


@pytest.mark.slow
def test_a_cluster_is_steered_and_a_sigterm_ends_a_fit(folder, capsys):
    def call(*words):
        assert main([*words, f"client={client.scheduler.address}", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (folder / "own.py").write_text("from tests.support import small_model as model")
    with dask_client() as client:
        assert call("start", "worker=1")["nodes"] == {"worker": 1}
        assert call("scale", "worker=2")["nodes"] == {"worker": 2}
        words = ["own:model", "clicks/monday", "label=clicked", "features=user,item,clicked"]
        command = ["dask", "dtf", "fit", *words, "epochs=9999", "save=model"]
        command.append(f"client={client.scheduler.address}")
        with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}) as fit:
            until(lambda: (call("status")["job"] or {"epoch": 0})["epoch"] > 1, 90)
            fit.terminate()
        assert fit.returncode == 143 and not (folder / "model/dtf.json").exists()
        assert [run["state"] for run in call("runs", f"directory={folder}/runs")] == ["cancelled"]
        assert call("cancel") == {"cancelled": 0} and "lines" in call("logs", "worker/0")
        call("stop")
        assert main(["status", f"client={client.scheduler.address}"]) == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["fti"], "Did you mean 'fit'"),
        (["fit", "tabular"], "Usage: dask dtf fit"),
        (["fit", "tabular", "clicks/monday", "lable=y"], "no option 'lable'"),
        (["fit", "nowhere", "clicks/monday"], "holds no saved model"),
        (["predict", "model", "clicks/monday", "into=clicks"], "is not empty"),
        (["status"], "client="),
    ],
)
def test_a_bad_command_exits_with_2_and_says_why(folder, capsys, words, said):
    assert main(words) == 2 and said in capsys.readouterr().err
