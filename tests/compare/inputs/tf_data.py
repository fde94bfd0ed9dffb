"""Composes tf.data pipelines, step by step, from the steps that make sense at each point."""

import tensorflow as tf
from hypothesis import strategies as st

from tests.compare.inputs import maps
from tests.compare.inputs.sources import OneBatch, seeds, sources
from tests.compare.inputs.steps import (
    WHOLE,
    Batch,
    Cache,
    Cut,
    Filter,
    Number,
    Regroup,
    Repeat,
    Shuffle,
    Split,
    Tune,
    TwoViews,
)
from tests.compare.records import Record


def _after(step, facts, batched):
    after = step.after(facts)
    if batched and isinstance(step, Shuffle):
        return after.but(mixed=facts.mixed, reshuffled=facts.reshuffled, sized=False)
    if batched and isinstance(step, maps.FailingMap):  # A batch's first row decides its fate.
        return after.cut(after.rows).but(sized=False)
    if batched and isinstance(step, maps.Map) and step.deterministic is False:
        return after.but(sized=False)
    return after


class TfData(Record):
    source: Record
    steps: tuple = ()

    def facts(self, seeded):
        facts, batched = self.source.facts(seeded), isinstance(self.source, OneBatch)
        for step in self.steps:
            facts = _after(step, facts, batched)
            batched = batched or isinstance(step, Batch)
        return facts

    def build(self, scene, finish):
        dataset = self.source.build(scene)
        for step in self.steps:
            dataset = step.apply(dataset, scene)
        return dataset.map(lambda x, y: finish(x, y, tf)) if finish else dataset


def _kinds(record, *names):
    return st.builds(record, st.sampled_from(names))


def _anywhere(facts):
    """Return the steps that suit rows and batches alike, each with its weight."""
    again = st.sampled_from([True, True, False])
    buffers = st.sampled_from([3, 16] if facts.endless else [WHOLE, WHOLE, WHOLE, 3, 16])
    finite = not facts.endless
    return [
        (6, maps.plain_maps),
        (3 * (not facts.draws), maps.random_maps),
        (2 * (not facts.levels), maps.steered_maps),
        (4, st.builds(Shuffle, buffers, seeds, again)),
        (3 * (finite and facts.rows < 130), _kinds(Repeat, None, None, 2, 3)),
        (1, _kinds(Number, "enumerate", "scan", "zip")),
        (2 * (finite and not facts.cached), _kinds(Cache, "memory", "file")),
        (2, _kinds(Tune, "prefetch", "prefetch auto", "threads", "unoptimized", "shard policy")),
    ]


def _using_twice(facts):
    """Return the steps that need every pass to have the same order."""
    reusable = facts.steady and not facts.cached
    splits = reusable and facts.rows >= 20 and facts.copies == 1 and not facts.split
    ways = st.sampled_from(["take", "enumerate", "random"])
    joins = ["zip"] if facts.endless or facts.rows > 130 else ["zip", "zip", "concatenate"]
    return [
        (2 * reusable, _kinds(TwoViews, *joins)),
        (2 * splits, st.builds(Split, ways, st.just(facts.rows // 4))),
    ]


def _for_rows(facts):
    many = facts.rows >= 20
    return [
        *_anywhere(facts),
        *_using_twice(facts),
        (many, st.builds(Cut, st.just("take"), st.integers(14, max(facts.rows, 14)))),
        (many, st.builds(Cut, st.sampled_from(["skip", "shard"]), st.integers(2, 3))),
        (many, st.builds(Filter, st.integers(3, 5))),
        (2 * many, maps.failing_maps),
        (1, st.builds(Regroup, st.sampled_from(["window", "unbatch"]), st.integers(2, 7))),
        (facts.rows < 60, st.just(Regroup("echo", 2))),
    ]


def _for_batches(facts):
    many = facts.rows >= 40 and not facts.endless
    cuts = st.builds(Cut, st.sampled_from(["take", "skip", "shard"]), st.integers(2, 3))
    return [*_anywhere(facts), (2 * many, cuts), (many, maps.failing_maps)]


_WAYS_TO_BATCH = ["padded_batch", "bucket", "group_by_window", "rebatch", "window", "parallel"]
_batches = st.builds(
    Batch,
    st.sampled_from([4, 1, 2, 5, 6, 7, 8, 8]),
    st.sampled_from(["batch"] * 9 + _WAYS_TO_BATCH),
    st.sampled_from([False, False, False, True]),
)


@st.composite
def tf_data(draw, seeded):
    pipeline = TfData(draw(sources))

    def extended(step):
        return TfData(pipeline.source, (*pipeline.steps, draw(step)))

    def one_of(choices):
        weighted = choices(pipeline.facts(seeded))
        return draw(st.sampled_from([step for weight, step in weighted for _ in range(weight)]))

    if isinstance(pipeline.source, OneBatch):
        pipeline = extended(_kinds(Repeat, None, 7))
    else:
        if draw(st.sampled_from([False, False, True])):  # Most programs begin with a shuffle.
            pipeline = extended(st.builds(Shuffle, st.just(WHOLE), seeds, st.booleans()))
            if pipeline.facts(seeded).steady:  # A fixed order is there to be used twice.
                pipeline = extended(one_of(_using_twice))
        for _ in range(draw(st.sampled_from([0, 0, 1, 1, 2, 2, 3, 4]))):
            pipeline = extended(one_of(_for_rows))
        pipeline = extended(_batches)
    for _ in range(draw(st.sampled_from([0, 0, 1, 1, 2]))):
        pipeline = extended(one_of(_for_batches))
    return pipeline
