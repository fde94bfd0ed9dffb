import os
import signal
import time
import uuid

import dask
import keras
import numpy as np
import pandas as pd
import pytest

import dtf_lab
from dtf_lab import DtfError
from tests.support import (
    COUNTED,
    assert_same_weights,
    copy_of,
    dask_client,
    learnable,
    logged,
    numbered,
    partitioned,
    small_model,
    until,
    visit_counter,
    visits,
)

pytestmark = pytest.mark.slow

ROWS = 1200
DATA = partitioned(numbered(ROWS), [ROWS // 12] * 12)


@pytest.fixture(scope="module")
def started():
    with dask_client(2) as client, dtf_lab.start(client, ps=1, worker=2) as cluster:
        yield cluster


@pytest.fixture
def elastic(started):
    started.scale(ps=1, worker=2)
    yield started
    started._cancel()


class Ending(keras.callbacks.Callback):
    wanted = False

    def on_epoch_end(self, epoch, logs):
        self.model.stop_training = self.wanted


def begun(cluster, model, data=DATA, **options):
    """A fit that goes on until the function that comes with it asks for its result."""
    ending = Ending()
    usual = {"epochs": 9999, "batch_size": 16, "callbacks": [ending], "wait": False}
    run = cluster.fit(model, data, **usual | options)
    until(lambda: len(run.history) or (run.done() and run.result()), 60)

    def end():
        ending.wanted = True
        return run.result(60)

    return run, end


def newest(cluster):
    return cluster.status().workers[-1]


def gated(folder, fails=False):
    """Each node notes that it builds the model. worker/2 then waits for the file `open`."""

    def build(spec):
        if task := os.environ.get("TF_CONFIG"):
            (folder / f"built-{os.getpid()}-{uuid.uuid4().hex}").touch()
            while '"index": 2' in task and not (folder / "open").exists():
                if fails:
                    raise ImportError("This host lacks a module.")
                time.sleep(0.05)
        return visit_counter(ROWS)

    return build


def builders(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("built-*"))


def test_training_goes_on_while_a_new_worker_builds_and_no_old_one_builds_again(
    elastic, mode, tmp_path
):
    run, end = begun(elastic, gated(tmp_path), mode=mode, **COUNTED)
    elastic.scale(worker=3)
    until(lambda: newest(elastic).pid in builders(tmp_path))
    epochs = len(run.history)
    until(lambda: len(run.history) > epochs + 1)
    assert not newest(elastic).rows
    assert "worker/2" in elastic.status().job.nodes, "no other job may take it meanwhile"
    (tmp_path / "open").touch()
    until(lambda: newest(elastic).rows)
    pids = sorted(node.pid for node in elastic.status().workers)
    elastic.scale(worker=2)
    trained = end()
    assert builders(tmp_path) == pids
    assert visits(trained) == {len(trained.history)} and elastic.status().job.restarts == 0
    until(lambda: not any(node.busy for node in elastic.status().nodes))


def test_stored_rows_outlive_a_change_of_size_and_a_node(elastic, tmp_path):
    data, reads = logged(DATA, tmp_path)
    run, end = begun(elastic, visit_counter(ROWS, 0.01), data, mode="sync", **COUNTED)
    elastic.scale(worker=3)
    until(lambda: newest(elastic).rows > ROWS // 2)
    os.kill(newest(elastic).pid, signal.SIGKILL)
    until(lambda: elastic.status().job.restarts)
    assert visits(end()) == {len(run.history)} and reads() == DATA.npartitions


@pytest.mark.parametrize(("first", "width", "xla"), [(1, 8, False), (2, 8, True), (2, 512, False)])
def test_a_sync_fit_that_grew_and_shrank_has_learnt_what_keras_learns(elastic, first, width, xla):
    """All rows are alike, so only the number of steps counts, and not who made them."""
    layers = keras.layers
    norm = layers.BatchNormalization(momentum=0.999, beta_initializer="ones")
    hidden = [layers.Dense(width), layers.Dense(width), layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), norm, *hidden])
    model.compile(keras.optimizers.Adam(1e-5), "mae")
    rows = pd.DataFrame(np.ones((4800, 3), "float32"), columns=[*"abc"]).assign(y=1e6)
    elastic.scale(worker=first)
    with dask.config.set({"dtf.node.xla": xla}):
        _, end = begun(elastic, copy_of(model), rows, mode="sync", label="y", batch_size=96)
    elastic.scale(worker=3)
    until(lambda: newest(elastic).rows > 100 * 32, 90)
    elastic.scale(worker=first)
    trained = end().model
    steps = int(trained.optimizer.iterations)
    model.fit(np.ones((steps, 3)), np.full(steps, 1e6), batch_size=1, verbose=0)
    assert_same_weights(trained, model, 1e-4)
    assert elastic.status().job.restarts == 0


def test_a_new_worker_runs_no_empty_batch_which_would_crash_3d_pooling(elastic):
    layers = keras.layers
    cube = [layers.Reshape((2, 2, 2, 1)), layers.MaxPooling3D(1), layers.AveragePooling3D(2)]
    model = small_model(*cube, layers.Flatten())
    _, end = begun(elastic, model, learnable(), mode="sync", label="y")
    elastic.scale(worker=3)
    until(lambda: newest(elastic).rows, 60)
    assert np.isfinite(end().history.loss).all() and elastic.status().job.restarts == 0


def test_a_worker_that_is_lost_while_it_builds_is_replaced(elastic, tmp_path):
    run, end = begun(elastic, gated(tmp_path), mode="sync", **COUNTED)
    elastic.scale(worker=3)
    until(lambda: newest(elastic).pid in builders(tmp_path))
    os.kill(lost := newest(elastic).pid, signal.SIGKILL)
    until(lambda: newest(elastic).pid in {*builders(tmp_path)} - {lost})
    (tmp_path / "open").touch()
    until(lambda: newest(elastic).rows, 60)
    assert visits(end()) == {len(run.history)}
    assert elastic.status().job.restarts <= 1  # None is needed if a round had just ended.


def test_a_fit_ends_without_waiting_for_a_worker_that_still_builds(elastic, tmp_path):
    run, end = begun(elastic, gated(tmp_path), mode="sync", **COUNTED)
    elastic.scale(worker=3)
    until(lambda: newest(elastic).pid in builders(tmp_path))
    assert visits(end()) == {len(run.history)}
    assert visits(elastic.fit(visit_counter(ROWS), DATA, mode="sync", **COUNTED)) == {1}
    assert newest(elastic).rows


def test_a_new_worker_that_cannot_build_says_why_and_the_weights_are_kept(elastic, tmp_path):
    run, _ = begun(elastic, gated(tmp_path, fails=True), mode="sync", **COUNTED)
    elastic.scale(worker=3)
    with pytest.raises(DtfError, match="worker/2 raised ImportError: This host lacks"):
        run.result(60)
    assert min(visits(run.trained)) == len(run.history)


def test_new_workers_take_over_rows_that_were_dealt_already(elastic, mode):
    """The whole epoch is one group, which the first worker holds alone when the others come."""
    rows = 12_000
    elastic.scale(worker=1)
    data, before = partitioned(numbered(rows), [rows // 40] * 40), newest(elastic).rows
    run = elastic.fit(
        visit_counter(rows, 0.01), data, batch_size=4, mode=mode, wait=False, **COUNTED
    )
    until(lambda: newest(elastic).rows > before, 60)
    elastic.scale(worker=3)
    assert visits(run.result(120)) == {1}
    assert min(node.rows for node in elastic.status().workers[1:]) > rows / 10
