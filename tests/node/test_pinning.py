import contextlib
import os

import keras
import psutil
import pytest
import tensorflow as tf

from dtf_lab import DtfError
from dtf_lab.node import pinning
from tests.support import learnable, small_model, until


def cores_of(pid):
    with contextlib.suppress(ProcessLookupError):  # A thread has just ended.
        return {frozenset(os.sched_getaffinity(one.id)) for one in psutil.Process(pid).threads()}


@pytest.mark.parametrize(
    ("cores", "neighbours", "core"),
    [([4, 6], "ab", 6), ([4, 6], "b", None), ([4, 6], "abc", None), ([4], "b", None)],
)
def test_a_worker_gets_a_core_only_where_the_workers_fill_the_host(
    monkeypatch, cores, neighbours, core
):
    monkeypatch.setattr(pinning, "_cores", lambda: cores)
    assert pinning.core_for("b", neighbours) == core


@pytest.mark.parametrize("workers", [1, 2])
def test_steps_keep_to_a_core_and_a_failed_fit_gives_the_others_back(cluster, workers):
    class Telling(keras.Layer):
        def call(self, x):
            def tell():
                raise ValueError(f"on {len(os.sched_getaffinity(0))} cores")

            return x + tf.reshape(tf.numpy_function(tell, [], tf.float32), [])

        def compute_output_shape(self, shape):
            return shape

    cores = os.sched_getaffinity(0)
    expected = 1 if len(cores) == workers else len(cores)
    with pytest.raises(DtfError, match=f"on {expected} cores"):
        cluster.fit(small_model(Telling()), learnable(640), label="y", mode="sync", workers=workers)
    for node in cluster.status().workers:
        until(lambda pid=node.pid: cores_of(pid) == {frozenset(cores)})
