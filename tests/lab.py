"""A real JupyterLab on loopback, under a base URL."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import nbformat
import requests
from playwright.sync_api import expect

from benchmarks.hosts import free_port
from tests.support import BIN, running, until

TOKEN = "dummy-token"
QUIET = [
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]


@dataclass
class Lab:
    url: str
    folder: Path
    pid: int

    def ask(self, method, path, body=None):
        headers = {"Authorization": f"token {TOKEN}"}
        return requests.request(method, self.url + path, json=body, headers=headers, timeout=120)

    def open(self, page, name, *cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / f"{name}.ipynb")
        page.goto(
            f"{self.url}lab/workspaces/{name.replace('/', '-')}/tree/{name}.ipynb?token={TOKEN}"
        )
        page.get_by_text("| Idle").wait_for()


def run_cell(page, number):
    page.locator(".jp-Notebook:visible .jp-Cell .cm-content").nth(number).click()
    page.keyboard.press("Control+Enter")


@contextlib.contextmanager
def jupyter_lab(folder, *options, programs=BIN, through=()):
    port = free_port()
    places = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(folder / f".{name.lower()}") for name in places}
    environment["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    settings = folder / ".jupyter_config_dir/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    server = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    server += [f"--IdentityProvider.token={TOKEN}", "--ServerApp.base_url=/user/x/"]
    command = [*through, programs / "jupyter-lab", *server, *QUIET, *options]
    with (
        open(folder / "server.log", "w") as log,
        running(*command, cwd=folder, env=environment, stdout=log, stderr=log) as process,
    ):
        lab = Lab(f"http://127.0.0.1:{port}/user/x/", folder, process.pid)

        def answers():
            with contextlib.suppress(requests.ConnectionError):
                return lab.ask("GET", "api/status").ok

        until(answers, 60)
        yield lab


MODEL = """\
import dask.dataframe as dd, keras, numpy as np, pandas as pd
frame = pd.DataFrame(np.random.rand(200_000, 2), columns=["<img id=evil src=x>", "b"])
frame["y"] = frame.b > 0.5
model = keras.Sequential([keras.layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
print("model", "ready")"""


def drive_the_sidebar(lab, page):
    """Start from the sidebar, train from the notebook, watch, and stop while the kernel is busy."""
    lab.open(page, "sidebar", MODEL, "dtf.fit(model, frame, label='y', epochs=9999)")
    page.get_by_role("tab", name="TensorFlow on Dask").click()
    sidebar = page.locator("#dtf-sidebar")

    def button(name):
        return sidebar.get_by_role("button", name=name, exact=True)

    button("New local Dask cluster").click()
    sidebar.get_by_label("worker").fill("3")
    expect(button("Start")).to_be_enabled(timeout=60_000)
    sidebar.get_by_label("worker").press("Enter")
    sidebar.locator("[data-node='worker/2']").get_by_text("idle").wait_for()
    run_cell(page, 0)
    page.get_by_text("model ready").wait_for()
    button("Insert cell").click()
    run_cell(page, 1)
    page.get_by_text("Connected to ps=1 worker=3").wait_for()
    run_cell(page, 2)
    until(lambda: not sidebar.locator(".dtf-rate").inner_text().startswith("0"), 60)
    page.locator(".jp-OutputArea").get_by_text("epoch", exact=False).first.wait_for()
    button("Cancel job").click()
    page.locator(".jp-OutputArea").get_by_text("The job was cancelled.").last.wait_for()
    run_cell(page, 2)
    button("Dashboard").click()
    frame = page.frame_locator("#dtf-dashboard iframe")
    frame.get_by_text("rows/s", exact=False).first.wait_for()
    frame.get_by_text("fit running").wait_for()
    assert "/user/x/proxy/" in page.locator("#dtf-dashboard iframe").get_attribute("src")
    page.screenshot(path=lab.folder / "sidebar.png")
    sidebar.locator("[data-node='ps/0'] button").click()
    sidebar.locator(".dtf-log").wait_for()
    button("Stop").click()
    page.locator(".jp-OutputArea").get_by_text("The cluster was stopped.").last.wait_for()
    page.reload()
    frame.get_by_text("No TensorFlow cluster is running").wait_for()
    button("Close Dask").click()
    page.get_by_role("dialog").get_by_role("button", name="Close", exact=True).click()
    button("New local Dask cluster").wait_for()
    assert requests.get(f"{lab.url}dtf/clusters", timeout=9).status_code == 403
