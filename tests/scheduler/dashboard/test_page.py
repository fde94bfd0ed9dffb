import dataclasses
import json
import os
import re
import time
from types import SimpleNamespace
from urllib.request import urlopen

import dask
import keras
import numpy as np
import pytest
from bokeh.document import Document
from bokeh.embed import file_html
from bokeh.resources import INLINE
from distributed import Client
from playwright.sync_api import expect

import dtf_lab
from benchmarks.hosts import free_port
from dtf_lab import DtfError
from dtf_lab.client import startup
from dtf_lab.driver.link import Link
from dtf_lab.protocol.status import ClusterStatus, NodeStatus
from dtf_lab.protocol.to_scheduler import DashboardPage, Status
from dtf_lab.scheduler import preload
from dtf_lab.scheduler.dashboard import mount
from dtf_lab.scheduler.dashboard import page as dashboard
from tests.support import (
    dask_client,
    learnable,
    partitioned,
    shell_dask,
    sleeper,
    small_model,
    until,
)

pytestmark = pytest.mark.slow

LAST = """name => {
    const data = Bokeh.documents[0].get_model_by_name(name).data
    return Object.fromEntries(data.name.map((key, i) => [key, data.ys[i].at(-1)]))
}"""


def visit(page, link):
    page.goto(link)
    page.wait_for_function("window.Bokeh?.documents[0]?.roots().length")


def test_the_charts_follow_real_training_and_match_the_status(cluster, page):
    model = small_model(sleeper(0.02), metrics=["accuracy"])
    job = cluster.fit(model, learnable(30_000), label="y", epochs=999, batch_size=64, wait=False)
    until(lambda: cluster.status().rows_per_second and cluster.status().job.metrics)
    time.sleep(2)
    visit(page, cluster.dashboard_link)
    samples = "Bokeh.documents[0].get_model_by_name('rows').data.xs[0].length"
    assert page.evaluate(samples) > 2, "a late visitor sees history"
    loss = page.evaluate(LAST, "loss")["loss"]
    until(lambda: page.evaluate(LAST, "loss")["loss"] < loss)

    def charts_match_status():
        status = cluster.status()
        rates = {node.name: node.rows_per_second for node in status.workers}
        rates["total"] = status.rows_per_second
        depths = {node.name: node.queue_depth for node in status.workers}
        return (
            page.evaluate(LAST, "rows") == pytest.approx(rates, rel=0.1)
            and page.evaluate(LAST, "batches")["total"]
            == pytest.approx(rates["total"] / 64, rel=0.1)
            and page.evaluate(LAST, "depth") == pytest.approx(depths, abs=40)
        )

    until(charts_match_status)
    for node in cluster.status().nodes:
        page.get_by_text(f"{node.host}:{node.port}").wait_for()
    page.get_by_text(re.compile(r"fit running · epoch \d+ of 999")).wait_for()
    job.cancel()


def test_html_in_an_error_stays_text(cluster, page):
    with pytest.raises(DtfError):
        cluster.run(lambda node: {}["<img id=evil src=x>"])
    visit(page, cluster.dashboard_link)
    page.get_by_text("KeyError: '<img id=evil src=x>'").wait_for()
    assert page.locator("#evil").count() == 0


def test_the_page_is_in_the_nav_bar_the_plot_list_and_the_metrics(cluster, page):
    base = cluster.dashboard_link.removesuffix("/tensorflow")
    page.goto(f"{base}/status")
    page.get_by_role("link", name="TensorFlow", exact=True).click()
    page.wait_for_url(cluster.dashboard_link)
    plots = json.load(urlopen(f"{base}/individual-plots.json")).values()
    assert sum("individual-tensorflow" in path for path in plots) == len(dashboard.CHARTS)
    visit(page, f"{base}/individual-tensorflow-rows")
    assert "total" in page.evaluate(LAST, "rows")
    exported = urlopen(f"{base}/metrics").read().decode()
    rows = re.search(r'dtf_node_rows_total{node="worker/0"} (.*)', exported)[1]
    assert float(rows) == cluster.status().workers[0].rows


