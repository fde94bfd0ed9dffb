"""The inputs that are Python objects: PyDatasets, running generators and arrays."""

import itertools
import threading

import keras
import numpy as np
from hypothesis import strategies as st

from tests.compare.inputs.facts import Facts
from tests.compare.inputs.rows import DRAW, LEVEL, VALUE, ids_of, numpy_rows
from tests.compare.inputs.sources import class_sizes
from tests.compare.records import Record


def _finished(x, y, finish):
    return finish(x, y, np) if finish else (x, y)


class _Batches(keras.utils.PyDataset):
    def __init__(self, spec, finish):
        super().__init__(workers=spec.workers)
        self.spec, self.finish = spec, finish
        self.ids = np.concatenate(ids_of(spec.sizes))
        self.level = self.page = 0
        self.random = np.random.default_rng(None if spec.random == "unseeded" else 3)
        self.lock = threading.Lock() if spec.locked else None

    @property
    def num_batches(self):
        return None if self.spec.endless else -(-len(self.ids) // self.spec.batch)

    def __getitem__(self, index):
        size = self.spec.batch
        start = index % -(-len(self.ids) // size) * size
        x, y = numpy_rows(self.ids[start : start + size])
        x[:, LEVEL], x[:, VALUE] = self.level, self.page
        if self.spec.random:
            x[:, DRAW] = (np.random if self.spec.random == "global" else self.random).random(len(y))
        return _finished(x, y, self.finish)


class _HookedBatches(_Batches):
    def __init__(self, spec, finish, calls):
        super().__init__(spec, finish)
        self.calls, self.order = calls, np.random.default_rng(5)

    def _hook(self, moment):
        self.calls.append(moment)
        if self.spec.hook == f"page at {moment}":
            self.page += 1
        if self.spec.hook == f"shuffle at {moment}":
            self.order.shuffle(self.ids)

    def on_epoch_begin(self):
        self._hook("begin")

    def on_epoch_end(self):
        self._hook("end")


class PyData(Record):
    sizes: tuple
    batch: int
    random: str | None = None
    hook: str | None = None
    steered: bool = False
    workers: int = 1
    endless: bool = False
    locked: bool = False  # It holds a lock, as ImageDataGenerator's iterators do.

    def facts(self, seeded):
        known = self.random == "seeded" or (self.random == "global" and seeded)
        return Facts(
            sum(self.sizes),
            seeded,
            endless=self.endless,
            draws=bool(self.random),
            known_draws=not self.random or (known and self.workers == 1),
            levels=self.steered,
        )

    def build(self, scene, finish):
        data = _HookedBatches(self, finish, scene.hooks) if self.hook else _Batches(self, finish)
        if self.steered:
            scene.setters.append(lambda level: setattr(data, "level", level))
        return data


class Generator(Record):
    sizes: tuple
    batch: int
    endless: bool = False
    random: bool = False

    def facts(self, seeded):
        return Facts(sum(self.sizes), seeded, endless=self.endless, draws=self.random)

    def build(self, scene, finish):
        ids, random = np.concatenate(ids_of(self.sizes)), np.random.default_rng(2)
        starts = range(0, len(ids), self.batch)
        for count, start in enumerate(itertools.cycle(starts) if self.endless else starts):
            x, y = numpy_rows(ids[start : start + self.batch])
            x[:, VALUE], x[:, DRAW] = count, self.random * random.random(len(y))
            yield _finished(x, y, finish)


class Arrays(Record):
    sizes: tuple
    dtype: str = "float32"

    def facts(self, seeded):
        return Facts(sum(self.sizes), seeded)

    def build(self, scene, finish):
        x, y = numpy_rows(np.concatenate(ids_of(self.sizes)))
        return _finished(x.astype(self.dtype), y, finish)


_HOOKS = ["page at begin", "page at end", "shuffle at begin", "shuffle at end"]
_rarely = st.sampled_from([False, False, False, True])


@st.composite
def py_datasets(draw, in_steps):
    """Keras reads ahead across the end of an epoch of steps, so no hook may change data there."""
    return PyData(
        draw(class_sizes),
        draw(st.integers(2, 9)),
        draw(st.sampled_from([None, None, "seeded", "unseeded", "global"])),
        draw(st.sampled_from([None, "count"] if in_steps else [None, None, *_HOOKS])),
        draw(st.booleans()),
        1 if in_steps else draw(st.sampled_from([1, 1, 1, 2, 3])),
        in_steps and draw(st.booleans()),
        draw(_rarely),
    )


def generators(in_steps):
    return st.builds(Generator, class_sizes, st.integers(2, 9), st.just(in_steps), st.booleans())


arrays = st.builds(
    Arrays,
    st.lists(st.integers(10, 70), min_size=1, max_size=3).map(tuple),
    st.sampled_from(["float32", "float64"]),
)
