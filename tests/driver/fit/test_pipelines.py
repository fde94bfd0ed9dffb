"""Datasets on the cluster: each element trains once in an epoch, whatever happens."""

import itertools
import os
import signal
import time

import dask
import datasets
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import zarr

import dtf_lab
from dtf_lab import DtfError
from tests.support import COUNTED, dask_client, numbered, small_model, until, visit_counter, visits

ROWS = 120


def sliced(pause=0.0):
    def slowly(ids):
        time.sleep(pause)
        return ids

    def element(ids):
        return {"id": tf.ensure_shape(tf.numpy_function(slowly, [ids], tf.int64), ())}, 1.0

    return tf.data.Dataset.range(ROWS).shuffle(ROWS).map(element).batch(8)


def generated():
    def shuffled():
        yield from (({"id": n}, 1.0) for n in np.random.default_rng().permutation(ROWS))

    specs = {"id": tf.TensorSpec((), tf.int64)}, tf.TensorSpec(())
    return tf.data.Dataset.from_generator(shuffled, output_signature=specs).batch(8)


class Reshuffled(keras.utils.PyDataset):
    order = np.arange(ROWS)

    def __len__(self):
        return ROWS // 8

    def __getitem__(self, index):
        return {"id": self.order[8 * index :][:8]}, np.ones(8)

    def on_epoch_end(self):
        self.order = np.random.default_rng().permutation(ROWS)


@pytest.mark.parametrize(
    "make", [sliced, *(pytest.param(m, marks=pytest.mark.slow) for m in (generated, Reshuffled))]
)
def test_each_element_trains_once_in_an_epoch(cluster, mode, make):
    trained = cluster.fit(visit_counter(ROWS), make(), epochs=3, mode=mode)
    assert visits(trained) == {3}
    assert cluster.evaluate(trained, make())["loss"] == pytest.approx(-24)
    assert set(trained.predict({"id": np.arange(ROWS)}).prediction) == {3}


def test_steps_per_epoch_go_on_through_one_stream(cluster):
    told = keras.callbacks.LambdaCallback()
    options = {"epochs": 3, "steps_per_epoch": 5, "callbacks": [told]}
    arrays = {"id": np.arange(ROWS)}, np.ones(ROWS)
    assert visits(cluster.fit(visit_counter(ROWS), *arrays, batch_size=8, **options)) == {1}
    assert told.params["steps"] == 5
    trained = cluster.fit(visit_counter(ROWS), lambda: sliced().repeat(), **options)
    assert visits(trained) == {1}


@pytest.mark.slow
def test_a_pipeline_outlasts_a_loss_and_a_resize_and_resumes(tmp_path):
    often = dask.config.set({"dtf.recovery.checkpoint-interval": "100ms"})
    with often, dask_client() as client, dtf_lab.start(client, worker=2) as dtf:
        options = {"checkpoint_dir": tmp_path, "wait": False}
        run = dtf.fit(visit_counter(ROWS), sliced(0.03), epochs=7, **options)
        until(lambda: dtf.status().verdict.kind == "input-bound" and dtf.status().job.rows > 30, 60)
        os.kill(dtf.status().workers[1].pid, signal.SIGKILL)
        until(lambda: dtf.status().job.restarts and len(run.history) > 2, 60)
        dtf.scale(worker=3)
        assert visits(run.result(120)) == {7}
        with pytest.warns(UserWarning, match="Resuming.* after 7 of 8"):
            assert visits(dtf.fit(visit_counter(ROWS), sliced(), epochs=8, **options).result()) == {
                8
            }


@pytest.mark.slow
def test_a_running_generator_is_read_once_through_a_loss_a_resize_and_a_cancel():
    def generator():
        for number in itertools.count():
            read.append(number)
            yield {"id": np.arange(4) + 4 * number % ROWS}, np.ones(4)

    def filling(number):
        time.sleep(0.005)
        read.append(number)
        return number

    read, often = [], dask.config.set({"dtf.recovery.checkpoint-interval": "100ms"})
    with often, dask_client() as client, dtf_lab.start(client, worker=2) as dtf:
        run = dtf.fit(visit_counter(ROWS, 0.03), generator(), steps_per_epoch=300, wait=False)
        until(lambda: (job := dtf.status().job) and job.rows > 30, 60)
        os.kill(dtf.status().workers[1].pid, signal.SIGKILL)
        until(lambda: dtf.status().job.restarts, 60)
        dtf.scale(worker=3)
        trained = run.result(120)
        assert visits(trained) == {10} and len(read) == 300
        assert trained.run["plan"] == "sync mode on 3 workers."

        slow = tf.data.Dataset.range(10**5).map(lambda n: tf.numpy_function(filling, [n], n.dtype))
        data = slow.shuffle(10**5).map(lambda n: ({"id": tf.reshape(n, [1])}, [1.0]))
        run = dtf.fit(visit_counter(ROWS), data, wait=False)
        until(lambda: len(read) > 320)
        run.cancel()
        until(lambda: (count := len(read), time.sleep(0.2)) and len(read) == count, 5)


def test_zarr_arrays_and_hugging_face_datasets_are_fed(cluster, tmp_path):
    ids = zarr.create_array(tmp_path / "ids", data=np.arange(ROWS), chunks=(50,))
    assert visits(cluster.fit(visit_counter(ROWS), {"id": ids}, np.ones(ROWS))) == {1}
    table = datasets.Dataset.from_pandas(numbered(2 * ROWS)).filter(lambda row: row["id"] < ROWS)
    assert visits(cluster.fit(visit_counter(ROWS), table, **COUNTED)) == {1}


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: sliced().repeat(), {}, "never ends.*steps_per_epoch="),
        (sliced, {"validation_split": 0.2}, "validation_split is for tables"),
        (sliced, {"y": np.ones(3)}, "dataset yields its own"),
        (lambda: (n for n in range(3)), {}, "generator must return a tuple"),
        (lambda: ((np.ones((2, 3)),) for _ in "ab"), {"detach": True}, "from_generator"),
        (lambda: pd.DataFrame({"a": [1.0]}), {"steps_per_epoch": 3}, "pass a part of it"),
    ],
)
def test_an_error_about_an_input_names_what_would_work(cluster, make, options, words):
    with pytest.raises(DtfError, match=words):
        cluster.fit(small_model(), make(), **options)
