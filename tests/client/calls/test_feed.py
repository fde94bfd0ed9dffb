import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.data.store.messages import ReadRows
from dtf_lab.data.store.service import StoreService
from tests.support import (
    blocks_held,
    dask_client,
    logged,
    numbered,
    partitioned,
    read_labels,
    store_memory,
    until,
)


def joined(shares):
    return sorted(row for share in shares for row in share)


def logged_source(log, partitions, rows):
    """A dataframe that notes each partition that it computes. A row takes 12 bytes."""

    def make(index):
        with open(log, "a") as file:
            file.write(f"{index}\n")
        return numbered(rows).assign(id=lambda frame: frame.id + index * rows)

    log.touch()
    return dd.from_map(make, range(partitions), meta=numbered(0))


def computed(log):
    return len(log.read_text().split())


@settings(max_examples=20)
@given(
    sizes=st.lists(st.integers(0, 60), min_size=1, max_size=9),
    batch_size=st.integers(1, 40),
    epochs=st.integers(1, 3),
    shuffle=st.booleans(),
)
@example(sizes=[1000, 7, 0], batch_size=64, epochs=2, shuffle=True)
@example(sizes=[2], batch_size=8, epochs=1, shuffle=True)
@example(sizes=[0, 0], batch_size=8, epochs=1, shuffle=False)
def test_every_row_arrives_once_per_epoch(shared_cluster, sizes, batch_size, epochs, shuffle):
    data = partitioned(numbered(sum(sizes)), sizes)
    options = {"batch_size": batch_size, "epochs": epochs, "shuffle": shuffle}
    job = shared_cluster.feed(data, label="id", **options)
    assert joined(shared_cluster.run(read_labels)) == sorted(list(range(sum(sizes))) * epochs)
    assert job.result(10) == sum(sizes) * epochs


def test_one_partition_gives_every_worker_full_batches(cluster):
    cluster.feed(numbered(300), label="id", batch_size=32)
    sizes = cluster.run(lambda node: [len(y) for _, y in node.dataset()])
    assert sizes == [[32, 32, 32, 4]] * 3


def test_a_seed_repeats_the_order_and_each_epoch_has_its_own(cluster):
    def order(seed):
        cluster.feed(partitioned(numbered(90), [30, 30, 30]), label="id", epochs=2, seed=seed)
        return cluster.run(read_labels)

    first = order(1)
    assert first == order(1) != order(2)
    assert first[0][:30] != first[0][30:]


@pytest.mark.slow
def test_an_unread_feed_computes_only_what_its_queues_hold(cluster, tmp_path):
    log = tmp_path / "log"
    job = cluster.feed(logged_source(log, 60, 100_000), label="id", batch_size=4096)
    until(lambda: cluster.feeds()["default"].ready)
    with pytest.raises(TimeoutError):
        job.result(2)
    workers = cluster.status().workers
    assert all(0 < node.queue_bytes <= node.queue_capacity and node.queue_depth for node in workers)
    assert computed(log) <= 20
    totals = cluster.run(lambda node: sum(int(y.numpy().sum()) for _, y in node.dataset()))
    assert sum(totals) == sum(range(6_000_000))
    assert computed(log) == 60, "each partition is computed once, however many batches it has"


def test_a_reduction_upstream_is_not_repeated_for_each_group(cluster, tmp_path):
    data = logged_source(tmp_path / "log", 12, 10)
    cluster.feed(data.assign(v=data.v - data.v.mean()), label="id", shuffle=False)
    assert joined(cluster.run(read_labels)) == list(range(120))
    assert computed(tmp_path / "log") <= 24


def test_a_shuffled_dataframe_feeds_for_several_epochs(cluster):
    data = partitioned(numbered(600), [100] * 6).shuffle("v")
    cluster.feed(data, label="id", epochs=2, shuffle=False)
    assert joined(cluster.run(read_labels)) == sorted(list(range(600)) * 2)


def test_a_consumer_that_stops_early_releases_the_feed(cluster, tmp_path):
    job = cluster.feed(logged_source(tmp_path / "log", 200, 100_000), label="id")
    cluster.run(lambda node: len(list(node.dataset().take(2))))
    job.result(10)
    assert cluster.feeds()["default"].state == "finished"
    until(lambda: not blocks_held(cluster))


def test_a_second_iteration_goes_on_where_the_first_stopped(cluster):
    def peek_then_read(node):
        first = next(iter(node.dataset()))[1].numpy().tolist()
        return first + read_labels(node)

    cluster.feed(numbered(500), label="id", batch_size=10)
    assert joined(cluster.run(peek_then_read)) == list(range(500))


def test_rows_go_to_whichever_nodes_read(cluster):
    cluster.feed(numbered(99), label="id")
    assert sorted(cluster.run(read_labels, job="chief")[0]) == list(range(99))
    cluster.feed(numbered(99), label="id")
    shares = cluster.run(lambda node: read_labels(node) if node.index == 1 else [])
    assert sorted(shares[1]) == list(range(99))


def test_broadcast_gives_every_worker_every_row(cluster):
    cluster.feed(numbered(50), "all", broadcast=True, label="id")
    assert [sorted(share) for share in cluster.run(read_labels, "all")] == [list(range(50))] * 3


def test_other_clients_share_a_feed_by_name(cluster):
    def labels(dataset):
        return [int(label) for _, batch in dataset for label in batch.numpy()]

    with (
        Client(cluster.client.scheduler.address, set_as_default=False) as other,
        ThreadPoolExecutor() as pool,
    ):
        attached = dtf_lab.connect(other)
        with pytest.raises(TimeoutError, match="no feed named 'later'"):
            attached.dataset("later", timeout=0.1)
        waiting = [pool.submit(attached.dataset, "later", 30) for _ in range(2)]
        cluster.feed(partitioned(numbered(900), [100] * 9), "later", label="id", shuffle=False)
        shares = list(pool.map(labels, [one.result() for one in waiting]))
    assert joined(shares) == list(range(900))