@pytest.mark.parametrize(
    ("layer", "transform", "verdict"),
    [
        (None, lambda partition: time.sleep(0.4) or partition, "Input-bound"),
        ((0.03, None), None, "Compute-bound"),
        ((0.05, 1), None, "Straggler: worker/1"),
    ],
)
def test_the_verdict_names_the_bottleneck(cluster, mode, layer, transform, verdict):
    model = small_model(*([sleeper(*layer)] if layer else []))
    data = partitioned(learnable(60_000), [7500] * 8)
    options = {"label": "y", "epochs": 999, "shuffle": False, "transform": transform}
    job = cluster.fit(model, data, mode=mode, wait=False, **options)
    until(lambda: cluster.status().job.rows > 7500)
    until(lambda: cluster.status().verdict.text.startswith(verdict), 20)
    job.cancel()


def test_a_preloaded_page_under_a_prefix_says_how_to_start(page):
    options = "--preload", "dtf_lab", "--dashboard-prefix", "lab/a"
    with shell_dask(*options) as (address, *_), Client(address, set_as_default=False) as client:
        handle = dtf_lab.Cluster(Link(client), owned=False)
        assert handle.dashboard_link.endswith("/lab/a/tensorflow")
        visit(page, handle.dashboard_link)
        page.get_by_text("%dtf start ps=2 worker=4").wait_for()
        with dask.config.set({"distributed.dashboard.link": "/user/x/proxy/{port}/status"}):
            assert re.fullmatch(r"/user/x/proxy/\d+/lab/a/tensorflow", handle.dashboard_link)


def test_moved_internals_cost_only_the_page(monkeypatch):
    monkeypatch.setattr(mount, "mount", lambda *_: preload.moved)
    with dask_client(0) as client:
        link = Link(client)
        link.wait(startup.prepare_scheduler(client, check_workers=False))
        assert "AttributeError" in link.call(DashboardPage()).problem
        assert link.call(Status()).state == "stopped"


def test_with_64_nodes_legends_and_labels_give_way_to_hovering(page, tmp_path):
    nodes = tuple(NodeStatus(f"worker/{n}", "worker", n, "running") for n in range(64))
    status = ClusterStatus("id", "running", nodes=nodes)

    class Recorded:
        runs = SimpleNamespace(listed=lambda cluster: [])

        def recent(self, seconds):
            return [dataclasses.replace(status, time=second) for second in range(seconds)]

    doc = Document()
    dashboard.fill(doc, Recorded(), list(dashboard.CHARTS), whole=True)
    assert len(doc.get_model_by_name("states").data["name"]) == 64
    rows, *_ = doc.roots[0].children[1].children
    assert not rows.legend[0].visible
    page.set_content(file_html(doc, INLINE))
    page.get_by_role("cell", name="worker/63").wait_for(state="attached")
    page.screenshot(path=tmp_path / "64.png")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_one_long_epoch_keeps_its_curve_in_every_view(cluster, page, tmp_path):
    def places():
        return page.evaluate("[...Bokeh.documents[0].get_model_by_name('loss').data.xs[0]]")

    options = {"label": "y", "batch_size": 8, "workers": 1, "mode": "sync"}
    trained = cluster.fit(small_model(sleeper(0.03)), learnable(3200), **options)
    cluster.evaluate(trained, learnable(20))
    visit(page, cluster.dashboard_link)
    assert len(places()) > 6 and min(places()) < 0.3 and max(places()) > 0.8
    expect(page.locator(".bk-Figure:visible")).to_have_count(6)  # The model has no metrics.
    page.screenshot(path=tmp_path / "long.png")
    for shown in (trained, cluster.runs[-1:]):
        page.set_content(shown._repr_html_())
        assert len(page.locator("polyline").get_attribute("points").split()) > 6


def test_the_best_trial_is_marked_and_told_from_the_others_on_a_log_axis(cluster, page, tmp_path):
    def model(trial):
        built = keras.Sequential([keras.layers.Dense(1)])
        built.compile(keras.optimizers.SGD([1e-5, 0.01, 0.003][trial.number]), "mse")
        return built

    frame = learnable().assign(y=lambda f: 9 * f.a + np.sin(9 * f.b))
    found = cluster.search(model, frame, label="y", trials=3, epochs=6, validation_split=0.2)
    visit(page, cluster.dashboard_link)
    best = found.runs[found.study.best_trial.number].name
    expect(page.locator("tr", has_text="★ best").first).to_contain_text(best)
    assert page.evaluate("[...Bokeh.documents[0].all_models].some(m => m.type == 'LogScale')")
    page.screenshot(path=tmp_path / "search.png")
    assert "loss (log)" in found._repr_html_()


