"""Every fit is a run, and several can share a cluster."""

import threading
import time

import dask
import keras
import pandas as pd
import pytest
import tensorflow as tf
from distributed import Client

import dtf_lab
from dtf_lab.common.errors import DtfError
from tests.support import (
    COUNTED,
    dask_client,
    learnable,
    numbered,
    small_model,
    until,
    visit_counter,
    visits,
)


def slow_fit(cluster, **options):
    usual = {"epochs": 999, "batch_size": 16, "wait": False, **COUNTED}
    return cluster.fit(visit_counter(400, 0.01), numbered(400), **usual | options)


def test_a_fit_is_found_again_by_another_client(cluster):
    options = {"label": "y", "epochs": 2, "validation_split": 0.1}
    trained = cluster.fit(small_model(), learnable(), name="<first>", **options)
    with Client(cluster.client.scheduler.address, set_as_default=False) as client:
        runs = dtf_lab.connect(client).runs
        run = runs["<first>"]
        assert run is runs[-1] and run.done() and (run.state, run.seconds_left) == ("finished", 0)
        pd.testing.assert_frame_equal(run.history, trained.history)
        pd.testing.assert_frame_equal(
            run.result().predict(learnable(9)), trained.predict(learnable(9))
        )
        row = runs.to_frame().iloc[-1]
        assert (row["name"], row.epoch, row.val_loss) == (
            "<first>",
            2,
            trained.history.val_loss.loc[2],
        )
        assert "&lt;first&gt;" in runs._repr_html_() and "<first>" not in runs._repr_html_()
        with pytest.raises(KeyError, match="Did you mean"):
            runs["first"]


def test_a_fit_of_very_short_rounds_is_cancelled_at_the_next(cluster):
    seen = []

    def cancel_soon(batch, logs):
        seen.append(batch)
        if len(seen) == 20:
            threading.Thread(target=run.cancel).start()
            until(run._stop.is_set)

    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=cancel_soon)
    options = {"label": "y", "epochs": 99, "callbacks": [watcher], "workers": 1, "mode": "sync"}
    run = cluster.fit(small_model(), learnable(), wait=False, **options)
    until(run.done, 60)
    assert run.state == "cancelled" and len(seen) == 20


@pytest.mark.slow
def test_a_cancelled_run_keeps_its_model_and_says_so(cluster, mode):
    run = slow_fit(cluster, mode=mode)
    until(lambda: len(run.history) >= 2)
    assert run.name.startswith("fit-")
    run.cancel()
    with pytest.raises(DtfError, match=rf"cancelled.* dtf.runs\['{run.name}'\].trained"):
        run.result()
    assert run.state == "cancelled" and visits(run.trained) == {len(run.history)}


@pytest.mark.slow
def test_the_time_left_comes_once_the_pace_is_steady(cluster):
    run = slow_fit(cluster, mode="sync")
    until(lambda: len(run.history))
    assert run.seconds_left is None
    until(lambda: (job := cluster.status().job).seconds_left and " left" in str(job), 150)
    assert run.seconds_left > 2 * cluster.status().job.seconds


@pytest.mark.slow
def test_old_models_give_way_and_the_newest_is_never_lost(cluster):
    def found(name):
        return dtf_lab.connect(cluster.client).runs[name].trained

    for name, room in (("old", "1MB"), ("new", "1MB"), ("large", 0)):
        with dask.config.set({"dtf.runs.kept-bytes": room}):
            cluster.fit(visit_counter(80_000), numbered(9), name=name, **COUNTED)
    assert found("old") is None and found("new") and found("large") is None
    assert visits(cluster.runs["large"].trained) == {0, 1}


@pytest.mark.slow
def test_runs_share_the_workers_and_wait_their_turn(cluster, mode):
    trained = cluster.fit(visit_counter(400), numbered(400), **COUNTED)
    first, second = slow_fit(cluster, workers=1, mode=mode), slow_fit(cluster, workers=1, mode=mode)
    third = slow_fit(cluster, workers=2, epochs=2, mode=mode)
    fourth = slow_fit(cluster, workers=1)
    until(lambda: len(first.history) and len(second.history))
    assert [node.run for node in cluster.status().workers] == [first.name, second.name, ""]
    assert third.state == fourth.state == "waiting" and "waiting" in repr(cluster)
    assert cluster.evaluate(trained, numbered(400))["loss"] < 0
    with pytest.raises(DtfError, match=r"busy.*workers=n"):
        slow_fit(cluster)
    assert fourth.cancel() and fourth.state == "cancelled" and fourth.trained is None
    first.cancel()
    assert visits(third.result(60)) == {2}
    assert second.state == "running" and second.cancel()
    # A cancel may fall between an epoch's last step and its entry in the history.
    assert visits(second.trained) in ({len(second.history)}, {len(second.history) + 1})


def test_a_text_label_with_a_regression_loss_is_refused(cluster):
    frame = learnable(9).assign(y=list("abc") * 3)
    with pytest.raises(DtfError, match="take them for amounts"):
        cluster.fit(small_model(loss="mse"), frame, label="y")


def test_a_long_first_epoch_does_not_hide_the_figures_of_short_later_ones(cluster):
    shown, naps = [], [0.6]

    def slow_at_first(y_true, y_pred):
        def nap(x):
            time.sleep(naps.pop() if naps else 0)
            return x

        return tf.square(y_pred[:, 0]) + tf.reshape(tf.numpy_function(nap, [0.0], "float32"), [])

    def look(epoch, logs):
        shown.append(cluster.status().job.metrics.get("loss"))

    trained = cluster.fit(
        lambda: small_model(loss=slow_at_first),
        learnable(600),
        label="y",
        epochs=3,
        mode="sync",
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=look)],
    )
    assert shown[1:] == trained.history.loss.tolist()[:2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This Dask cluster was made")
def test_results_outlive_a_stop_a_start_and_the_bound_on_kept_models():
    def finished(dtf, **options):
        run = dtf.fit(visit_counter(9), numbered(9), detach=True, **options, **COUNTED)
        until(run.done, 90)

    with dask_client(1) as client:
        with dtf_lab.start(client, worker=1) as dtf:
            finished(dtf, epochs=3)
            dtf.fit(visit_counter(9), numbered(9), name="day", **COUNTED)
        with pytest.raises(DtfError, match=r"Start one first.*'fit-1'"):
            dtf_lab.connect(client)
        with dtf_lab.start(client, worker=1) as dtf, dask.config.set({"dtf.runs.kept-bytes": 0}):
            assert dtf.status().job is None and visits(dtf.runs["day"].result()) == {1}
            finished(dtf)
            assert [run.name for run in dtf.runs] == ["fit-1", "fit-2"]
            assert visits(dtf.runs["fit-1"].result()) == {3}
            assert dtf.status().uncollected == ("fit-2",)
            dtf._owned = True  # As when `start` has made the Dask cluster.
        assert visits(dtf.runs["fit-2"].result()) == {1}


def test_a_run_shows_the_scores_of_the_weights_that_were_kept(cluster):
    worst = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    trained = cluster.fit(small_model(), learnable(), label="y", epochs=9, callbacks=[worst])
    first, *_, last = trained.history.loss
    assert f"best 1, loss {first:.4g}" in repr(trained) and last < first
    assert cluster.runs.to_frame().loss.iloc[-1] == dtf_lab.runs().to_frame().loss.iloc[-1] == first
