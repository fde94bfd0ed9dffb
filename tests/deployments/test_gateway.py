"""Dask Gateway with TLS, by itself and as a service of JupyterHub."""

import contextlib
import json
import os
import warnings

import dask
import nbformat
import psutil
import pytest
import requests

from tests.deployments.common import endless_fit, example, finish, has_workers, run_example
from tests.lab import MODEL, QUIET, run_cell
from tests.support import BIN, ROOT, listening, program, running, until

pytestmark = [pytest.mark.slow, pytest.mark.deployed]
GATEWAY, HUB, TOKEN = "http://127.0.0.1:8100", "http://127.0.0.1:8000/lake/", "a-dummy-token"
TWO = {"scale(4)": "scale(2)", "worker=4": "worker=2"}


@contextlib.contextmanager
def serving(command, folder, port, settings, **environment):
    lines = [f"c.{name} = {value!r}" for name, value in settings.items()]
    (config := folder / f"{command}.py").write_text("\n".join(lines))
    with (
        open(folder / f"{command}.log", "w") as log,
        running(
            BIN / command,
            "-f",
            config,
            cwd=folder,
            stdout=log,
            stderr=log,
            env=os.environ | environment,
        ),
    ):
        until(lambda: listening(port), 60)
        yield


def gateway(folder, **settings):
    usual = {
        "DaskGateway.backend_class": "dask_gateway_server.backends.local.UnsafeLocalBackend",
        "DaskGateway.address": "127.0.0.1:8101",
        "Proxy.address": "127.0.0.1:8100",
        "UnsafeLocalBackend.clusters_directory": str(folder),
        "UnsafeLocalBackend.inherited_environment": ["PATH", "PYTHONPATH", "LANG"],
        "ClusterConfig.worker_memory": "3G",
        "ClusterConfig.scheduler_cmd": ["dask", "scheduler"],
        "ClusterConfig.worker_cmd": ["dask", "worker"],
    }
    return serving("dask-gateway-server", folder, 8101, usual | settings)


def test_a_fit_through_the_gateway_loses_a_worker_and_grows(tmp_path):
    with gateway(tmp_path), dask.config.set({"gateway.address": GATEWAY}):
        until(lambda: listening(8100) and requests.get(f"{GATEWAY}/api/health", timeout=9).ok)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            names = run_example("Dask Gateway and JupyterHub", TWO)
        assert not any("trusted" in str(one.message) for one in caught)
        with names["gateway"] as cluster, names["dtf"] as dtf:
            assert dtf.dashboard_link == cluster.dashboard_link.replace("/status", "/tensorflow")
            assert "TensorFlow" in requests.get(dtf.dashboard_link, timeout=30).text
            run = endless_fit(dtf)
            psutil.Process(dtf.status().workers[1].pid).parents()[1].kill()
            until(lambda: dtf.status().job.restarts)
            dtf.adapt(1, 3)
            cluster.scale(3)
            has_workers(dtf, 3)
            finish(dtf, run)
    assert dask.config.get("scheduler", None) is None


def log_in(page, user, path=""):
    page.goto(f"{HUB}hub/login?next=/lake/hub/user-redirect/lab{path}")
    page.locator("#username_input").fill(user)
    page.locator("#login_submit").click()
    page.get_by_role("tab", name="TensorFlow on Dask").click(timeout=120_000)
    return page.locator("#dtf-sidebar")


def test_under_a_hub_each_user_sees_and_steers_only_their_own_cluster(tmp_path, browser):
    cells = [
        "import dtf_lab\n" + example("Dask Gateway and JupyterHub", TWO) + MODEL,
        "dtf.fit(model, frame, label='y', epochs=9999)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    for user in ("first", "second"):
        quiet = tmp_path / user / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension"
        quiet.mkdir(parents=True)
        (quiet / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    nbformat.write(notebook, tmp_path / "first/train.ipynb")
    reached = {"ADDRESS": f"{GATEWAY}/lake/services/gateway", "AUTH__TYPE": "jupyterhub"}
    reached |= {
        "PUBLIC_ADDRESS": "/lake/services/gateway",
        "PROXY_ADDRESS": "gateway://127.0.0.1:8100",
    }
    hub = {
        "JupyterHub.bind_url": HUB,
        "JupyterHub.authenticator_class": "dummy",
        "Authenticator.allow_all": True,
        "JupyterHub.spawner_class": "simple",
        "SimpleLocalProcessSpawner.home_dir_template": f"{tmp_path}/{{username}}",
        "Spawner.args": ["--allow-root", *QUIET],
        "Spawner.env_keep": ["PATH", "PYTHONPATH"],
        "Spawner.http_timeout": 120,
        "Spawner.environment": {f"DASK_GATEWAY__{key}": value for key, value in reached.items()},
        "ConfigurableHTTPProxy.command": program("configurable-http-proxy"),
        "JupyterHub.services": [{"name": "gateway", "url": GATEWAY, "api_token": TOKEN}],
    }
    service = {
        "DaskGateway.authenticator_class": "dask_gateway_server.auth.JupyterHubAuthenticator",
        "JupyterHubAuthenticator.jupyterhub_api_token": TOKEN,
        "JupyterHubAuthenticator.jupyterhub_api_url": f"{HUB}hub/api",
        "Proxy.prefix": "/lake/services/gateway",
    }
    with (
        serving(
            "jupyterhub",
            tmp_path,
            8000,
            hub,
            PATH=f"{BIN}:{os.environ['PATH']}",
            PYTHONPATH=str(ROOT),
        ),
        gateway(tmp_path, **service),
        browser.new_context(viewport={"width": 1500, "height": 950}) as own,
        browser.new_context() as others,
    ):
        own.set_default_timeout(90_000)
        sidebar = log_in(page := own.new_page(), "first", "/tree/train.ipynb")
        page.get_by_text("| Idle").wait_for()
        run_cell(page, 0)
        page.get_by_text("model ready").wait_for()
        run_cell(page, 1)
        sidebar.get_by_text("in memory").wait_for()
        sidebar.get_by_role("button", name="Dashboard", exact=True).click()
        page.frame_locator("#dtf-dashboard iframe").get_by_text("fit running").wait_for()
        page.screenshot(path=tmp_path / "hub.png")

        log_in(others.new_page(), "second").get_by_text("New local Dask cluster").wait_for()

        def ask(context, user, path="", method="GET"):
            marks = [
                c["value"]
                for c in context.cookies()
                if c["name"] == "_xsrf" and "/user/" in c["path"]
            ]
            url = f"{HUB}user/{user}/dtf/clusters{path}"
            return context.request.fetch(
                url, method=method, headers={"X-XSRFToken": marks[0]}, max_redirects=0
            )

        (cluster,) = ask(own, "first").json()["clusters"]
        assert ask(others, "second").json()["clusters"] == []
        stop = f"/{cluster['id']}/stop", "POST"
        assert [ask(others, user, *stop).status for user in ("first", "second")] == [403, 404]
        assert ask(own, "first", f"/{cluster['id']}").json()["state"] == "running"
        assert ask(own, "first", *stop).ok
        page.get_by_text("The cluster was stopped.").first.wait_for(state="attached")