def test_a_killed_node_shows_as_lost_and_a_choice_ends_with_its_cluster(page):
    with dask_client(1) as client:
        with dtf_lab.start(client, worker=1) as dtf:
            dtf.fit(small_model(), learnable(50), label="y", name="old")
            visit(page, dtf.dashboard_link)
            page.locator("input.choices__input").press_sequentially("old")
            page.locator(".choices__item--choice").get_by_text("old", exact=True).click()
            os.kill(dtf.status().nodes[0].pid, 9)
            states = "Bokeh.documents[0].get_model_by_name('states').data.state"
            until(lambda: "lost" in page.evaluate(states))
            assert dtf.logs().count("SIGKILL") == 1
        with dtf_lab.start(client, worker=1) as dtf:
            last = dtf.fit(small_model(), learnable(50), label="y", epochs=3).history.loss.loc[3]
            until(lambda: page.evaluate(LAST, "loss").get("loss") == pytest.approx(last))


def test_chosen_runs_are_overlaid_and_can_be_cancelled(cluster, page, tmp_path):
    options = {"label": "y", "validation_split": 0.2, "workers": 1, "mode": "sync"}
    cluster.fit(small_model(), learnable(), name="<b>short", epochs=5, **options)
    long = cluster.fit(
        small_model(sleeper(0.05)), learnable(), name="slow", epochs=999, wait=False, **options
    )
    until(lambda: len(long.history) > 3)
    page.set_viewport_size({"width": 950, "height": 950})
    visit(page, cluster.dashboard_link)
    assert set(page.evaluate(LAST, "loss")) == {"loss", "val_loss"}
    headline, bar = page.get_by_text("TensorFlow cluster running"), page.locator("#myTopnav")
    assert (
        max(link.bounding_box()["y"] for link in bar.locator("a:visible").all())
        < headline.bounding_box()["y"] - 20
    )
    for name in ("<b>short", "slow"):
        page.locator("input.choices__input").press_sequentially(name[-4:])
        page.locator(".choices__item--choice").get_by_text(name, exact=True).click()
    until(lambda: {"<b>short val_loss", "slow loss"} <= set(page.evaluate(LAST, "loss")))
    last = cluster.runs["<b>short"].history.val_loss.loc[5]
    assert page.evaluate(LAST, "loss")["<b>short val_loss"] == pytest.approx(last)
    page.screenshot(path=tmp_path / "runs.png")
    assert not page.get_by_role("button", name="Cancel").count()  # Anyone can open this page.
    assert long.cancel()


def test_the_page_says_when_it_is_stale_and_comes_back(page):
    place = {"dashboard_address": f"127.0.0.1:{free_port()}"}
    for second in (False, True):
        with dask_client(0, **place) as client:
            link = Link(client)
            link.wait(startup.prepare_scheduler(client, check_workers=False))
            if second:
                page.get_by_text("This page is stale").wait_for(state="detached")
            else:
                visit(page, dtf_lab.Cluster(link, owned=False).dashboard_link)
            page.get_by_text("No TensorFlow cluster is running").wait_for()
        page.get_by_text("This page is stale").wait_for()


def test_one_epoch_is_drawn_and_a_busy_browser_gets_only_the_newest_update(cluster, page):
    loss = cluster.fit(small_model(), learnable(), label="y").history.loss.loc[1]
    visit(page, cluster.dashboard_link)
    ends = page.evaluate("[...Bokeh.documents[0].get_model_by_name('loss-ends').data.y]")
    assert ends == pytest.approx([loss])
    ages = page.evaluate("""async () => {
        const root = Bokeh.documents[0].roots()[0], ages = new Set()
        root.properties.tags.change.connect(() => ages.add(root.tags[0]))
        for (const end = Date.now() + 6000; Date.now() < end; );
        const woke = Date.now() / 1000
        await new Promise(done => setTimeout(done, 5000))
        return [...ages].map(time => woke - time)
    }""")
    assert sum(age > 0 for age in ages) <= 2 and min(ages) < 0
