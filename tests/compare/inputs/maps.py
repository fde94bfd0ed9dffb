"""The `map` steps of tf.data pipelines. Each works on a row and on a batch alike."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.compare.inputs.rows import DRAW, LEVEL, VALUE, added
from tests.compare.inputs.sources import seeds
from tests.compare.records import Record

_CHEAP = ("arithmetic", "table", "layer", "stateless random")
_COSTLY = ("read_file", "decode", "matmul", "py_function", "numpy_function")


def _function_of_id(kind, scene):
    """Return a function of the ids that gives whole numbers, which no rounding can change."""
    match kind:
        case "table":
            keys = tf.range(5, dtype=tf.int64)
            pairs = tf.lookup.KeyValueTensorInitializer(keys, keys * keys)
            table = tf.lookup.StaticHashTable(pairs, -1)
            return lambda y: table.lookup(y % 7)
        case "layer":
            lookup = keras.layers.IntegerLookup(vocabulary=[3, 1, 4])
            return lambda y: lookup(y % 6)
        case "stateless random":
            return lambda y: tf.gather(
                tf.random.stateless_uniform([8], [1, 2], 0, 9, "int32"), y % 8
            )
        case "read_file":
            Path(path := scene.path("number")).write_text("3")
            return lambda y: y % tf.strings.to_number(tf.io.read_file(path), tf.int64)
        case "decode":
            image = tf.io.encode_png(np.arange(4, dtype="uint8").reshape(4, 1, 1))
            return lambda y: tf.gather(tf.cast(tf.io.decode_png(image), "int32")[:, 0, 0], y % 4)
        case "matmul":
            weights = np.ones((16, 16), "float32")
            return lambda y: (tf.one_hot([y % 20], 16) @ weights)[0, ..., 0]
        case "py_function" | "numpy_function":
            call = getattr(tf, kind)
            return lambda y: tf.ensure_shape(call(lambda n: n % 11, [y], tf.int64), y.shape)
    return lambda y: y % 5


class Map(Record):
    kind: str
    parallel: int | None = None
    deterministic: bool | None = None

    def after(self, facts):
        facts = facts.but(costly=facts.costly or self.kind in _COSTLY)
        sloppy = self.parallel and self.deterministic is False
        return facts.but(known=False, steady=False) if sloppy else facts

    def apply(self, dataset, scene):
        function = _function_of_id(self.kind, scene)

        def change(x, y):
            return added(x, VALUE, function(y)), y

        return dataset.map(change, self.parallel, self.parallel and self.deterministic)


class RandomMap(Record):
    """Augmentation. A `costly` one multiplies matrices too."""

    by: str
    seed: int | None = None
    costly: bool = False
    parallel: int | None = None

    def after(self, facts):
        known = (facts.seeded or self.seed is not None) and not self.parallel
        return facts.but(draws=True, known_draws=known, costly=facts.costly or self.costly)

    def _sampler(self):
        if self.by == "layer":
            noise = keras.layers.GaussianNoise(1.0, seed=self.seed)
            return lambda y: noise(tf.zeros_like(y, tf.float32), training=True)
        if self.by == "generator":
            state = np.random.randint(2**31) if self.seed is None else self.seed
            generator = tf.random.Generator.from_seed(state)
            return lambda y: generator.uniform(tf.shape(y))
        return lambda y: tf.random.uniform(tf.shape(y), seed=self.seed)

    def apply(self, dataset, scene):
        sample = self._sampler()
        work = _function_of_id("matmul" if self.costly else "arithmetic", scene)

        def augment(x, y):
            return added(added(x, VALUE, work(y)), DRAW, sample(y)), y

        # Keras's layers race for their seed when they are called in parallel.
        return dataset.map(augment, None if self.by == "layer" else self.parallel)


class SteeredMap(Record):
    """Reads something that the user changes between epochs."""

    through: str = "variable"
    costly: bool = False

    def after(self, facts):
        return facts.but(levels=True, costly=facts.costly or self.costly)

    def apply(self, dataset, scene):
        variable, box = tf.Variable(0.0), [0]
        scene.setters += [variable.assign, box.append]
        work = _function_of_id("decode" if self.costly else "arithmetic", scene)
        in_python = self.through == "python"

        def level():
            if in_python:
                return tf.reshape(tf.numpy_function(lambda: np.int64(box[-1]), [], tf.int64), ())
            return variable

        def steer(x, y):
            return added(added(x, VALUE, work(y)), LEVEL, level()), y

        return dataset.map(steer)


class FailingMap(Record):
    """Fails on some ids. `ignore_errors` follows, at once or after another map."""

    every: int
    then: Map | None = None

    def after(self, facts):
        facts = facts.filtered(facts.rows * (self.every - 1) // self.every)
        return self.then.after(facts) if self.then else facts

    def apply(self, dataset, scene):
        every = self.every

        def check(x, y):
            sound = tf.cast(tf.reshape(y, [-1])[0] % every != 1, tf.float32)
            return tf.debugging.check_numerics(x / sound, "damaged"), y

        dataset = dataset.map(check)
        return (self.then.apply(dataset, scene) if self.then else dataset).ignore_errors()


_parallel = st.sampled_from([None, None, None, 2, tf.data.AUTOTUNE])
plain_maps = st.builds(
    Map, st.sampled_from(_CHEAP + _COSTLY), _parallel, st.sampled_from([None] * 4 + [True, False])
)
random_maps = st.builds(
    RandomMap,
    st.sampled_from(["tf.random", "tf.random", "layer", "generator"]),
    seeds,
    st.booleans(),
    _parallel,
)
steered_maps = st.builds(
    SteeredMap, st.sampled_from(["variable", "variable", "python"]), st.booleans()
)
failing_maps = st.builds(FailingMap, st.integers(3, 8), st.none() | plain_maps)
