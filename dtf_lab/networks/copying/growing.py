"""Enlarge a trained model's weights for new ids and categories, keeping what it has learnt."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from dtf_lab.common.errors import ArgumentError, listing
from dtf_lab.data.encoding import growth
from dtf_lab.data.encoding.ids import UNSEEN
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import Name
from dtf_lab.networks import keras_internals
from dtf_lab.networks.inspecting.variables import Path, layers_by_path
from dtf_lab.networks.optimizing import optimizers


def _unused_places(encoding: Encoding) -> dict[Name, int]:
    """Return where in the first matrix each one-hot column marks an unseen value."""
    places, start = {}, 0
    for column in encoding.fields[0].columns:
        start += column.width
        places[column.name] = start - 1
    return places


@dataclass(frozen=True)
class Growth:
    """How a trained network's weights grow for new ids and categories."""

    rows: dict[Path, int] = field(default_factory=dict)  # The rows that each Embedding needs.
    places: tuple[int, ...] = ()  # For each new category, the input whose weights it starts with.

    @classmethod
    def between(
        cls, old: Encoding, new: Encoding, tables: dict[Name, list[Path]], widens: bool
    ) -> Growth:
        """Return the growth from one encoding to another, or refuse what cannot grow.

        Args:
            tables: The paths of the Embeddings that read each column.
            widens: Whether the network is built anew, and so can take in new categories.
        """
        rows: dict[Path, int] = {}
        places: list[int] = []
        unused = _unused_places(old) if widens and not old.window else {}
        for name, count in growth.count_new_values(old, new).items():
            if name in new.sizes and name in tables:
                rows |= {path: max(rows.get(path, 0), new.sizes[name]) for path in tables[name]}
            elif name not in new.sizes and name in unused:
                places += [unused[name]] * count
            else:
                (column,) = (one for one in new.only("x").columns if one.name == name)
                some = listing(getattr(column, "vocabulary", ())[-count:]) or f"{count:,} ids"
                raise ArgumentError(
                    f"Column {name!r} has values that are new to the model ({some}), and the model "
                    "has no Embedding of that column that could grow. Train a new model, or make "
                    "those values gaps."
                )
        return cls(rows, tuple(places))

    def enlarge(self, model: Any) -> None:
        """Give the Embeddings their new rows. Call it before the weights are filled in."""
        layers = dict(layers_by_path(model))
        small = {path: rows for path, rows in self.rows.items() if layers[path].input_dim < rows}
        for path, rows in small.items():
            keras_internals.unbuild(layer := layers[path])
            layer.input_dim = rows
            layer.build(None)
        if small:
            optimizers.start_afresh(model)

    def fitted(self, layer: Any, shape: tuple[int, ...], value: Any) -> Any:
        """Return a weight's values grown to `shape`. New parts start as the unseen value's part."""
        if shape == value.shape or not (self.rows or self.places):
            return value
        if isinstance(layer, keras.layers.Embedding):
            initializer = layer.embeddings_initializer
            constant = isinstance(initializer, keras.initializers.Constant)
            first = np.asarray(initializer(shape[1:])) if constant else value[UNSEEN]
            return np.concatenate([value, np.tile(first, (shape[0] - len(value), 1))])
        axis = int(np.argmax(np.subtract(shape, value.shape)))
        return np.insert(value, self.places, value.take(self.places, axis), axis)

    def added(self, old: tuple[int, ...], shape: tuple[int, ...]) -> Any:
        """Return a mask of the new parts of a weight that is not an Embedding's table."""
        known = np.zeros(old, bool)
        axis = int(np.argmax(np.subtract(shape, old))) if shape != old else None
        return known if axis is None else np.insert(known, self.places, True, axis)
