"""The recipes in the manual, run as they are written."""

import re

import numpy as np
import pytest

from tests.support import ROOT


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
