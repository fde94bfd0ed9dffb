"""Generated models, and arrays that suit them."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from hypothesis import strategies as st
from keras import layers

from tests.compare.programs import own_code
from tests.compare.programs.heads import TIMES, heads
from tests.compare.programs.optimizers import Optimizer, optimizers
from tests.compare.records import Record

UNITS = 4
STATEFUL_BATCH = 4
PENALTIES = {"regularized", "activity", "add_loss"}
_NAMES = ("out", "aux")  # Not in sorted order, which is how Keras flattens a dict.
_STEMS = {
    "dense": lambda: [layers.Dense(UNITS, "tanh")],
    "embedding": lambda: [
        layers.Embedding(30, UNITS, mask_zero=True),
        layers.GlobalAveragePooling1D(),
    ],
    "masked rnn": lambda: [
        layers.Embedding(30, 2, mask_zero=True),
        layers.SimpleRNN(UNITS, unroll=True),
    ],
    "rnn": lambda: [layers.GRU(UNITS, unroll=True)],
    "stateful": lambda: [layers.SimpleRNN(UNITS, stateful=True, unroll=True)],
    "convolution": lambda: [layers.Conv1D(UNITS, TIMES, activation="tanh"), layers.Flatten()],
}
_MIDDLES = {
    "dense": lambda knob: layers.Dense(UNITS, "tanh"),
    "regularized": lambda knob: layers.Dense(UNITS, "tanh", kernel_regularizer="l2"),
    "activity": lambda knob: layers.Dense(UNITS, "tanh", activity_regularizer="l2"),
    "constrained": lambda knob: layers.Dense(UNITS, kernel_constraint="unit_norm"),
    "frozen": lambda knob: layers.Dense(UNITS, "tanh", trainable=False),
    "base": lambda knob: keras.Sequential([keras.Input((UNITS,)), layers.Dense(UNITS, "tanh")]),
    "shared": lambda knob: own_code.Twice(layers.Dense(UNITS, "tanh")),
    "add_loss": lambda knob: own_code.Penalized(),
    "batch norm": lambda knob: layers.BatchNormalization(momentum=0.8, epsilon=0.1),
    "dropout": lambda knob: layers.Dropout(0.3),
    "monte carlo": lambda knob: own_code.MonteCarloDropout(0.3),
    "variable": lambda knob: layers.Lambda(lambda x: x * knob, output_shape=(UNITS,)),
}


def _pack(form, values, names):
    if form == "dict":
        return dict(zip(names, values, strict=False))
    return values[0] if len(values) == 1 else {"list": list, "tuple": tuple}[form](values)


def _forward(x, stack, side, outputs, form):
    x, extra = (x["main"], x["extra"]) if isinstance(x, dict) else x if side else (x, None)
    for layer in stack:
        x = layer(x)
    x = x + side(extra) if side else x
    return _pack(form, [layer(x) for layer in outputs], _NAMES)


class Subclassed(keras.Model):
    def __init__(self, stack, side, outputs, form):
        super().__init__()
        self.stack, self.side, self.heads, self.form = stack, side, outputs, form

    def call(self, x):
        return _forward(x, self.stack, self.side, self.heads, self.form)


class Network(Record):
    style: str
    stem: str
    heads: tuple
    middle: tuple = ()
    inputs: str | None = None  # How two inputs are packed.
    outputs: str = "list"
    built: bool = True
    step: str | None = None
    loss_weights: bool = False
    optimizer: Optimizer = Optimizer()
    steps_per_execution: int = 1
    mirrored: bool = False

    def arrays(self, rows, seed):
        """Return inputs, labels and sample weights."""
        random = np.random.default_rng(seed)
        if self.stem in ("embedding", "masked rnn"):
            x = random.integers(1, 30, (rows, TIMES)).astype("int32")
            x[np.arange(TIMES) > random.integers(0, TIMES, (rows, 1))] = 0
        else:
            shape = (rows, 3) if self.stem == "dense" else (rows, TIMES, 2)
            x = random.normal(size=shape).astype("float32")
        if self.inputs:
            extra = random.normal(size=(rows, 2)).astype("float32")
            x = _pack(self.inputs, [x, extra], ("main", "extra"))
        y = _pack(self.outputs, [head.labels(rows, random) for head in self.heads], _NAMES)
        weights = (random.integers(0, 5, rows) / 2).astype("float32")
        return x, y, keras.tree.map_structure(lambda _: weights, y)

    def _assemble(self, knob):
        stack = [*_STEMS[self.stem](), *(_MIDDLES[name](knob) for name in self.middle)]
        side = layers.Dense(UNITS) if self.inputs else None
        outputs = [head.layer(name) for head, name in zip(self.heads, _NAMES, strict=False)]
        batch = STATEFUL_BATCH if self.stem == "stateful" else None
        sample = self.arrays(STATEFUL_BATCH, 0)[0]

        def placeholder(array, name=None):
            return keras.Input(array.shape[1:], batch, array.dtype.name, name=name)

        def with_step(base):
            return type("Own", (own_code.STEPS[self.step], base), {}) if self.step else base

        if self.style == "sequential":
            first = [placeholder(sample)] if self.built else []
            return with_step(keras.Sequential)([*first, *stack, *outputs])
        if self.style == "functional":
            if self.inputs == "dict":
                x = {name: placeholder(array, name) for name, array in sample.items()}
            else:
                x = keras.tree.map_structure(placeholder, sample)
            return with_step(keras.Model)(x, _forward(x, stack, side, outputs, self.outputs))
        holder = tuple if self.style == "subclassed with a tuple" else list
        return with_step(Subclassed)(holder(stack), side, outputs, self.outputs)

    def compile(self, model):
        def each(function):
            return _pack(self.outputs, [function(head) for head in self.heads], _NAMES)

        def metrics(weighted):
            wanted = any(head.made_metrics(weighted) for head in self.heads)
            return each(lambda head: head.made_metrics(weighted)) if wanted else None

        model.compile(
            self.optimizer.build(),
            each(lambda head: head.loss()),
            _pack(self.outputs, [0.5, 2.0], _NAMES) if self.loss_weights else None,
            metrics(False),
            metrics(True),
            steps_per_execution=self.steps_per_execution,
        )

    def build(self):
        """Return the compiled model, and the variable that its "variable" layer reads."""
        keras.utils.set_random_seed(3)
        knob, strategy = tf.Variable(1.0, trainable=False), None
        if self.mirrored:
            strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
        with strategy.scope() if strategy else contextlib.nullcontext():
            model = self._assemble(knob)
            if hasattr(model, "prepare"):
                model.prepare()
            if self.built and self.style.startswith("subclassed"):
                model(self.arrays(STATEFUL_BATCH, 0)[0])
            self.compile(model)
        return model, knob


def one_in(count):
    return st.sampled_from([False] * (count - 1) + [True])


@st.composite
def networks(draw, on_arrays):
    styles = ["sequential", "functional"] * 2 + ["subclassed", "subclassed with a tuple"]
    style = draw(st.sampled_from(styles))
    stems = ["dense"] * 4 + [stem for stem in _STEMS if on_arrays or stem != "stateful"]
    stem, branches = draw(st.sampled_from(stems)), style != "sequential"
    several = branches and draw(st.booleans())
    chosen = draw(heads(several))
    middle = tuple(draw(st.lists(st.sampled_from(list(_MIDDLES)), max_size=3, unique=True)))
    if chosen[0].reduction is None:  # Keras cannot add a penalty to a loss for each row.
        middle = tuple(name for name in middle if name not in PENALTIES)
    step = draw(st.sampled_from([None] * 7 + list(own_code.STEPS)))
    optimizer = draw(optimizers)
    if step == "two optimizers" and (optimizer.wrapper == "multi" or not chosen[-1].trained):
        step = None  # Keras fails where an optimizer gets none of its gradients.
    return Network(
        style,
        stem,
        chosen,
        middle,
        draw(st.sampled_from([None, None, "list", "tuple", "dict"])) if branches else None,
        draw(st.sampled_from(["list", "list", "dict"])) if several else "list",
        style == "functional" or stem == "stateful" or not draw(one_in(3)),
        step,
        several and draw(st.booleans()),
        optimizer,
        draw(st.sampled_from([1] * 6 + [2, 3])),
        on_arrays and stem != "stateful" and draw(one_in(15)),
    )
