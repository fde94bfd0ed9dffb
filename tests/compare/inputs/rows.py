"""The rows of every generated input, which record what happened to them on the way.

A row is `(x, y)`. `y` is its id, and `x` has the columns below. An id's thousands are its class.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

ID = 0
VALUE = 1  # A function of the id alone.
PLACE = 2  # A function of the row's position.
LEVEL = 3  # What the user had set, between epochs, when the row was made.
DRAW = 4  # A random number.
WIDTH = 5
CLASS = 1000


@dataclass
class Scene:
    """What one build of an input shares with the code around it."""

    folder: Path
    setters: list = field(default_factory=list)
    hooks: list = field(default_factory=list)  # The calls of a PyDataset's epoch hooks.
    held_out: Any = None  # The other side of a split.

    def path(self, name):
        return str(self.folder / f"{len(list(self.folder.iterdir()))}-{name}")

    def before_epoch(self, epoch):
        for setter in self.setters:
            setter(epoch + 1)


def ids_of(sizes):
    """Return the ids of each class."""
    return [CLASS * number + np.arange(size) for number, size in enumerate(sizes)]


def numpy_rows(ids):
    x = np.zeros((len(ids), WIDTH), "float32")
    x[:, ID] = ids
    return x, np.array(ids, "int64")


def tensor_row(number):
    return tf.cast(number, tf.float32) * np.eye(WIDTH, dtype="float32")[ID], number


def added(x, column, amount):
    """Add to a column of a row or of a batch, which may be padded."""
    width = x.shape[-1] or tf.shape(x)[-1]
    return x + tf.cast(amount, tf.float32)[..., None] * tf.one_hot(column, width)


@tf.autograph.experimental.do_not_convert
def nested(form, x, y, text, number):
    """Return a batch in one of Keras's forms. `text` and `number` convert the ids."""
    match form:
        case "weighted":
            return x, y, number(y)
        case "dicts":
            return {"z": x, "a": text(y)}, {"label": y}
        case "tuples":
            return (number(y), (x, y)), (y, y)
        case "unlabelled":
            return (x,)
    return x, y
