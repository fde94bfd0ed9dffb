"""The demo notebook as `make lab` opens it."""

import json
import re
import shutil

import nbformat
import pytest
from playwright.sync_api import expect

from tests.lab import TOKEN, jupyter_lab
from tests.support import ROOT, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

IN_SIGHT = """name => {
    const doc = Bokeh.documents[0]
    const plot = [...doc.all_models].find(model => model.title?.text == name)
    return Bokeh.index.find_one(plot).el.getBoundingClientRect().bottom <= innerHeight
}"""


def test_the_demo_shows_no_error_and_keeps_the_three_charts_in_sight(tmp_path, page):
    shutil.copytree(ROOT / "binder", tmp_path / "binder")
    with jupyter_lab(tmp_path) as lab:
        workspace = json.loads((ROOT / "binder/workspace.json").read_text())
        assert lab.ask("PUT", "lab/api/workspaces/dtf", workspace | {"metadata": {"id": "dtf"}}).ok
        page.goto(f"{lab.url}lab/workspaces/dtf?token={TOKEN}")
        page.get_by_text("| Idle").wait_for()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        board = page.frame_locator("#dtf-dashboard iframe")
        board.get_by_text(re.compile(r"fit running · epoch [3-9]")).wait_for(timeout=180_000)
        expect(board.locator(".dtf-spent")).to_have_count(2)
        frame = page.locator("#dtf-dashboard iframe").element_handle().content_frame()
        for chart in ("Batches per second", "Queue depth in batches", "Server state"):
            assert frame.evaluate(IN_SIGHT, chart), chart
        page.screenshot(path=tmp_path / "sidebar.png")

        def outputs():
            page.locator(".jp-Notebook").press("Control+s")
            page.wait_for_timeout(3000)
            cells = nbformat.read(tmp_path / "binder/demo.ipynb", 4).cells
            found = [output for cell in cells for output in cell.get("outputs", ())]
            over = any(
                one.output_type == "error" or "Stopped." in one.get("text", "") for one in found
            )
            return over and found

        until(outputs, 400)
        assert not [
            one for one in outputs() if one.output_type == "error" or one.get("name") == "stderr"
        ]

        (tmp_path / "binder/copy.ipynb").write_text(  # With a change, it is no longer trusted.
            (tmp_path / "binder/demo.ipynb").read_text().replace("be late", "be on time")
        )
        page.goto(f"{lab.url}lab/workspaces/copy/tree/binder/copy.ipynb?token={TOKEN}")
        shown = page.locator(".jp-RenderedHTML", has_text="TrainedModel").first
        shown.scroll_into_view_if_needed()
        assert not shown.locator("svg").count()
        assert shown.locator("span[style*=background]:visible").count() > 100
        shown.screenshot(path=tmp_path / "untrusted.png")
