"""Predictions for blocks of rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.data.blocks import Block, Mixture, batches, chunks
from dtf_lab.data.encoding import Encoding
from dtf_lab.model import tensors

_BATCH_BYTES = 1024 * 1024


class Predictor:
    """Gives one float32 column per output unit, named in `columns`."""

    def __init__(self, model: Any, encoding: Encoding) -> None:
        self._encoding = encoding.only("x")
        self.columns: list[str] = []

        def step(*batch: Any) -> Any:
            outputs = model.predict_step(tensors.for_model(model, self._encoding, list(batch)))
            if not isinstance(outputs, dict):
                flat = tf.nest.flatten(outputs)
                names = getattr(model, "output_names", None) if len(flat) > 1 else ["prediction"]
                numbered = [f"prediction_{number}" for number in range(len(flat))]
                outputs = dict(zip(names or numbered, flat, strict=True))
            widths = {name: int(np.prod(value.shape[1:])) for name, value in outputs.items()}
            classes = encoding.classes
            self.columns = [
                column
                for name, width in widths.items()
                for column in _names(name, width, classes, len(widths))
            ]
            flat = [tf.reshape(outputs[name], (-1, width)) for name, width in widths.items()]
            return tf.concat([tf.cast(value, tf.float32) for value in flat], axis=1)

        self._step = tf.function(step, autograph=False)
        self._function = self._step.get_concrete_function(*tensors.specs(self._encoding))

    def __call__(self, block: Block) -> NDArray[np.float32]:
        size = int(np.clip(_BATCH_BYTES // max(self._encoding.row_bytes, 1), 32, 4096))
        runs = chunks([Mixture([block], None)], self._encoding, size)
        outputs = [self._function(*map(tf.constant, b)).numpy() for b in batches(runs, size)]
        return np.concatenate([np.empty((0, len(self.columns)), np.float32), *outputs])


def _names(name: str, width: int, classes: Any, outputs: int) -> Iterable[str]:
    if width == 1:
        return [name]
    own = classes.get(name) if isinstance(classes, dict) else classes if outputs == 1 else None
    return [f"{name}_{unit}" for unit in (own if own and len(own) == width else range(width))]
