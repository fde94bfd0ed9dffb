"""Helpers shared by the tests."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client

from benchmarks.hosts import free_port

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
_BUILT_PROGRAMS = ("tools/bin", "newest-python/bin", "proxy/node_modules/.bin")
every_mode = pytest.mark.parametrize("mode", ["sync", "ps", "local"])


def until(condition, timeout=30):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.05)
    return value


def missing(reason):
    """CI installs everything, so there a missing tool is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names):
    path = os.pathsep.join(
        [
            *(str(ROOT / "build" / one) for one in _BUILT_PROGRAMS),
            os.environ["PATH"],
            "/usr/sbin",
        ]
    )
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or missing(f"{names[0]} is not installed")


def public_data(name):
    path = ROOT / os.environ.get("DTF_TEST_DATA", "../shared/data") / name
    if not path.exists():
        missing(f"{name} is absent: point DTF_TEST_DATA at the public test data")
    return path.resolve()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def family(cluster):
    """The pids of the nodes and of their launchers."""
    pids = [node.pid for node in cluster.status().nodes]
    return {*pids, *(psutil.Process(pid).ppid() for pid in pids)}


def blocks_held(cluster):
    """The blocks that Dask holds or is computing."""
    tasks = list(cluster.client.cluster.scheduler.tasks.values())
    gone = ("released", "erred", "forgotten")
    return sum(str(task.key).startswith("dtf-encode") and task.state not in gone for task in tasks)


def dask_client(n_workers=2, **options):
    usual = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    if options.get("processes", True):
        usual["host"] = "127.0.0.1"
    return Client(n_workers=n_workers, worker_dashboard_address="127.0.0.1:0", **usual | options)


@contextlib.contextmanager
def running(*command, **options):
    """A process that is ended, with all that it started, when the block ends."""
    process = subprocess.Popen([str(word) for word in command], **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
        process.wait()


@contextlib.contextmanager
def shell_dask(*scheduler_options, workers=1, worker_env=None, scheduler_env=None):
    """`dask scheduler` and `dask worker`, as from a shell. Yields the address and both."""
    port = free_port()
    address, quiet = f"tcp://127.0.0.1:{port}", {"stderr": subprocess.DEVNULL}
    places = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    command = [BIN / "dask", "scheduler", "--port", port, *places, *scheduler_options]
    with running(*command, env=os.environ | (scheduler_env or {}), **quiet) as scheduler:
        command = [BIN / "dask", "worker", address, "--nworkers", workers, "--nthreads", 1, *places]
        with running(*command, env=os.environ | (worker_env or {}), **quiet) as worker:
            with Client(address, set_as_default=False) as client:
                client.wait_for_workers(workers)
            yield address, scheduler, worker


def partitioned(frame, sizes):
    ends = np.cumsum(sizes)
    parts = [dask.delayed(frame.iloc[end - n : end]) for n, end in zip(sizes, ends, strict=True)]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(parts, meta=frame.iloc[:0])


def logged(data, folder):
    """The same frame, and a function that says how many partitions have been computed."""
    (folder := folder / "reads").mkdir()

    def noted(partition):
        (folder / uuid.uuid4().hex).touch()
        return partition

    return data.map_partitions(noted, meta=data._meta), lambda: len(list(folder.iterdir()))


def stored(cluster):
    """The bytes in memory and on disk, as the Dask workers have them now."""
    found = cluster.client.run(
        lambda dask_worker: dask_worker.extensions["dtf-store"].store.usage()
    )
    return tuple(map(sum, zip(*found.values(), strict=True)))


@contextlib.contextmanager
def store_memory(cluster, nbytes):
    """What `dtf.feed.cache-bytes` would have set when the cluster started. None leaves it."""

    def swap(dask_worker, nbytes):
        store = dask_worker.extensions["dtf-store"].store
        before, store.memory = store.memory, store.memory if nbytes is None else nbytes
        return before

    before = cluster.client.run(swap, nbytes=nbytes)
    try:
        yield
    finally:
        cluster.client.run(swap, nbytes=min(before.values()))


def numbered(rows):
    return pd.DataFrame({"id": np.arange(rows), "v": np.arange(rows) / 2})


def learnable(rows=2000, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)).astype("float32"), columns=list("abc"))
    return frame.assign(y=(frame.a + frame.b > 0).astype("int64"))


def small_model(*middle, optimizer="adam", loss="binary_crossentropy", **compile_options):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(8, "relu"), *middle, keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, loss, **compile_options)
    return model


def sleeper(seconds, only_on=None):
    """A layer that makes each step slow, on every worker or on one."""
    import keras
    import tensorflow as tf

    def nap(x):
        if only_on is None or f'"index": {only_on}' in os.environ.get("TF_CONFIG", ""):
            time.sleep(seconds)
        return x

    class Sleeper(keras.Layer):
        def call(self, x):
            return x + tf.reshape(tf.numpy_function(nap, [0.0], tf.float32), [])

        def compute_output_shape(self, shape):
            return shape

    return Sleeper()


def visit_counter(rows, nap=0.0, table=None):
    """A model whose weight number i goes up by exactly one for each visit to row i."""
    import keras

    class Total(keras.Loss):
        def call(self, y_true, y_pred):
            return -y_pred

    ids = keras.Input((), dtype="int64", name="id")
    visits = (table or keras.layers.Embedding)(rows, 1, "zeros")(ids)
    model = keras.Model({"id": ids}, sleeper(nap)(visits) if nap else visits)
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


COUNTED = {"features": {"id": "id"}, "label": "v"}


def visits(trained):
    """The distinct visit counts."""
    return set(trained.model.get_weights()[0].ravel().tolist())


def read_labels(node, name="default"):
    return [int(label) for _, labels in node.dataset(name) for label in labels.numpy()]


def servers_in_reach(node):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session(node.server.target) as session:
        return len({device.name.rsplit("/", 1)[0] for device in session.list_devices()})


def copy_of(model):
    """A compiled model's equal, for a fit that must leave the model itself as it is."""
    from dtf_lab.networks.copying.blueprint import Blueprint

    blueprint = Blueprint.of(model).with_own_variables()
    copy = blueprint.instantiate(None)
    if model.optimizer.built:
        blueprint.build_optimizer(copy)
    return copy


def assert_same_weights(first, second, tolerance=2e-5):
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
