"""Runs that outlive the process that began them."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading

import dask
import keras
import pytest
from distributed import Client

import dtf_lab
from dtf_lab.common.errors import DtfError
from dtf_lab.common.options import settings
from dtf_lab.protocol.runs import KeepModel
from dtf_lab.protocol.to_scheduler import FinishJob
from tests.support import (
    COUNTED,
    ROOT,
    learnable,
    numbered,
    shell_dask,
    sleeper,
    small_model,
    until,
    visit_counter,
    visits,
)

pytestmark = pytest.mark.slow
KERNEL = """
import os, sys, time, dask, dtf_lab
from tests.support import *
dask.config.set({"dtf.recovery.checkpoint-interval": "200ms"})
dtf = dtf_lab.start(sys.argv[1], worker=2)
kept = partitioned(numbered(2000), [500] * 4).persist()
data = [kept.map_partitions(lambda rows: time.sleep(0.3) or rows), numbered(3000)[2000:]]
options = {"epochs": 3, "batch_size": 16, "checkpoint_dir": sys.argv[2], **COUNTED}
dtf.fit(visit_counter(3000, 0.02), data, name="night", detach=True, **options)
os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def dtf(tmp_path_factory):
    environment = {"PYTHONPATH": str(ROOT)}
    with shell_dask(workers=3, worker_env=environment) as (address, *_):
        command = [sys.executable, "-c", KERNEL, address, tmp_path_factory.mktemp("kept")]
        assert subprocess.run(command, cwd=ROOT).returncode == -9
        with Client(address, set_as_default=False) as client:
            connected = dtf_lab.connect(client)
            client.run(gc.disable)  # An idle Dask worker may not collect for a long time.
            connected.runs["night"].result(120)
            yield connected


def drivers_home(dtf):
    def driver(dask_scheduler):
        tasks = dask_scheduler.tasks.values()
        return next(
            t.processing_on.address for t in tasks if "dtf-driver" in str(t.key) and t.processing_on
        )

    return dtf.client.run_on_scheduler(driver)


def kill_the_driver(dtf):
    address = drivers_home(dtf)
    os.kill(dtf.client.run(os.getpid, workers=[address])[address], signal.SIGKILL)


def test_a_fit_outlives_its_kernel_with_its_data(dtf):
    assert visits(dtf.runs["night"].result()) == {3}
    until(lambda: not dtf.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
    dtf.client.run(gc.enable)


def test_with_checkpoints_it_outlives_its_driver_too(dtf, tmp_path):
    options = {"epochs": 3, "batch_size": 16, "detach": True, **COUNTED}
    run = dtf.fit(visit_counter(2000, 0.02), numbered(2000), checkpoint_dir=tmp_path, **options)
    until(lambda: len(run.history), 60)
    kill_the_driver(dtf)
    assert visits(run.result(120)) == {3} and len(run.history) == 3
    run = dtf.fit(visit_counter(2000, 0.02), numbered(2000), **options)
    until(lambda: len(run.history), 60)
    kill_the_driver(dtf)
    with pytest.raises(DtfError, match="With checkpoint_dir"):
        run.result(120)


def test_a_driver_that_loses_its_connections_is_followed_by_another(dtf, tmp_path):
    def sever(dask_worker):
        client = dask_worker.client
        for connection in [
            client.scheduler_comm.comm,
            *itertools.chain(*dask_worker.rpc.occupied.values()),
        ]:
            connection.abort()

    options = {"epochs": 3, "batch_size": 16, "detach": True, **COUNTED}
    run = dtf.fit(visit_counter(2000, 0.02), numbered(2000), checkpoint_dir=tmp_path, **options)
    until(lambda: len(run.history), 60)
    dtf.client.run(sever, workers=[drivers_home(dtf)])
    job = until(lambda: (now := run._status().job).restarts and now, 60).id
    dtf._link.call(FinishJob(job, DtfError("The last word of the first driver."), driver=0))
    assert visits(run.result(120)) == {3}
    dtf._link.call(KeepModel(job, None, driver=0))
    assert visits(dtf_lab.connect(dtf.client).runs[run.name].trained) == {3}


def test_callbacks_run_with_the_driver_or_are_refused(dtf):
    options = {"label": "y", "epochs": 9, "detach": True}
    stopper = keras.callbacks.EarlyStopping("loss", min_delta=9)
    assert (
        len(dtf.fit(small_model(), learnable(), callbacks=[stopper], **options).result(90).history)
        == 2
    )
    stopper.lock, before = threading.Lock(), len(dtf.runs)
    with pytest.raises(DtfError, match="EarlyStopping cannot run in a detached fit"):
        dtf.fit(small_model(), learnable(), callbacks=[stopper], **options)
    assert len(dtf.runs) == before


def test_a_search_outlives_its_driver(dtf):
    def model(trial):
        return small_model(
            sleeper(0.1), optimizer=keras.optimizers.SGD(trial.suggest_float("rate", 0, 1))
        )

    options = {"metric": "loss", "label": "y", "epochs": 2, "detach": True}
    run = dtf.search(model, learnable(640), trials=7, **options)
    until(lambda: run._status().job.epoch > 2, 90)
    kill_the_driver(dtf)
    found = run.result(120)
    states = [trial.state.name for trial in found.study.trials]
    assert run._status().job.restarts == 1 and 7 == len(states) - states.count("FAIL") < len(states)
    assert found.best.history.loss.loc[2] == found.study.best_value


def test_a_search_is_detached_and_a_run_is_cancelled(dtf):
    options = {"label": "y", "detach": True}
    dtf.search(
        lambda trial: small_model(), learnable(), trials=3, metric="loss", name="s", **options
    )
    found = dtf.runs["s"].result(90)
    assert len(found.runs) == 3 and found.best.history.loss.loc[1] == found.study.best_value
    run = dtf.fit(small_model(), learnable(), epochs=10**6, **options)
    until(lambda: len(run.history), 60)
    assert run.cancel() and run.state == "cancelled" and len(run.trained.history)


def test_a_runs_settings_reach_its_trials_and_leave_the_dask_workers_alone(dtf, tmp_path):
    before = dtf.client.run(dask.config.get, "dtf")
    ids = numbered(40).assign(y=1.0)
    options = {"label": "y", "ids": ["id"], "detach": True}
    with dask.config.set({"dtf.feed.max-ids": 5}):
        refused = dtf.fit(dtf_lab.tabular(), ids, workers=1, **options)

    def note(_):
        (tmp_path / "seen").write_text(str(settings.count("feed.max-ids")))

    with dask.config.set({"dtf.feed.max-ids": 77}):
        search = dtf.search(
            lambda trial: small_model(),
            learnable(),
            trials=1,
            metric="loss",
            label="y",
            callbacks=[keras.callbacks.LambdaCallback(on_train_end=note)],
            detach=True,
        )
    with pytest.raises(DtfError, match="max-ids"):
        refused.result(90)
    search.result(90)
    assert (tmp_path / "seen").read_text() == "77"
    assert dtf.client.run(dask.config.get, "dtf") == before
