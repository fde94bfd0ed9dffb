import contextlib
import logging
import socket
import stat

import dask
import pytest
from distributed import Client, Security
from distributed.comm import get_address_host_port
from distributed.utils_test import captured_logger

import dtf_lab
from dtf_lab.client import startup
from tests.support import until


def answers(port):
    """A gRPC server speaks first."""
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1) as peer:
        return bool(peer.recv(1))
    return False


@pytest.mark.slow
def test_a_local_cluster_admits_only_those_who_can_read_its_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with dask.config.set({"dtf.local-workers": 1}):
        dtf = startup.start_on(startup.local_client(), True, {"worker": 1})
    with dtf:
        address, (keys,) = dtf.client.scheduler.address, tmp_path.rglob("*.pem")
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (keys, keys.parent))
        for stranger in (
            {"address": address.replace("tls", "tcp")},
            {"address": address, "security": Security.temporary()},
        ):
            with pytest.raises(OSError):
                Client(**stranger, timeout=1, set_as_default=False)
        (node,) = dtf.status().nodes
        assert not answers(node.port)
        with (friend := dtf_lab.connect(address.removeprefix("tls://"))).client:
            with pytest.warns(UserWarning, match="servers are now open"):
                assert friend.run(lambda node: 1) == [1]
            assert answers(node.port)
    assert not keys.exists()


@pytest.mark.slow
def test_a_peer_that_hangs_up_is_no_news_but_one_that_speaks_without_keys_is():
    with (
        dask.config.set({"dtf.local-workers": 1}),
        startup.local_client() as client,
        captured_logger("distributed.comm.tcp", logging.WARNING) as log,
    ):
        place = get_address_host_port(client.scheduler.address)
        socket.create_connection(place).close()
        with socket.create_connection(place) as peer:
            peer.sendall(b"These words are not TLS.")
            until(lambda: "WRONG_VERSION" in log.getvalue(), 10)
    assert log.getvalue().count("TLS handshake failed") == 1
    assert "WRONG_VERSION" in log.getvalue()
