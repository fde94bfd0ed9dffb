"""Turns a program into the arguments of its `fit`."""

import keras
import numpy as np
import tensorflow as tf

from tests.compare.inputs.rows import DRAW, LEVEL, PLACE, VALUE
from tests.compare.programs.program import Table

_ROWS = 101
_POSITIONS = ("x", "y", "batch_size", "epochs", "verbose", "callbacks")


def _as_tuples(value):
    """tf.data takes a list for a tensor, and not for a structure."""
    return keras.tree.lists_to_tuples(value)


def _pipeline(program, scene):
    """Build the input, whose rows each pick a row of the network's arrays."""
    facts = program.data.facts
    arrays = program.network.arrays(_ROWS, 1)[: 3 if program.weights == "sample" else 2]
    arrays = _as_tuples(arrays)
    columns = [VALUE, PLACE] + [LEVEL] * facts.known_levels + [DRAW] * facts.known_draws

    @tf.autograph.experimental.do_not_convert
    def finish(x, y, library):
        mark = 10 * sum(x[:, column] for column in columns)
        if library is tf:
            rows = (y + tf.cast(mark, "int64")) % _ROWS
            return tf.nest.map_structure(lambda array: tf.gather(array, rows), arrays)
        rows = (y + mark.astype("int64")) % _ROWS
        return tf.nest.map_structure(lambda array: array[rows], arrays)

    return {"x": program.data.input.build(scene, finish)}


def _table(program):
    x, y, weights = program.network.arrays(program.data.rows, 1)
    if program.data.has_nan and (first := keras.tree.flatten(x)[0]).dtype.kind == "f":
        first[len(first) // 2] = np.nan
    given = {"x": x, "y": y, "batch_size": program.data.batch_size}
    return given | ({"sample_weight": weights} if program.weights == "sample" else {})


def _validation(program):
    if (wanted := program.validation) is None:
        return {}
    arrays = program.network.arrays(20, 2)
    given = {
        "validation_steps": wanted.steps,
        "validation_freq": list(wanted.freq) if isinstance(wanted.freq, tuple) else wanted.freq,
        "validation_batch_size": wanted.batch_size,
    }
    if wanted.kind == "split":
        return given | {"validation_split": 0.3}
    if wanted.kind == "dataset":
        dataset = tf.data.Dataset.from_tensor_slices(_as_tuples(arrays[:2])).batch(6)
        return given | {"validation_data": dataset}
    return given | {"validation_data": arrays[: 2 if wanted.kind == "arrays" else 3]}


def fit_arguments(program, scene, callbacks):
    """Return the positional arguments and the keywords."""
    data, first = program.data, program.initial_epoch
    given = _table(program) if isinstance(data, Table) else _pipeline(program, scene)
    if scene.setters:
        steer = keras.callbacks.LambdaCallback(lambda epoch, _: scene.before_epoch(epoch - first))
        callbacks = [steer, *callbacks]
    given |= _validation(program) | {
        "epochs": first + data.epochs,
        "initial_epoch": first,
        "steps_per_epoch": data.steps_per_epoch,
        "shuffle": data.shuffle,
        "verbose": program.verbose,
        "callbacks": callbacks or None,
        "class_weight": {0: 0.5, 1: 2.0, 2: 1.0} if program.weights == "class" else None,
    }
    positional = [given.pop(name, None) for name in _POSITIONS[: 6 if program.positional else 2]]
    return positional, {name: value for name, value in given.items() if value is not None}
