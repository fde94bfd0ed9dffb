import re

import pytest
import yaml

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_setting_is_documented_with_its_default():
    def flat(tree, prefix=""):
        for key, value in tree.items():
            nested = isinstance(value, dict)
            yield from flat(value, f"{prefix}{key}.") if nested else [(prefix + key, value)]

    defaults = yaml.safe_load((ROOT / "dtf_lab/common/options/dtf.yaml").read_text())["dtf"]
    rows = re.findall(r"^\| `(.*?)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert {key: yaml.safe_load(default) for key, default in rows} == dict(flat(defaults))
