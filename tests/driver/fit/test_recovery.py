import ctypes
import os
import signal
import socket

import dask
import keras
import psutil
import pytest

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.scheduler.nodes import placement
from tests.support import (
    COUNTED,
    dask_client,
    learnable,
    numbered,
    partitioned,
    small_model,
    until,
    visit_counter,
    visits,
)

pytestmark = pytest.mark.slow

ROWS = 3000
DATA = partitioned(numbered(ROWS), [ROWS // 10] * 10)
OPTIONS = {"epochs": 2, "batch_size": 16, **COUNTED}


@pytest.fixture(scope="module")
def module_cluster():
    with dask_client(3) as client:
        tight = {"dtf.feed.queue-bytes": "16KiB", "dtf.recovery.node-timeout": "8s"}
        with dask.config.set(tight):
            cluster = dtf_lab.start(client, ps=2, worker=2)
        with cluster:
            yield cluster


def at_rest(cluster):
    """Whether every Dask worker has joined, and no node is moving or about to move."""
    dask_cluster = cluster.client.cluster
    joined, nannies = list(dask_cluster.scheduler.workers), list(dask_cluster.workers.values())
    if {one.worker_address for one in nannies if one.status.name != "closed"} != set(joined):
        return False
    supervisor = dask_cluster.scheduler.plugins["dtf"].supervisor
    homes = {name: one.dask_worker for name, one in supervisor.nodes.items()}
    displaced = [name for name, one in supervisor.nodes.items() if one.displaced]
    return not placement.crowded(homes, displaced, joined) and supervisor.state == "running"


@pytest.fixture
def fragile(module_cluster):
    """The cluster once it has settled. Until then, the node that a test strikes may be moving."""
    until(lambda: at_rest(module_cluster), 60)
    return module_cluster


@pytest.fixture(autouse=True)
def frequent_checkpoints():
    with dask.config.set({"dtf.recovery.checkpoint-interval": "150ms"}):
        yield


def under_way(cluster, mode, **options):
    job = cluster.fit(visit_counter(ROWS, 0.01), DATA, mode=mode, wait=False, **OPTIONS | options)
    until(lambda: job.done() or 500 < cluster.status().job.rows < ROWS, 90)
    return job


def node(cluster, name):
    return next(one for one in cluster.status().nodes if one.name == name)


def dask_worker_pid(cluster, victim):
    return cluster.client.run(os.getpid, workers=[victim.dask_worker])[victim.dask_worker]


FAULTS = {
    "node": (lambda _, victim: os.kill(victim.pid, signal.SIGKILL), "killed by SIGKILL"),
    "frozen": (lambda _, victim: os.kill(victim.pid, signal.SIGSTOP), "froze"),
    "launcher": (lambda _, victim: psutil.Process(victim.pid).parent().kill(), "lost its launcher"),
    "dask": (lambda c, victim: os.kill(dask_worker_pid(c, victim), signal.SIGKILL), "Dask worker"),
}


@pytest.mark.parametrize(
    ("mode", "name", "fault"),
    [
        ("sync", "worker/0", "node"),
        ("ps", "worker/1", "node"),
        ("ps", "ps/0", "node"),
        ("sync", "worker/1", "frozen"),
        ("ps", "ps/1", "launcher"),
        ("sync", "worker/0", "dask"),
    ],
)
def test_each_row_counts_once_per_epoch_after_a_loss(fragile, mode, name, fault):
    strike, cause = FAULTS[fault]
    epochs = []
    noting = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epochs.append(epoch))
    job = under_way(fragile, mode, callbacks=[noting])
    victim = node(fragile, name)
    strike(fragile, victim)
    assert visits(job.result(120)) == {2} and epochs == [0, 1]
    after = node(fragile, name)
    assert after.restarts == victim.restarts + 1 and cause in after.error
    assert fragile.status().job.restarts >= 1


NOTICES = {
    "retired": lambda c, victim: c.client.retire_workers([victim.dask_worker]),
    "SIGTERM": lambda c, victim: [
        one.terminate()
        for one in [psutil.Process(victim.pid), *psutil.Process(victim.pid).parents()[:2]]
    ],
}


@pytest.mark.parametrize(("mode", "notice"), [("ps", "retired"), ("sync", "SIGTERM")])
def test_a_worker_that_is_given_notice_hands_over_and_loses_no_step(fragile, mode, notice):
    present = len(fragile.client.nthreads())
    fragile.client.cluster.scale(len(fragile.client.cluster.workers) + 1)
    until(lambda: len(fragile.client.nthreads()) > present and at_rest(fragile), 60)
    with dask.config.set({"dtf.recovery.checkpoint-interval": "1h"}):
        job = under_way(fragile, mode, epochs=3)
    victim = node(fragile, "worker/1")
    NOTICES[notice](fragile, victim)
    assert visits(job.result(120)) == {3} and fragile.status().job.restarts == 0
    assert node(fragile, "worker/1").dask_worker != victim.dask_worker


def test_workers_follow_the_dask_workers_and_a_fit_waits_while_there_are_none():
    brief = dask.config.set({"dtf.start-timeout": "25s"})
    with brief, dask_client(1) as client, dtf_lab.start(client) as cluster:
        cluster.adapt(1, 2)
        job = under_way(cluster, "sync", epochs=9999)
        client.cluster.scale(3)
        until(
            lambda: cluster.status().counts == {"worker": 2} and node(cluster, "worker/1").rows, 60
        )
        client.cluster.scale(0)
        until(lambda: not client.nthreads(), 60)
        client.cluster.scale(1)
        until(lambda: cluster.status().counts == {"worker": 1}, 60)
        epochs = len(job.history)
        until(lambda: len(job.history) > epochs or job.done(), 60)
        assert cluster.status().job.restarts == 0 and job.cancel()
        assert visits(job.trained) <= {len(job.history), len(job.history) + 1}


def test_too_many_losses_fail_with_the_last_good_weights(fragile):
    with dask.config.set({"dtf.recovery.max-restarts": 0}):
        job = under_way(fragile, "sync", epochs=1)
    os.kill(node(fragile, "worker/1").pid, signal.SIGSEGV)
    with pytest.raises(DtfError, match=r"max-restarts.*worker/1 was killed by SIGSEGV") as caught:
        job.result(60)
    assert visits(caught.value.trained) == {0, 1}


def test_a_port_taken_meanwhile_is_given_up_for_another(fragile):
    fragile.run(lambda node: None)
    victim = node(fragile, "ps/0")
    launcher = psutil.Process(victim.pid).parent()
    launcher.suspend()
    os.kill(victim.pid, signal.SIGKILL)

    def squat():
        try:
            return socket.create_server(("127.0.0.1", victim.port))
        except OSError:
            return None

    with until(squat):
        launcher.resume()
        until(lambda: node(fragile, "ps/0").port != victim.port)
        specs = fragile.run(lambda node: node.tf_spec)
        assert specs == [fragile.tf_spec] * 2


def test_adaptive_scaling_keeps_the_dask_workers_that_host_nodes(fragile):
    scheduler = fragile.client.cluster.scheduler
    hosting = {one.dask_worker for one in fragile.status().nodes}
    assert set(scheduler.workers_to_close(n=9)) == set(scheduler.workers) - hosting


def test_a_checkpoint_resumes_mid_epoch_with_another_worker_count(fragile, cluster, mode, s3):
    where = {"checkpoint_dir": f"s3://lab/resume-{mode}", "storage_options": s3}
    job = under_way(fragile, mode, **where)
    until(lambda: fragile.status().job.epoch == 2 and fragile.status().job.rows > 800)
    job.cancel()
    before = sum(one.rows for one in cluster.status().nodes)
    trained = cluster.fit(visit_counter(ROWS, 0.01), DATA, mode=mode, **OPTIONS, **where)
    assert visits(trained) == {2} and trained.history.loss.tolist() == [
        0,
        pytest.approx(-16, abs=1),
    ]
    assert 0 < sum(one.rows for one in cluster.status().nodes) - before < ROWS


def test_a_fit_grows_and_shrinks_without_losing_a_step(fragile, mode):
    before = sum(one.rows for one in fragile.status().nodes)
    with dask.config.set({"dtf.recovery.checkpoint-interval": "1h"}):
        job = under_way(fragile, mode, epochs=10)
    fragile.scale(worker=3, ps=1)
    until(lambda: node(fragile, "worker/2").rows, 60)
    fragile.scale(worker=2, ps=2)
    assert not job.done() and visits(job.result(120)) == {10}
    status = fragile.status()
    assert status.counts == {"ps": 2, "worker": 2} and status.job.restarts == 0
    assert sum(one.rows for one in status.nodes) - before < 10 * ROWS, "worker/2 took a share"


def test_a_loss_in_one_run_leaves_the_other_alone(fragile):
    jobs = [under_way(fragile, "sync", workers=1) for _ in range(2)]
    os.kill(node(fragile, "worker/1").pid, signal.SIGKILL)
    assert [visits(job.result(120)) for job in jobs] == [{2}, {2}]
    assert [job._status().job.restarts for job in jobs] == [0, 1]


def test_nodes_spread_out_again_when_a_dask_worker_comes():
    with dask_client(2) as client, dtf_lab.start(client, worker=2) as cluster:

        def homes():
            return len(
                {one.dask_worker for one in cluster.status().nodes if one.state == "running"}
            )

        job = under_way(cluster, "sync", epochs=9999)
        client.retire_workers([node(cluster, "worker/1").dask_worker])
        until(lambda: cluster.status().state == "running" and not cluster.status().job.note)
        assert homes() == 1
        client.cluster.scale(len(client.cluster.workers) + 1)
        until(lambda: homes() == 2, 60)
        epochs = len(job.history)
        client.cluster.adapt(minimum=0, maximum=2, interval="100ms", wait_count=1)
        until(lambda: len(job.history) > epochs + 1, 60)
        assert homes() == 2 and cluster.status().job.restarts == 0
        job.cancel()
        assert visits(job.trained) <= {len(job.history), len(job.history) + 1}


def test_scaling_refuses_to_strand_a_fit(fragile):
    job = under_way(fragile, "ps")
    with pytest.raises(DtfError, match="needs a ps node"):
        fragile.scale(ps=0)
    assert visits(job.result(60)) == {2}


def test_a_dask_worker_that_holds_the_gil_is_never_taken_away(fragile):
    before = set(fragile.client.nthreads())
    fragile.client.submit(lambda: ctypes.PyDLL(None).sleep(11), pure=False).result(60)
    assert set(fragile.client.nthreads()) >= before
    assert visits(fragile.fit(visit_counter(ROWS), DATA, **OPTIONS)) == {2}


@pytest.mark.parametrize(("mode", "name"), [("sync", "worker/1"), ("ps", "ps/0")])
def test_a_loss_while_large_gradients_are_on_their_way_is_one_more_fault(fragile, mode, name):
    model = small_model(keras.layers.Dense(512), keras.layers.Dense(512), optimizer="sgd")
    job = fragile.fit(model, learnable(4096), label="y", batch_size=8, mode=mode, wait=False)
    until(lambda: job.done() or fragile.status().job.rows > 100)
    os.kill(node(fragile, name).pid, signal.SIGKILL)
    assert int(job.result().model.optimizer.iterations) == 512
    assert fragile.status().job.restarts == 1
