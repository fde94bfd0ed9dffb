"""The guides in the manual, run as they are written."""

import re

import pandas as pd
import pytest

import dtf_lab
from examples.flights import flights_file
from tests.made_up import clicks, sales, to_taste
from tests.pictures import class_folders
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def guide(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(page, **given):
        names = {"dtf": cluster, **given}
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
            exec(code, names)
        return names

    return run


def test_the_guide_to_a_table(guide):
    names = guide("guide-table.md", path=flights_file())
    assert names["scores"]["accuracy"] > 0.8
    assert names["importances"].to_frame().index[0] == "dep_delay"
    assert dtf_lab.load("late-flights").classes == names["trained"].classes


def test_the_guide_to_images(guide, tmp_path):
    class_folders(tmp_path / "photos", 20)
    names = guide("guide-images.md")
    assert names["trained"].history.iloc[-1].filter(regex="val_.*accuracy").item() > 0.8
    assert f"/{names['answer'].numpy()[0].decode()}/" in names["guesses"].path.iloc[0]


def test_the_guide_to_a_recommender(guide):
    names = guide("guide-recommender.md", clicks=clicks(), new_clicks=clicks(2000, first=600))
    assert to_taste(pd.read_parquet("top").query("rank == 1")) > 0.9
    assert names["trained"].new_values["user"] > 500


def test_the_guide_to_a_forecast(guide):
    names = guide("guide-forecaster.md", sales=sales(6)[0])
    assert len(names["next_week"]) == 6 * 7 and names["scores"]["mase"] < 1.2
