import pytest

from tests.lab import MODEL, drive_the_sidebar, jupyter_lab, run_cell
from tests.support import until


@pytest.fixture
def lab(tmp_path):
    with jupyter_lab(tmp_path) as started:
        yield started


def test_the_sidebar_steers_a_cluster_while_the_kernel_is_busy(lab, page):
    drive_the_sidebar(lab, page)


def test_the_panel_goes_from_start_through_feed_and_train_to_stop(lab, page):
    lab.open(
        page,
        "panel",
        "%load_ext dtf_lab\n" + MODEL,
        "%dtf",
        "print('epochs:', len(trained.history))",
    )
    run_cell(page, 0)
    page.get_by_text("model ready").wait_for()
    run_cell(page, 1)
    panel = page.locator(".dtf-panel")

    def click(name):
        panel.get_by_role("button", name=name, exact=True).click()

    assert panel.get_by_label("Dask", exact=True).input_value() == "Current"
    panel.get_by_label("Dask", exact=True).select_option("At an address")
    click("Start")
    panel.get_by_text("Type the Dask scheduler's address.").wait_for()
    panel.get_by_label("Dask", exact=True).select_option("New local cluster")
    click("Start")
    panel.get_by_text("Started ps=1 worker=2, as `dtf`").wait_for()
    assert "<img id=evil src=x>" in panel.get_by_label("Features").inner_text().replace("\xa0", " ")
    assert page.locator("#evil").count() == 0
    click("Feed")
    panel.get_by_text("200,000 rows queued").wait_for()
    click("Cancel")
    panel.get_by_text("Cancelled.", exact=True).wait_for()
    click("Train")
    panel.get_by_text("The trained model is in `trained`").wait_for()
    run_cell(page, 2)
    page.get_by_text("epochs: 1").wait_for()
    assert panel.get_by_role("link").get_attribute("href").endswith("/tensorflow")

    page.get_by_role("tab", name="TensorFlow on Dask").click()
    page.locator("#dtf-sidebar [data-node='worker/1']").wait_for()
    click("Stop")
    panel.get_by_text("TensorFlow cluster stopped").wait_for()
    page.locator("#dtf-sidebar").get_by_role("button", name="New local Dask cluster").wait_for()
    page.keyboard.press("Control+s")
    until(lambda: "dtf-status" in (lab.folder / "panel.ipynb").read_text())
