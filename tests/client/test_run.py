import json
import os
import time

import numpy as np
import pytest

from dtf_lab import DtfError
from tests.support import learnable, numbered, until


def test_each_node_knows_its_place_and_runs_a_real_server(cluster):
    def describe(node, extra):
        import tensorflow as tf

        with tf.Graph().as_default(), tf.compat.v1.Session(node.server.target) as session:
            answer = session.run(tf.constant(extra) + 1)
        assert isinstance(node.server, tf.distribute.Server)
        assert node.resolver.task_id == node.index
        return node.job, node.index, os.getpid(), answer, json.loads(os.environ["TF_CONFIG"])

    found = cluster.run(describe, 4, job=["ps", "worker"])
    nodes = [node for node in cluster.status().nodes if node.job in ("ps", "worker")]
    assert [one[:4] for one in found] == [(n.job, n.index, n.pid, 5) for n in nodes]
    assert found[0][4] == {"cluster": cluster.tf_spec, "task": {"type": "ps", "index": 0}}


def test_arrays_larger_than_dasks_frames_travel_both_ways_and_can_be_written_to(cluster):
    def double(node, values):
        values *= 2
        return values

    sent = np.arange(9_000_000)
    (received,) = cluster.run(double, sent, job="chief")
    received //= 2
    assert np.array_equal(received, sent)


def test_an_exception_ends_the_other_nodes_and_names_its_own(cluster):
    def one_fails(node):
        if node.index == 1:
            raise KeyError("<b>mine</b>")
        time.sleep(600)

    with pytest.raises(DtfError, match="worker/1 raised KeyError") as caught:
        cluster.run(one_fails)
    assert 'raise KeyError("<b>mine</b>")' in str(caught.value)
    assert cluster.run(lambda node: node.index) == [0, 1, 2]
    assert [node.restarts for node in cluster.status().workers] == [0, 0, 0]


def test_a_busy_node_refuses_a_second_job_until_the_first_is_cancelled(cluster):
    def report_and_sleep(node):
        node.report(score=node.index)
        time.sleep(600)

    job = cluster.run(report_and_sleep, wait=False)
    until(lambda: cluster.status().job.metrics == {"score": 1})
    with pytest.raises(DtfError, match="worker/0 is busy"):
        cluster.run(print)
    assert cluster.run(lambda node: node.job, job="evaluator") == ["evaluator"]
    assert job.cancel()
    assert cluster.run(lambda node: 1) == [1, 1, 1]


def test_logs_are_labelled_and_bounded(cluster):
    cluster.run(lambda node: [print("line", n) for n in range(3000)] and None, job="chief")
    lines = cluster.logs("chief/0").split("\n")
    assert len(lines) == 1000 and lines[-1] == "line 2999"
    assert "[chief/0] line 2999" in cluster.logs()
    with pytest.raises(ValueError, match="no node 'chief/7'"):
        cluster.logs("chief/7")


def test_an_unknown_job_name_is_refused(cluster):
    with pytest.raises(ValueError, match="no 'workers' nodes"):
        cluster.run(print, job="workers")


def mirrored_loop(node):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        total = tf.Variable(0.0, aggregation=tf.VariableAggregation.SUM)

    @tf.function
    def step(y):
        total.assign_add(tf.cast(tf.reduce_sum(y), tf.float32))

    batches = node.dataset() if node.job == "worker" else [(0, tf.zeros(1, tf.int64))] * 10
    for _, y in batches:
        strategy.run(step, (y,))
    return float(total.numpy())


def coordinated_steps(node):
    import tensorflow as tf

    strategy = tf.distribute.ParameterServerStrategy(node.resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        visits = tf.Variable(tf.zeros(3000))

    @tf.function
    def step(batches):
        _, ids = next(batches)
        visits.scatter_add(tf.IndexedSlices(tf.ones(tf.shape(ids)), ids), use_locking=True)

    batches = iter(coordinator.create_per_worker_dataset(lambda: node.dataset()))
    for _ in range(60):
        coordinator.schedule(step, (batches,))
    coordinator.join()
    return visits.device, visits.numpy()


def legacy_fit(node):
    import tensorflow as tf
    import tf_keras

    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, "sigmoid", input_shape=(3,))])
        model.compile(tf_keras.optimizers.SGD(0.5), "binary_crossentropy")
    history = model.fit(node.dataset(), epochs=2, steps_per_epoch=20, verbose=0)
    return history.history["loss"], model.get_weights()[0].tolist()


def between_graphs(node):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        here = f"/job:worker/task:{node.index}"
        with tf.device(tf.train.replica_device_setter(cluster=node.tf_spec, worker_device=here)):
            rows = tf.get_variable("rows", initializer=0)
            _, y = tf.data.make_one_shot_iterator(node.dataset()).get_next()
            count = tf.assign_add(rows, tf.size(y), use_locking=True)
        with tf.Session(node.server.target) as session:
            if node.index == 0:
                session.run(rows.initializer)
            while not session.run(tf.is_variable_initialized(rows)):
                time.sleep(0.05)
            try:
                while True:
                    session.run(count)
            except tf.errors.OutOfRangeError:
                return rows.device, session.run(rows)


@pytest.mark.slow
def test_tensorflows_own_strategies_run_one_after_another(cluster):
    cluster.run(lambda node: __import__("tensorflow").ones(1).numpy(), job=["chief", "worker"])
    addresses = cluster.tf_spec

    cluster.feed(numbered(300), label="id", batch_size=10)
    assert cluster.run(mirrored_loop, job=["chief", "worker"]) == [sum(range(300))] * 4

    cluster.feed(numbered(3000), label="id", batch_size=10)
    ((device, visits),) = cluster.run(coordinated_steps, job="chief")
    assert "/job:ps" in device
    assert visits.sum() == 600 and visits.max() == 1, "no two workers read the same rows"

    cluster.feed(learnable(6000), label="y", batch_size=20)
    results = cluster.run(legacy_fit)
    assert results[0][0][1] < results[0][0][0]
    assert np.allclose(results[0][1], results[2][1])

    cluster.feed(numbered(500), label="id", batch_size=10)
    results = cluster.run(between_graphs)
    assert "/job:ps" in results[0][0] and max(rows for _, rows in results) == 500
    assert cluster.tf_spec == addresses
