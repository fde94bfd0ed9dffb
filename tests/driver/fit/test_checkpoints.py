import dataclasses
import json
import resource
import shutil
import signal

import keras
import numpy as np
import pytest

from dtf_lab.common import storage
from dtf_lab.driver.fit import checkpoints
from dtf_lab.driver.fit.checkpoints import Checkpoint, Checkpoints
from tests.support import (
    COUNTED,
    ROOT,
    learnable,
    numbered,
    partitioned,
    small_model,
    visit_counter,
    visits,
)

UNEVEN = [119, 121] * 4
SMALL = Checkpoint([np.arange(3.0)], seed=1, group_size=4, model="m", data={})


def test_old_checkpoints_are_pruned_and_a_damaged_one_is_passed_over(tmp_path):
    folder = Checkpoints(tmp_path, None)
    (tmp_path / "checkpoint-000001.npz.left-by-a-kill.partial").write_bytes(b"half")
    for seed in range(4):
        folder.write(dataclasses.replace(SMALL, seed=seed))
    older, newest = sorted(tmp_path.iterdir())
    assert folder.latest().seed == 3 and older.name == "checkpoint-000003.npz"
    newest.write_bytes(newest.read_bytes()[:-40])
    with pytest.warns(UserWarning, match="damaged"):
        assert folder.latest().seed == 2


def test_a_write_that_runs_out_of_space_leaves_the_last_checkpoint_whole(tmp_path):
    folder = Checkpoints(tmp_path, None)
    folder.write(SMALL)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.warns(UserWarning, match="Could not write a checkpoint"):
            folder.write(dataclasses.replace(SMALL, state=[np.zeros(10_000)]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(tmp_path.iterdir())) == 1 and folder.latest().state[0].tolist() == [0, 1, 2]


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", 99)
        Checkpoints(tmp_path, None).write(SMALL)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        Checkpoints(tmp_path, None).latest()


def test_a_format_1_checkpoint_resumes_and_is_kept_from_other_models_and_data(cluster, tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/checkpoint-1", tmp_path / "saved")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    data = partitioned(numbered(120), [10] * 12)
    options = {"epochs": 2, "checkpoint_dir": folder, **COUNTED}
    with pytest.raises(ValueError, match="comes from another model"):
        cluster.fit(visit_counter(121), data, **options)
    with pytest.raises(ValueError, match="comes from other data"):
        cluster.fit(visit_counter(120), data.assign(v=1.0), **options)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    rows = sum(node.rows for node in cluster.status().nodes)
    assert visits(cluster.fit(visit_counter(120), data, **options)) == {2}
    assert 0 < sum(node.rows for node in cluster.status().nodes) - rows < 120


@pytest.mark.parametrize(
    ("version", "sizes", "steps_left"),
    [(1, [120] * 8, 13), (2, UNEVEN, 33), (3, UNEVEN, 33), (4, UNEVEN, 32), (5, UNEVEN, 13)],
)
@pytest.mark.slow
def test_an_old_checkpoint_from_mid_epoch_ends_where_its_own_release_did(
    cluster, tmp_path, version, sizes, steps_left
):
    sample = f"tests/samples/checkpoint-{version}-adam"
    folder = shutil.copytree(ROOT / sample, tmp_path / "saved")
    expected = json.loads((ROOT / f"{sample}-result.json").read_text())
    model = small_model(keras.layers.BatchNormalization(), metrics=["accuracy"])
    options = {"label": "y", "epochs": 2, "batch_size": 16, "normalize": True, "mode": "sync"}
    rows = sum(node.rows for node in cluster.status().nodes)
    data = partitioned(learnable(960), sizes)
    trained = cluster.fit(model, data, checkpoint_dir=folder, **options)
    weights = np.concatenate([weight.ravel() for weight in trained.model.get_weights()])
    np.testing.assert_allclose(weights, expected["weights"], atol=1e-4)
    assert trained.history.loss.tolist() == pytest.approx(expected["loss"], abs=1e-5)
    assert sum(node.rows for node in cluster.status().nodes) - rows == steps_left * 48
    assert Checkpoints(folder, None).latest().fixed_shares == (version >= 3)


def test_a_format_5_checkpoint_with_held_out_rows_visits_the_others_once_an_epoch(
    cluster, tmp_path
):
    folder = shutil.copytree(ROOT / "tests/samples/checkpoint-5-held-out", tmp_path / "saved")
    options = {"epochs": 3, "batch_size": 4, "mode": "sync", "validation_split": 0.25, **COUNTED}
    data = partitioned(numbered(240), [40] * 6)
    trained = cluster.fit(visit_counter(240), data, checkpoint_dir=folder, **options)
    assert visits(trained) == {0, 3} and trained.history.val_loss.tolist() == [0] * 3


def test_a_resume_says_so_and_names_what_has_changed(cluster, tmp_path):
    options = {"label": "y", "checkpoint_dir": tmp_path}
    cluster.fit(small_model(optimizer=keras.optimizers.SGD(1e-6)), learnable(50), **options)
    with pytest.warns(UserWarning, match=r"Resuming from .*learning_rate was 1e-06 and is now 0.1"):
        cluster.fit(small_model(optimizer=keras.optimizers.SGD(0.1)), learnable(50), **options)


def test_an_outage_that_is_no_os_error_costs_only_one_checkpoint(tmp_path, monkeypatch):
    folder, write, failures = Checkpoints(tmp_path, None), storage.write, [RuntimeError("503")] * 4

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        write(*arguments)

    monkeypatch.setattr(storage, "write", flaky)
    with pytest.warns(UserWarning, match="training goes on: 503"):
        assert not folder.write(SMALL)
    assert folder.write(SMALL) and folder.latest().seed == 1
