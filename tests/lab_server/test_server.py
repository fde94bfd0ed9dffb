import json
import signal
import subprocess
import sys

import pytest
import requests
from distributed import Client

import dtf_lab
from dtf_lab.client.connection import discovery
from tests.lab import TOKEN, jupyter_lab
from tests.support import dask_client, shell_dask, until

pytestmark = pytest.mark.slow

ROUTES = [
    ("GET", "dtf/clusters"),
    ("POST", "dtf/clusters"),
    ("GET", "dtf/clusters/abc"),
    ("DELETE", "dtf/clusters/abc"),
    ("GET", "dtf/clusters/abc/logs?node=ps/0"),
    *[("POST", f"dtf/clusters/abc/{action}") for action in ("start", "restart", "stop", "cancel")],
]
AUTHORIZER = """
from jupyter_server.auth import Authorizer

class UnlessAsked(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return handler.request.headers.get("X-Deny") != resource

c.ServerApp.authorizer_class = UnlessAsked
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "config.py").write_text(AUTHORIZER)
    with jupyter_lab(folder, "--config=config.py") as started:
        yield started


@pytest.fixture
def announce(lab, monkeypatch):
    """Announce a client as a kernel would, and return its id."""
    import ipykernel  # noqa: F401

    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(lab.folder / ".jupyter_runtime_dir"))

    def announced(client):
        discovery.announce(client)
        (listed,) = lab.ask("GET", "dtf/clusters").json()["clusters"]
        return f"dtf/clusters/{listed['id']}"

    yield announced
    discovery.forget("*")


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_every_route_needs_a_token_and_permission(lab, method, path):
    assert requests.request(method, lab.url + path, timeout=9).status_code == 403
    denied = {"Authorization": f"token {TOKEN}", "X-Deny": "dtf"}
    assert requests.request(method, lab.url + path, headers=denied, timeout=9).status_code == 403


def test_a_cookie_alone_can_read_but_not_change(lab):
    browser = requests.Session()
    browser.get(f"{lab.url}lab?token={TOKEN}")
    xsrf = {"X-XSRFToken": browser.cookies["_xsrf"]}
    stop = f"{lab.url}dtf/clusters/abc/stop"
    assert browser.post(stop).status_code == 403
    assert browser.post(stop, headers=xsrf).status_code == 404


def test_a_tls_cluster_is_started_and_stopped_by_id(lab, announce):
    with dask_client(1, security=True, protocol="tls://") as client:
        path = announce(client)
        assert {file.stat().st_mode & 0o777 for file in discovery.folder().iterdir()} == {0o600}
        for body in [{"jobs": {"worker": -1}}, {"jobs": {}, "address": "tcp://127.0.0.1:1"}, [1]]:
            assert lab.ask("POST", f"{path}/start", body).status_code == 400
        assert lab.ask("POST", f"{path}/start", {"jobs": {"worker": 1}}).ok
        assert lab.ask("POST", f"{path}/start", {"jobs": {"worker": 1}}).status_code == 409
        (before,) = lab.ask("GET", path).json()["nodes"]
        assert lab.ask("POST", f"{path}/restart").ok
        assert lab.ask("GET", path).json()["nodes"][0]["pid"] != before["pid"]
        assert lab.ask("GET", f"{path}/logs?node=nobody").status_code == 400
        assert lab.ask("DELETE", path).status_code == 409
        assert lab.ask("POST", f"{path}/stop").ok
        assert lab.ask("GET", path).json()["state"] == "stopped"


def test_a_frozen_or_dead_scheduler_gives_a_clear_state(lab, announce):
    with shell_dask("--preload", "dtf_lab") as (address, scheduler, _):
        with Client(address, set_as_default=False) as client:
            path = announce(client)
        assert lab.ask("GET", path).json()["state"] == "stopped"
        for fate in (signal.SIGSTOP, signal.SIGKILL):
            scheduler.send_signal(fate)
            until(lambda: lab.ask("GET", path).json()["state"] == "unreachable")
            refused = lab.ask("POST", f"{path}/stop")
            assert refused.status_code == 504 and address in refused.json()["message"]


def test_stale_and_damaged_discovery_files_are_cleared(lab, announce):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    stale = {"address": "tcp://127.0.0.1:1", "host": "127.0.0.1", "pid": ended.pid, "started": 0}
    (discovery.folder() / "stale.json").write_text(json.dumps(stale))
    (discovery.folder() / "damaged.json").write_text("{")
    assert lab.ask("GET", "dtf/clusters").json() == {"clusters": []}
    assert not list(discovery.folder().iterdir())


def test_the_dashboard_of_another_host_comes_through_the_server(lab, announce, page):
    elsewhere = {"host": "127.0.0.2", "dashboard_address": "127.0.0.2:0"}
    with dask_client(1, **elsewhere) as client, dtf_lab.start(client, worker=1):
        link = lab.ask("GET", announce(client)).json()["dashboard"]
        url = lab.url.removesuffix("/user/x/") + link
        assert link.startswith("/user/x/dtf/dashboards/")
        assert requests.get(url, allow_redirects=False, timeout=9).status_code in (302, 403)
        assert lab.ask("GET", "dtf/dashboards/abc/status").status_code == 404
        page.goto(f"{lab.url}lab?token={TOKEN}")
        page.goto(url)
        page.get_by_text("TensorFlow cluster running").wait_for()
