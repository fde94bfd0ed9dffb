"""What MLflow calls to open a logged model. Logged models hold this module's name."""

from __future__ import annotations

from typing import Any

from dtf_lab.client.models.trained import load


class _Served:
    def __init__(self, path: str) -> None:
        self._trained = load(path)

    def predict(self, model_input: Any, params: Any = None) -> Any:
        return self._trained.predict(model_input, transform=False)


def _load_pyfunc(path: str) -> _Served:
    return _Served(path)
