"""The arguments of `fit`, checked before anything starts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import keras

from dtf_lab.client.trained import TrainedModel
from dtf_lab.data.encoding import Encoding
from dtf_lab.data.options import FeedOptions, names_in
from dtf_lab.data.sources import Source, as_source
from dtf_lab.driver.callbacks import unsupported
from dtf_lab.driver.checkpoints import Checkpoints
from dtf_lab.model.blueprint import Blueprint
from dtf_lab.protocol import parcels
from dtf_lab.protocol.errors import ArgumentError, listing
from dtf_lab.readers import read

_REFUSED_CALLBACKS = {
    "BackupAndRestore": "Use checkpoint_dir=, which also restores the position in the data.",
    "ProgbarLogger": "fit shows its own progress bar.",
}
_KERAS_ARGUMENTS = {
    "validation_split": "Split the data first, and pass validation_data=.",
    "sample_weight": "Name a column with weight=.",
    "steps_per_epoch": "An epoch is always one pass over the data.",
    "initial_epoch": "Pass a TrainedModel to continue from it.",
    "verbose": "The setting dtf.progress turns the progress bar off.",
}


def require_same_columns(options: FeedOptions, encoding: Encoding) -> None:
    """A trained model brings its own encoding, so options that would change it are refused."""

    def columns(role: Any) -> list[Any]:
        return [column.name for field in encoding.role(role) for column in field.columns]

    given = {"features": "x", "label": "y", "weight": "w"}
    for option, role in given.items():
        names = names_in(getattr(options, option))
        if names and names != columns(role):
            raise ArgumentError(
                f"The model was trained with {option}={columns(role)}, not {names}."
            )
    if options.window not in (None, encoding.window):
        raise ArgumentError(f"The model was trained with window={encoding.window}.")
    if options.normalize and all(c.scale is None for f in encoding.fields for c in f.columns):
        raise ArgumentError("The model was trained without normalize=True.")


@dataclass(frozen=True)
class FitRequest:
    blueprint: Blueprint
    earlier: TrainedModel | None
    source: Source
    validation: Source | None
    options: FeedOptions
    mode: str | None
    callbacks: list[Any]
    class_weight: Mapping[Any, float] | None
    checkpoints: Checkpoints | None

    @classmethod
    def checked(
        cls,
        model: Any,
        data: Any,
        *,
        mode: str | None,
        validation_data: Any,
        callbacks: Sequence[Any] | None,
        class_weight: Mapping[Any, float] | None,
        checkpoint_dir: Any,
        storage_options: Mapping[str, Any] | None,
        feed_options: Mapping[str, Any],
    ) -> FitRequest:
        for name in _KERAS_ARGUMENTS.keys() & feed_options.keys():
            raise ArgumentError(f"fit has no {name}. {_KERAS_ARGUMENTS[name]}")
        options = FeedOptions.parse(feed_options)
        if mode not in (None, "ps", "sync"):
            raise ArgumentError(f"mode must be 'ps' or 'sync', not {mode!r}.")
        earlier = model if isinstance(model, TrainedModel) else None
        if earlier:
            require_same_columns(options, earlier._encoding)
        blueprint = (
            Blueprint.of(earlier.model, earlier._function) if earlier else Blueprint.of(model)
        )
        parcels.pack(options.transform)
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = Checkpoints(checkpoint_dir, storage_options)
        return cls(
            blueprint,
            earlier,
            as_source(data, read),
            None if validation_data is None else as_source(validation_data, read),
            options,
            mode,
            _checked_callbacks(callbacks),
            class_weight,
            checkpoints,
        )

    @property
    def validation_options(self) -> FeedOptions:
        return replace(self.options, shuffle=False)

    def class_weights(self, encoding: Encoding) -> dict[int, float] | None:
        """The class weights by class number. A text label's may be given by its values."""
        if not self.class_weight:
            return None
        labels, classes = encoding.role("y"), encoding.classes or []
        if len(labels) != 1 or not isinstance(self.class_weight, Mapping):
            raise ArgumentError("class_weight must be a dict, and needs exactly one label.")
        weights: dict[int, float] = {}
        for key, weight in self.class_weight.items():
            number = list(classes).index(key) if key in classes else key
            if not isinstance(number, Integral) or (
                classes and int(number) not in range(len(classes))
            ):
                known = listing(classes) if classes else "whole numbers"
                raise ArgumentError(f"class_weight names {key!r}; the classes are {known}.")
            if not isinstance(weight, Real) or not math.isfinite(weight):
                raise ArgumentError(f"class_weight gives {key!r} the weight {weight!r}.")
            weights[int(number)] = float(weight)
        return weights


def _checked_callbacks(callbacks: Any) -> list[Any]:
    flat = keras.tree.flatten(callbacks) if callbacks else []
    for callback in flat:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ArgumentError(f"callbacks must be Keras 3 callbacks, not {callback!r}.")
        if remedy := _REFUSED_CALLBACKS.get(type(callback).__name__):
            raise ArgumentError(f"fit cannot use {type(callback).__name__}. {remedy}")
        if isinstance(callback, keras.callbacks.TensorBoard) and callback._stop_batch:
            raise ArgumentError("TensorBoard's profile_batch would profile the client, not a node.")
        if unsupported(callback):
            raise ArgumentError(
                f"{type(callback).__name__} watches validation batches, which stay on the nodes. "
                "Use on_test_end or on_epoch_end."
            )
    return list(flat)
