import uuid

import dask
import keras
import numpy as np
import pytest

from dtf_lab.data.feed import plan
from dtf_lab.driver.feed.tickets import TicketCutter
from tests.support import (
    COUNTED,
    assert_same_weights,
    learnable,
    numbered,
    partitioned,
    small_model,
    visit_counter,
    visits,
)

SIZES = [100, 1, 0, 2, 97, 200, 61, 39, 100]


@pytest.fixture
def fetched(monkeypatch):
    """The rows that the nodes are told to fetch from Dask, by epoch."""
    counts, tickets = {}, TicketCutter.tickets

    def counting(self, hand, epochs):
        dealt = tickets(self, hand, epochs)
        rows = sum(part.stop - part.start for _, ticket in dealt for part in ticket.wanted)
        counts[hand.epoch] = counts.get(hand.epoch, 0) + rows
        return dealt

    monkeypatch.setattr(TicketCutter, "tickets", counting)
    return counts


@pytest.mark.parametrize("shuffle", [True, False])
def test_no_row_is_read_or_sent_again_once_the_nodes_keep_it(cluster, tmp_path, fetched, shuffle):
    def counted(partition):
        (tmp_path / uuid.uuid4().hex).touch()
        return partition

    data = partitioned(numbered(600), SIZES)
    data = data.map_partitions(counted, meta=data._meta)
    options = {"epochs": 4, "mode": "local", "shuffle": shuffle, **COUNTED}
    assert visits(cluster.fit(visit_counter(600), data, **options)) == {4}
    assert len(list(tmp_path.iterdir())) == len(SIZES)
    assert fetched.pop(0) >= 600 and fetched == {1: 0, 2: 0, 3: 0}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"window": 3, "validation_split": 0.2}])
def test_a_seeded_fit_learns_the_same_whatever_is_kept(cluster, fetched, options):
    def model(spec):
        layers = [keras.Input(spec.shape[1:]), keras.layers.Flatten(), keras.layers.Dense(1)]
        (made := keras.Sequential(layers)).compile("adam", "mse")
        return made

    def fit(budget):
        fetched.clear()
        with dask.config.set({"dtf.feed.cache-bytes": budget}):
            usual = {"label": "y", "epochs": 3, "batch_size": 16, "mode": "sync", "seed": 1}
            trained = cluster.fit(model, partitioned(learnable(600), SIZES), **usual, **options)
        return trained, fetched[2]

    (plain, every), *others = fit("0B"), fit("5kB"), fit("1MB")
    assert every > others[0][1] > others[1][1] == 0
    for trained, _ in others:
        assert_same_weights(trained.model, plain.model, 0)
        np.testing.assert_array_equal(trained.history, plain.history)


def test_kept_rows_are_trained_once_though_another_partition_changes_its_length(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(plan, "group_size", lambda *_: 2)

    def shrinking(partition):
        if len(partition) < 1000:
            return partition
        (tmp_path / uuid.uuid4().hex).touch()
        return partition[len(list(tmp_path.iterdir())) :]

    data = partitioned(numbered(2010), [2000, 10])
    data = data.map_partitions(shrinking, meta=data._meta)
    options = {"epochs": 4, "mode": "sync", "shuffle": False, **COUNTED}
    with dask.config.set({"dtf.feed.cache-bytes": "1kB"}):
        counts = cluster.fit(visit_counter(2010), data, **options).model.get_weights()[0]
    assert counts[2000:].ravel().tolist() == [4] * 10


def test_a_transform_runs_in_every_epoch_though_the_checkpoint_had_none(cluster, tmp_path, fetched):
    options = {"label": "y", "checkpoint_dir": tmp_path, "mode": "sync"}
    cluster.fit(small_model(), learnable(90), **options)
    with pytest.warns(UserWarning, match="Resuming"):
        cluster.fit(small_model(), learnable(90), epochs=3, transform=lambda rows: rows, **options)
    assert fetched == {0: 90, 1: 90, 2: 90}
