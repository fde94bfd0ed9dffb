"""The recipes in the manual, run as they are written."""

import os
import re
import subprocess

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest

from tests.support import BIN, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(cluster):
    preamble, *sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")

    def run(title, **given):
        (section,) = [section for section in sections if section.startswith(title)]
        names = {"__name__": "__main__", "dtf": cluster, **given}
        for code in re.findall(r"```python\n(.*?)```", preamble + section, re.DOTALL):
            exec(code, names)
        return names

    return run


def test_spark_into_keras(recipe, spark):
    assert recipe("A Spark DataFrame", spark=spark)["accuracy"] > 0.95


def test_tfrecords_on_s3_into_a_sparse_linear_model(recipe, s3, tmp_path):
    import s3fs
    import tensorflow as tf

    random = np.random.default_rng(0)
    for name in ("part-r-00000", "part-r-00001"):
        with tf.io.TFRecordWriter(str(tmp_path / name)) as writer:
            for length in random.integers(1, 9, 2000):
                ids, values = random.integers(100, size=length) * 9999, random.random(length)
                example = tf.train.Example()
                features = example.features.feature
                features["ids"].int64_list.value.extend(ids)
                features["values"].float_list.value.extend(values)
                features["label"].int64_list.value.append(int((ids % 2 - 0.5) @ values > 0))
                writer.write(example.SerializeToString())
        s3fs.S3FileSystem(**s3).put(str(tmp_path / name), f"lab/clicks/{name}")
    assert recipe("Remote TFRecords", s3=s3)["trained"].history.accuracy.iloc[-1] > 0.9


def test_parallel_augmentation(recipe):
    assert recipe("Parallel augmentation")["rows"] == [1000, 1000, 1000]


def test_rolling_windows(recipe):
    names = recipe("Rolling windows")
    errors = (names["forecast"].prediction - names["series"].tomorrow.compute()).abs()
    assert errors[:20].isna().all() and errors[20:].notna().all() and errors.max() < 0.1


def test_a_shared_pipeline(recipe):
    shares = recipe("One pipeline")["shares"]
    assert all(shares) and sorted(n for share in shares for n in share) == list(range(3000))


def test_tensorboard_and_mlflow_read_a_fit(recipe, tmp_path, monkeypatch):
    import tensorflow as tf
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    names = recipe("TensorBoard and MLflow", folder=tmp_path)
    losses = pytest.approx(names["trained"].history.loss.tolist())
    events = EventAccumulator(str(tmp_path / "board/train")).Reload().Tensors("epoch_loss")
    assert [float(tf.make_ndarray(event.tensor_proto)) for event in events] == losses
    logged = names["mlflow"].MlflowClient().get_metric_history(names["tracked"].info.run_id, "loss")
    assert [metric.value for metric in logged] == losses


def snippet(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def test_the_guides_model_function_trains(cluster):
    import keras

    orders = pd.DataFrame({"user": ["a", "b"] * 50, "price": range(100), "total": 1.0})
    names = {"dtf": cluster, "keras": keras, "orders": orders}
    exec(snippet("docs/tables.md", "def model"), names)
    assert names["trained"].predict(orders).shape == (100, 1)


def test_the_first_snippet_of_the_readme_runs_as_pasted(tmp_path):
    notebook = nbformat.v4.new_notebook(
        cells=[nbformat.v4.new_code_cell(snippet("README.md", "%dtf"))]
    )
    nbclient.execute(notebook, cwd=tmp_path, kernel_name="python3")
    assert (tmp_path / "served/1/saved_model.pb").exists()


def test_the_first_snippet_of_the_readme_runs_as_a_script_without_tensorflows_noise(tmp_path):
    (tmp_path / "cell.ipy").write_text(snippet("README.md", "%dtf"))
    plain = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    plain |= {"TF_ENABLE_ONEDNN_OPTS": "1", "IPYTHONDIR": str(tmp_path)}
    command = [BIN / "ipython", "cell.ipy"]
    done = subprocess.run(command, cwd=tmp_path, env=plain, capture_output=True, text=True)
    assert (tmp_path / "served/1/saved_model.pb").exists(), done.stdout + done.stderr
    assert not re.search("oneDNN|CUDA|absl|Warning", done.stderr)
