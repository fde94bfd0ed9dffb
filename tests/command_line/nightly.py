import re

import numpy as np
import pandas as pd

from tests.support import ROOT


def blocks(language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs/guide-nightly.md").read_text(), re.S
    )


def write_clicks(folder):
    """Each day brings five new users."""
    random = np.random.default_rng(0)
    for number, day in enumerate(["monday", "tuesday", "wednesday"]):
        user, item = (
            random.integers(20 + 5 * min(number, 1), size=1500),
            random.integers(9, size=1500),
        )
        (folder / "clicks" / day).mkdir(parents=True)
        clicked = user % 2 ^ (random.random(1500) < 0.1)
        rows = pd.DataFrame({"user": user, "item": item, "clicked": clicked})
        rows.to_csv(folder / "clicks" / day / "rows.csv", index=False)
