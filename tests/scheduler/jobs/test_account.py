"""What every view is told of a run's progress, its end and its time."""

import time
from types import SimpleNamespace

import keras
import pytest

import dtf_lab
from dtf_lab.common.formatting import format_number
from dtf_lab.protocol.messages import Attempt
from dtf_lab.protocol.runs import RunFacts, RunStatus
from dtf_lab.protocol.status import JobStatus
from dtf_lab.protocol.to_scheduler import UpdateJob
from dtf_lab.scheduler.dashboard.series import log_ticks
from dtf_lab.scheduler.jobs.record import JobRecord
from dtf_lab.views import run_tables
from tests.support import learnable, sleeper, small_model, until

SLOW = {"label": "y", "batch_size": 8, "wait": False}


def test_numbers_are_written_out_and_log_labels_keep_apart():
    assert [*map(format_number, (49440.2, 0.31184, 3e-5))] == ["49,440", "0.3118", "0.00003"]
    assert log_ticks(0.3, 6) == [0.5, 1, 2, 5] and len(log_ticks(1e-9, 1e9)) <= 6


def test_the_newest_runs_metrics_are_never_crowded_out():
    old = {1: dict.fromkeys(["val_a", "val_b", "val_c", "val_d"], 1.0)}
    runs = [
        RunStatus(JobStatus(n, "fit", "finished"), RunFacts(), h)
        for n, h in (("a", old), ("b", {1: {"rmse": 2.0}}))
    ]
    assert "rmse" in run_tables.as_text(runs)


def record_of(facts):
    job = SimpleNamespace(public_state="running", nodes=(), ended=False)
    record = JobRecord(job, JobStatus("a", "fit", started=time.time() - 10), "cluster", facts)
    record.time_left = SimpleNamespace(at=lambda now: 500.0)
    record.update(UpdateJob(Attempt("a"), epoch=1, epochs=9))
    return record


def test_the_time_left_follows_the_typed_facts_and_not_the_options_as_shown():
    record = record_of(RunFacts(options={"epochs": "auto", "time_limit": "2h"}))
    assert (record.status().seconds_left, record.status().place) == (500, "1 of 9")
    record = record_of(RunFacts(stops_early=True))
    record.update(UpdateJob(Attempt("a"), epoch=2))
    assert (record.status().seconds_left, record.status().place) == (None, "2 of at most 9")
    limited = record_of(RunFacts(time_limit=40.0)).status()
    assert limited.at_most and limited.seconds_left == pytest.approx(40 - limited.seconds)


@pytest.mark.slow
def test_a_time_limit_sets_the_progress_and_the_time_is_kept_with_the_run(cluster):
    run = cluster.fit(small_model(sleeper(0.05)), learnable(), epochs=999, time_limit=9, **SLOW)
    job = until(lambda: (now := cluster.status().job).seconds > 6 and now.epoch and now)
    assert job.progress == pytest.approx(job.seconds / 9) and "of at most 999" in str(job)
    assert job.seconds_left == pytest.approx(9 - job.seconds)
    assert [*job.steps][-3:] == ["reading", "building the model", "tracing the step"]
    run.result()
    stored = dtf_lab.runs()[-1]._known.job
    assert "its time was up" in str(stored) and "999" not in str(stored)
    assert len(stored.spent) == 3
    assert all(one.computing > 0.5 * sum(one) > 1 for one in stored.spent.values())


@pytest.mark.slow
def test_the_scores_are_those_of_the_weights_that_a_callback_put_back(cluster):
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
    trained = cluster.fit(small_model(), learnable(), label="y", epochs=50, callbacks=[stop])
    assert "epoch 3 · a callback stopped it, kept epoch 1" in repr(cluster.runs[-1])
    assert cluster.runs.to_frame().loss.iloc[-1] == trained.history.loss.loc[1]


@pytest.mark.slow
def test_folds_that_train_side_by_side_show_their_progress(cluster):
    run = cluster.fit(small_model(sleeper(0.03)), learnable(900), folds=3, epochs=3, **SLOW)
    until(lambda: 0.1 < (now := cluster.status().job).progress < 0.9 and now.epoch == 1)
    run.result()
    assert "fold 3 of 3" in repr(run)


@pytest.mark.slow
def test_a_curve_has_no_point_from_the_epoch_before(cluster):
    model = small_model(sleeper(0.03), optimizer=keras.optimizers.Adam(0.02))
    run = cluster.fit(model, learnable(1200), epochs=2, workers=1, **SLOW)
    first, points = run.result().history.loss.loc[1], run._status().within
    later = [row["loss"] for at, row in points.items() if at > 1]
    assert len(later) > 2 and max(later) < first and len(set(later)) == len(later)
