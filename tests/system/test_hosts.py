"""Several hosts, in network namespaces. The client runs on host 0, as a script."""

import inspect
import os
import subprocess
import sys
import textwrap

import pytest
from distributed import Security

from benchmarks.hosts import DASK, Network
from tests.support import ROOT, missing, program

pytestmark = pytest.mark.slow


@pytest.fixture
def network():
    program("ip")
    if os.geteuid():
        missing("network namespaces need root")
    with Network(4) as made:
        yield made


def on_host_0(network, folder, function, *args, **environment):
    script = folder / "client.py"
    call = f"if __name__ == '__main__':\n    {function.__name__}(*{args!r})\n"
    script.write_text(textwrap.dedent(inspect.getsource(function)) + call)
    environment = os.environ | environment | {"PYTHONPATH": str(ROOT)}
    subprocess.run(
        network.command(0, sys.executable, script), env=environment, check=True, timeout=240
    )


def train_and_lose_a_host(address, cut):
    import subprocess

    import dask
    import pytest
    from distributed import Client

    import dtf_lab
    from tests.support import (
        COUNTED,
        numbered,
        partitioned,
        servers_in_reach,
        until,
        visit_counter,
        visits,
    )

    quick = {"node-timeout": "6s", "checkpoint-interval": "200ms"}
    dask.config.set({f"dtf.recovery.{key}": value for key, value in quick.items()})
    dask.config.set({"dtf.network.ports": "20000:20040", "dtf.network.interface": "eth0"})
    client = Client(address)
    client.wait_for_workers(3)
    with pytest.warns(UserWarning, match="must be trusted") as warned:
        dtf = dtf_lab.start(client, ps=2, worker=3)
    assert sum("trusted" in str(one.message) for one in warned) == 1
    assert len({node.host for node in dtf.status().workers}) == 3
    assert all(20000 <= node.port <= 20040 for node in dtf.status().nodes)

    assert dtf.run(servers_in_reach) == [5, 5, 5]
    data = partitioned(numbered(6000), [600] * 10)
    options = {"epochs": 2, "batch_size": 16, **COUNTED}
    assert visits(dtf.fit(visit_counter(6000), data, mode="ps", **options)) == {2}
    job = dtf.fit(visit_counter(6000, 0.01), data, mode="sync", wait=False, **options)
    until(lambda: dtf.status().job.rows > 500)
    subprocess.run(cut, check=True)
    assert visits(job.result(120)) == {2}
    assert any("fell silent" in node.error for node in dtf.status().nodes)
    dtf.stop()


def test_training_finishes_when_a_host_is_cut_off_and_ignores_proxies(network, tmp_path):
    nowhere = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], "http://127.0.0.1:1")
    address = network.start_dask([1, 2, 3], **nowhere)
    cut = network.command("switch", "ip", "link", "set", "port2", "nomaster")
    on_host_0(network, tmp_path, train_and_lose_a_host, address, cut)


def grow_onto_a_second_host(address, second):
    import subprocess

    import pytest
    from distributed import Client

    import dtf_lab
    from tests.support import (
        COUNTED,
        numbered,
        running,
        servers_in_reach,
        until,
        visit_counter,
        visits,
    )

    client = Client(address)
    client.wait_for_workers(1)
    dtf = dtf_lab.start(client, worker=1)
    (first,) = dtf.status().workers
    with running(*second, stderr=subprocess.DEVNULL):
        client.wait_for_workers(2)
        options = {"epochs": 9999, "batch_size": 16, "mode": "sync", "wait": False, **COUNTED}
        run = dtf.fit(visit_counter(600), numbered(600), **options)
        until(lambda: len(run.history))
        with pytest.warns(UserWarning, match="must be trusted"):
            dtf.scale(worker=2)
        until(lambda: dtf.status().workers[1].rows > 600, 60)
        assert dtf.status().workers[0].pid == first.pid and not dtf.status().job.restarts
        run.cancel()
        epochs = len((trained := run.trained).history)
        assert visits(trained) <= {epochs, epochs + 1}, (visits(trained), epochs)

        assert dtf.run(servers_in_reach) == [2, 2]
        dtf.stop()


def test_a_fit_on_loopback_grows_onto_a_second_host_without_a_restart(network, tmp_path):
    address = network.start_dask([1])
    own = ["--host", network.address(2), "--nthreads", 1, "--no-nanny"]
    second = network.command(2, DASK, "worker", address, *own)
    on_host_0(network, tmp_path, grow_onto_a_second_host, address, second)


