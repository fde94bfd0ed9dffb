"""Compares the batches of a generated input under Keras and under dtf_lab."""

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.compare.batch_laws import LAWS, column, joined
from tests.compare.inputs.readings import Reading, fresh_scene, readings
from tests.compare.inputs.rows import ID, nested
from tests.compare.records import Record
from tests.compare.reference import keras_batches, without_autotuning
from tests.compare.survey import Invalid


class Dealing(Record):
    reading: Reading
    workers: int = 1
    form: str = "pair"

    def build(self, scene):
        form = self.form

        def finish(x, y, library):
            if library is tf:
                return nested(form, x, y, tf.strings.as_string, lambda y: tf.cast(y, "float32"))
            return nested(form, x, y, np.int32, np.float32)

        return self.reading.input.build(scene, None if form == "pair" else finish)

    def options(self, scene):
        names = ("epochs", "steps_per_epoch", "shuffle")
        given = {name: getattr(self.reading, name) for name in names}
        return given | {"before_epoch": scene.before_epoch}


dealings = st.builds(
    Dealing,
    readings(),
    st.sampled_from([2, 2, 3, 3, 1]),
    st.sampled_from(["pair"] * 6 + ["weighted", "dicts", "tuples", "unlabelled"]),
)


def _under_keras(case):
    with fresh_scene(case.reading.seeded) as scene:
        try:
            epochs = keras_batches(without_autotuning(case.build(scene)), **case.options(scene))
        except Exception as error:
            raise Invalid from error
    if not epochs[0]:
        raise Invalid("The input is empty.")
    return epochs, scene.hooks


def _leaks(case, scene, ours, dealt):
    once = case.options(scene) | {"epochs": 1, "steps_per_epoch": None}
    [updates] = dealt(scene.held_out, workers=case.workers, **once)
    held = set(column(map(joined, updates), ID))
    held.update(column(without_autotuning(scene.held_out).as_numpy_iterator(), ID))
    if leaked := held & {row for batches in ours for row in column(batches, ID)}:
        yield f"leak: {len(leaked)} of {len(held)} held-out rows were trained on"


def differences(case, dealt):
    """Yield a sentence for each way in which `dealt` departs from Keras."""
    theirs, hooks = _under_keras(case)
    with fresh_scene(case.reading.seeded) as scene:
        data = without_autotuning(case.build(scene))
        epochs = dealt(data, workers=case.workers, **case.options(scene))
        assert {len(parts) for updates in epochs for parts in updates} <= {case.workers}
        ours = [[joined(parts) for parts in updates] for updates in epochs]
        if scene.held_out is not None:
            yield from _leaks(case, scene, ours, dealt)
    if scene.hooks != hooks:
        yield f"hooks: the dataset got {scene.hooks}, and under Keras {hooks}"
    for law in LAWS:
        yield from law(case.reading.facts, theirs, ours)