def test_a_ticket_costs_one_request_to_each_holder_of_its_rows(cluster, monkeypatch):
    asked, ask = [], StoreService.ask

    def noting(service, peer, message, *rest):
        if isinstance(message, ReadRows):
            asked.append(len(message.spans))
        return ask(service, peer, message, *rest)

    monkeypatch.setattr(StoreService, "ask", noting)
    cluster.feed(partitioned(numbered(600), [30] * 20), label="id")
    assert joined(labels.numpy() for _, labels in cluster.dataset()) == list(range(600))
    assert sum(asked) == 20 * 3 and len(asked) <= 2 * 3


def test_a_step_can_choose_between_feeds(cluster, tmp_path):
    cluster.feed(logged_source(tmp_path / "log", 200, 100_000), "large", label="id")
    cluster.feed(numbered(3000), "small", label="id", batch_size=10)

    def mostly_small(node):
        large = iter(node.dataset("large"))
        next(large)
        return read_labels(node, "small")

    assert joined(cluster.run(mostly_small)) == list(range(3000))
    assert computed(tmp_path / "log") < 40


@pytest.mark.slow
def test_a_failing_partition_reports_its_own_error(cluster):
    def make(index):
        return numbered(10) if index != 3 else {}["the third one"]

    job = cluster.feed(dd.from_map(make, range(4), meta=numbered(0)), label="id")
    with pytest.raises(DtfError, match="KeyError: 'the third one'"):
        cluster.run(read_labels)
    with pytest.raises(DtfError, match="the third one"):
        job.result(10)


def test_transforms_run_on_several_dask_workers_and_afresh_each_epoch(cluster):
    def triple(partition):
        import os

        noise = np.random.rand(15)
        time.sleep(0.05)
        copies = pd.concat([partition[partition.id % 2 == 0]] * 3)
        return copies.assign(v=noise, pid=float(os.getpid()))

    def rows(seed):
        data = partitioned(numbered(80), [10] * 8)
        cluster.feed(data, label="id", transform=triple, epochs=2, seed=seed)
        shares = cluster.run(lambda node: [x.numpy() for x, _ in node.dataset()])
        return np.concatenate([batch for share in shares for batch in share])

    first = rows(5)
    assert len(set(first[:, 0])) == len(first) == 240
    assert len(set(first[:, 1])) == 2
    assert first[:, 0].tolist() == rows(5)[:, 0].tolist()


def test_windows_are_whole_across_partition_and_worker_borders(cluster):
    cluster.feed(partitioned(numbered(100), [3, 0, 40, 5, 52]), label="id", window=21, batch_size=8)
    shares = cluster.run(lambda node: list(node.dataset().unbatch().as_numpy_iterator()))
    windows = {int(y): x for share in shares for x, y in share}
    assert sum(map(len, shares)) == 80 and sorted(windows) == list(range(20, 100))
    for last, window in windows.items():
        assert window.tolist() == [[row / 2] for row in range(last - 20, last + 1)]


def test_a_feed_can_be_cancelled_and_awaited(cluster, tmp_path):
    async def rows():
        return await cluster.feed(numbered(7), "tiny")

    assert asyncio.run(rows()) == 7
    job = cluster.feed(logged_source(tmp_path / "log", 200, 100_000))
    assert job.cancel() and job.done()
    with pytest.raises(DtfError, match="cancelled"):
        job.result()
    assert not job.cancel()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "idd"}, "No column 'idd'. Did you mean 'id'"),
        ({"batchsize": 3}, "Did you mean 'batch_size'"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"shuffle": "no"}, "True or False"),
        ({"weight": "v"}, "weight needs a label"),
        ({"features": []}, "features must be"),
    ],
)
def test_bad_options_are_refused_at_once(cluster, options, message):
    with pytest.raises(ValueError, match=message):
        cluster.feed(numbered(5), **options)


@pytest.mark.slow
def test_data_larger_than_the_clusters_memory_streams():
    def partition(number):
        return pd.DataFrame(np.full((50_000, 32), number, "float32"))

    def total(node):
        return sum(float(x[:, 0].numpy().sum()) for x in node.dataset())

    with dask_client(1, memory_limit="600MiB") as client, dtf_lab.start(client, worker=1) as dtf:
        pids = client.run(os.getpid)
        data = dd.from_map(partition, range(250), meta=partition(0)[:0])  # 1.5 GiB
        dtf.feed(data, batch_size=10_000)
        assert dtf.run(total) == [50_000 * sum(range(250))]
        assert client.run(os.getpid) == pids, "the Dask worker was not killed for its memory"
        (uses,) = client.run(lambda dask_worker: dask_worker.data.cumulative_metrics).values()
        assert {kind for kind, _ in uses} == {"memory-read"}, "nothing was spilt to disk"
        assert dtf.status().workers[0].memory < 2**30


@pytest.mark.parametrize("budget", [2**20, 0])
@pytest.mark.slow
def test_later_epochs_read_no_partition_again_from_memory_or_from_disk(cluster, tmp_path, budget):
    data, reads = logged(partitioned(numbered(600), [100] * 6), tmp_path)
    with store_memory(cluster, budget):
        cluster.feed(data, label="id", epochs=9).result(30)
    assert joined(cluster.run(read_labels)) == sorted(list(range(600)) * 9)
    assert reads() == 6