def train_among_strangers(address, stranger, secured):
    import socket
    import subprocess
    import sys
    import threading

    import keras
    import numpy as np
    import pytest
    from distributed import Client

    import dtf_lab
    from tests.support import COUNTED, numbered, until, visit_counter, visits

    knock = """if True:
        import os, socket, sys
        silent, opened = [], 0
        for host, port in ((h, p) for h in sys.argv[1:] for p in range(20000, 20013)):
            for payload in (b"", os.urandom(4096), b"\\xff" * 64):
                peer = socket.socket()
                if not peer.connect_ex((host, port)):
                    peer.sendall(payload)
                    silent.append(peer)
                    opened += not payload
        print(opened, flush=True)
        sys.stdin.read()
    """
    client = Client(address)
    client.wait_for_workers(2)
    dtf = dtf_lab.start(client, ps=1, worker=2)
    hosts = sorted({node.host for node in dtf.status().nodes})

    # This host has a worker and the ps node, so weights cross its link.
    marker, seen = np.full(16, 1234.5, "float32"), []
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    tap.bind(("eth0", 0))

    def listen():
        while True:
            packet = tap.recv(70_000)
            port = min(int.from_bytes(packet[at : at + 2]) for at in (34, 36))
            seen.append((20000 <= port < 20013, marker.tobytes() in packet))

    threading.Thread(target=listen, daemon=True).start()
    model = keras.Sequential(
        [
            keras.Input((1,)),
            keras.layers.Dense(16, bias_initializer=keras.initializers.Constant(1234.5)),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    dtf.fit(model, numbered(2000), label="v", mode="ps")
    assert any(ours for ours, _ in seen) and any(clear for _, clear in seen) != secured

    for mode in ("sync", "ps", "local"):
        options = {"epochs": 2, "batch_size": 16, "mode": mode, **COUNTED}
        job = dtf.fit(visit_counter(3000, 0.02), numbered(3000), wait=False, **options)
        until(lambda: dtf.status().job.rows)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            [*stranger, sys.executable, "-c", knock, *hosts], **pipes
        ) as knocking:
            opened = int(knocking.stdout.readline())
            assert visits(job.result(60)) == {2} and not dtf.status().job.restarts
        assert not secured or opened == (1 if mode == "ps" else 2), "only the fit's own ports"

    wide = keras.Sequential([keras.Input((1,)), keras.layers.Dense(500_000), keras.layers.Dense(1)])
    wide.compile("sgd", "mae")
    assert len(dtf.fit(wide, numbered(8), label="v", batch_size=2, mode="sync").history) == 1
    if secured:
        with pytest.warns(UserWarning, match="servers are now open") as warned:
            assert dtf.run(lambda node: bool(node.server.target)) == dtf.run(lambda node: True)
        assert sum("now open" in str(one.message) for one in warned) == 1
    dtf.stop()


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_strangers_harm_no_fit_and_under_tls_see_no_weights(network, tmp_path, scheme):
    security = Security.temporary()
    (pem := tmp_path / "all.pem").write_text(security.tls_client_key + security.tls_ca_file)
    roles = ["CA_FILE", "SCHEDULER__CERT", "WORKER__CERT", "CLIENT__CERT"]
    tls = {f"DASK_DISTRIBUTED__COMM__TLS__{role}": str(pem) for role in roles}
    tls = tls | {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"} if scheme == "tls" else {}
    address = network.start_dask([0, 1], scheme, **tls)
    arguments = address, network.command(2), scheme == "tls"
    on_host_0(
        network,
        tmp_path,
        train_among_strangers,
        *arguments,
        DASK_DTF__NETWORK__PORTS="20000:20012",
        **tls,
    )


def fail_to_start(address):
    import pytest
    from distributed import Client

    import dtf_lab

    client = Client(address)
    client.wait_for_workers(2)
    pair = r"worker/\d on 10\.77\.0\.[23] cannot reach worker/\d at 10\.77\.0\.[23]"
    with pytest.raises(dtf_lab.DtfError, match=pair):
        dtf_lab.start(client, worker=2)


def test_nodes_that_cannot_reach_each_other_are_named(network, tmp_path):
    for port in ("port1", "port2"):
        network.ip("switch", f"link set {port} type bridge_slave isolated on")
    address = network.start_dask([1, 2])
    on_host_0(network, tmp_path, fail_to_start, address, DASK_DTF__NETWORK__CONNECT_TIMEOUT="2s")


def knock_from_outside(other_host, own_address):
    import socket
    import subprocess
    import sys
    import time

    import psutil

    import dtf_lab
    from tests.support import learnable, sleeper, small_model, until

    knock = (
        "import socket, sys\n"
        "print(*(p for p in sys.argv[2:] if not socket.socket().connect_ex((sys.argv[1], int(p)))))"
    )
    control = socket.create_server((own_address, 0))

    def ports():
        return {one.laddr.port for one in psutil.net_connections() if one.status == "LISTEN"}

    def assert_closed():
        command = [*other_host, sys.executable, "-c", knock, own_address, *map(str, ports())]
        assert subprocess.check_output(command, text=True).split() == [
            str(control.getsockname()[1])
        ]

    def mirrored(node):
        import tensorflow as tf

        time.sleep(6 * node.index)
        tf.distribute.MultiWorkerMirroredStrategy()

    def coordinator(node):
        import tensorflow as tf

        tf.distribute.ParameterServerStrategy(node.resolver)
        node.report(connected=1)
        time.sleep(600)

    with dtf_lab.start(ps=1, worker=2, chief=1) as dtf:
        assert_closed()
        dtf.restart()
        assert_closed()
        job = dtf.fit(small_model(sleeper(0.01)), learnable(), label="y", epochs=9999, wait=False)
        until(lambda: dtf.status().rows_per_second)
        assert_closed()
        job.cancel()
        job = dtf.run(mirrored, wait=False)
        time.sleep(3)  # By now worker/0's second server is up, and waits for worker/1.
        assert_closed()
        job.result()
        job = dtf.run(coordinator, job="chief", wait=False)
        until(lambda: dtf.status().job.metrics)
        assert_closed()


def test_a_one_host_cluster_has_no_port_open_to_another_host(network, tmp_path):
    on_host_0(network, tmp_path, knock_from_outside, network.command(1), network.address(0))
