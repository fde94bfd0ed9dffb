"""dtf_lab's own models, by the name that a trained one keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dtf_lab.model.building.spec import ModelSpec
from dtf_lab.model.forecaster.spec import Forecaster
from dtf_lab.model.recommender.spec import Recommender
from dtf_lab.model.tabular.spec import Tabular

_KINDS: tuple[type[ModelSpec], ...] = Tabular, Recommender, Forecaster


def notes_of(spec: ModelSpec, noted: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": spec.NAME, **noted} if noted else {}


def spec_of(notes: Mapping[str, Any]) -> ModelSpec:
    """A user's own model has none, and so asks for nothing."""
    own = {key: value for key, value in notes.items() if key != "name"}
    return next((k.of_notes(own) for k in _KINDS if notes.get("name") == k.NAME), ModelSpec())


def register_layers() -> None:
    """Let Keras load the classes that these models are made of."""
    from dtf_lab.model.forecaster import network  # noqa: F401
    from dtf_lab.model.recommender import layers  # noqa: F401
    from dtf_lab.model.tabular import quantiles  # noqa: F401
