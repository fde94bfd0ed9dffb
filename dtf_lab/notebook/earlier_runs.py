"""The panel's folded list of the runs on disk."""

from __future__ import annotations

from html import escape

import ipywidgets as widgets

from dtf_lab.formats import run_records
from dtf_lab.views import curves, run_tables

_NEWEST = 50


class EarlierRuns(widgets.Accordion):
    """It reads them each time that it is opened."""

    def __init__(self) -> None:
        self.content = widgets.HTML()
        super().__init__([self.content], titles=["Earlier runs"], selected_index=None)
        self.observe(self._toggled, "selected_index")

    def _toggled(self, _: object) -> None:
        try:
            is_open = self.selected_index is not None
            runs = run_records.read(run_records.usual_directory(), _NEWEST) if is_open else []
            self.content.value = run_tables.as_html(runs) + curves.overlaid(run_tables.chosen(runs))
        except Exception as error:  # Each store raises errors of its own.
            self.content.value = escape(f"They cannot be read: {error}")
