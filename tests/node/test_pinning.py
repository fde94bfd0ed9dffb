import contextlib
import os

import keras
import numpy as np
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
    ("neighbours", "core"),
    [
        ({"a": (4, 6), "b": (4, 6)}, 6),
        ({"b": (4, 6)}, None),
        ({"a": (4, 6), "b": (4, 6), "c": (4, 6)}, None),
        ({"b": (4,)}, None),
        ({"a": (0, 1), "b": (2, 3)}, None),
        ({"a": (), "b": (4, 6)}, None),
    ],
)
def test_a_worker_gets_a_core_only_where_the_workers_fill_the_same_cores(neighbours, core):
    assert pinning.core_for("b", neighbours) == core


def test_a_worker_with_several_threads_is_not_pinned():
    assert set(pinning.pinnable_cores(1)) == os.sched_getaffinity(0)
    assert pinning.core_for("b", dict.fromkeys("ab", pinning.pinnable_cores(2))) is None


@pytest.mark.parametrize("workers", [1, 2])
def test_steps_keep_to_a_core_and_a_failed_fit_gives_the_others_back(cluster, workers):
    calls = []

    class Telling(keras.Layer):
        def call(self, x):
            def tell():
                calls.append(None)
                if len(calls) > 5:  # The first calls are the trial of the step.
                    raise ValueError(f"on {len(os.sched_getaffinity(0))} cores")
                return np.float32(0)

            return x + tf.reshape(tf.numpy_function(tell, [], tf.float32), [])

        def compute_output_shape(self, shape):
            return shape

    cores = os.sched_getaffinity(0)
    expected = 1 if len(cores) == workers else len(cores)
    with pytest.raises(DtfError, match=f"on {expected} cores"):
        cluster.fit(small_model(Telling()), learnable(640), label="y", mode="sync", workers=workers)
    for node in cluster.status().workers:
        until(lambda pid=node.pid: cores_of(pid) == {frozenset(cores)})
