"""An input together with the way in which a fit reads it."""

import contextlib
import random
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.compare.inputs import python
from tests.compare.inputs.rows import Scene
from tests.compare.inputs.tf_data import tf_data
from tests.compare.records import Record


class Reading(Record):
    input: Record
    epochs: int = 1
    steps_per_epoch: int | None = None
    shuffle: bool = True
    seeded: bool = False

    @property
    def facts(self):
        facts = self.input.facts(self.seeded)
        if isinstance(self.input, python.Arrays) and self.shuffle:
            facts = facts.but(known=False, steady=False, mixed=True, reshuffled=True)
        if self.steps_per_epoch:  # What was read ahead has the level of an earlier epoch.
            facts = facts.but(known_levels=not facts.levels, complete=False, whole_passes=False)
        # A costly map may draw its numbers on the workers.
        return facts.but(known_draws=not facts.draws) if facts.costly else facts


@contextlib.contextmanager
def fresh_scene(seeded):
    """Set the global seeds as at the start of a program, and give it a folder."""
    if seeded:
        keras.utils.set_random_seed(11)
    else:
        forget_seeds()
    try:
        with tempfile.TemporaryDirectory(prefix="dtf-compare-", ignore_cleanup_errors=True) as path:
            yield Scene(Path(path))
    finally:
        forget_seeds()


def forget_seeds():
    random.seed()
    np.random.seed()
    tf.random.set_seed(None)
    keras.src.backend.common.global_state.set_global_attribute("global_random_seed", None)


@st.composite
def readings(draw, kinds=("tf.data",) * 15 + ("PyDataset",) * 3 + ("generator", "arrays")):
    kind, seeded = draw(st.sampled_from(kinds)), draw(st.sampled_from([False, False, True]))
    in_steps, epochs = draw(st.sampled_from([False, False, False, True])), [2, 2, 2, 1, 3]
    match kind:
        case "tf.data":
            data = draw(tf_data(seeded))
        case "PyDataset":
            data = draw(python.py_datasets(in_steps))
        case "generator":  # Once a generator has ended, Keras replays its first two batches.
            data, epochs = draw(python.generators(in_steps)), epochs if in_steps else [1]
        case _:
            data = draw(python.arrays)
    steps = draw(st.integers(2, 12)) if in_steps or data.facts(seeded).endless else None
    return Reading(data, draw(st.sampled_from(epochs)), steps, draw(st.booleans()), seeded)
