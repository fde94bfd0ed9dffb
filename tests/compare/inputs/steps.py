"""The steps of tf.data pipelines other than `map`. `after` says what each leaves certain."""

import tensorflow as tf

from tests.compare.inputs.rows import CLASS, PLACE, added
from tests.compare.records import Record

Dataset = tf.data.Dataset
WHOLE = 500  # A shuffle buffer that holds any finite pass.


class Shuffle(Record):
    buffer: int
    seed: int | None = None
    again: bool = True

    def after(self, facts):
        return facts.reordered(self.seed, self.again).but(
            mixed=self.buffer == WHOLE and not facts.endless,
            reshuffled=self.again,
        )

    def apply(self, dataset, scene):
        return dataset.shuffle(self.buffer, self.seed, self.again)


class Repeat(Record):
    times: int | None = None

    def after(self, facts):
        return facts.multiplied(self.times).but(mixed=False)

    def apply(self, dataset, scene):
        return dataset.repeat(self.times)


class Cut(Record):
    how: str
    count: int

    def after(self, facts):
        rows = {"take": self.count, "skip": facts.rows - self.count}
        cut = facts.cut(rows.get(self.how, facts.rows // self.count))
        return cut.but(endless=facts.endless and self.how != "take")

    def apply(self, dataset, scene):
        if self.how == "shard":
            return dataset.shard(self.count, 1)
        return getattr(dataset, self.how)(self.count)


class Filter(Record):
    every: int

    def after(self, facts):
        return facts.filtered(facts.rows * (self.every - 1) // self.every)

    def apply(self, dataset, scene):
        every = self.every
        return dataset.filter(lambda x, y: y % every != 2)


class Number(Record):
    """Writes each element's position into it."""

    by: str

    def after(self, facts):
        return facts

    def apply(self, dataset, scene):
        def numbered(place, row):
            return added(row[0], PLACE, place), row[1]

        if self.by == "scan":
            return dataset.scan(0, lambda place, row: (place + 1, numbered(place, row)))
        if self.by == "zip":
            return Dataset.zip(Dataset.range(10**6), dataset).map(numbered)
        return dataset.enumerate().map(numbered)


class Regroup(Record):
    """Groups rows and takes the groups apart again."""

    by: str
    size: int

    def after(self, facts):
        if self.by == "echo":
            return facts.multiplied(2).but(mixed=False, loops=facts.loops)
        return facts

    def apply(self, dataset, scene):
        if self.by == "window":
            return dataset.window(self.size).flat_map(lambda x, y: Dataset.zip(x, y))
        if self.by == "echo":
            return dataset.flat_map(lambda *row: Dataset.from_tensors(row).repeat(2))
        return dataset.batch(self.size).unbatch()


class TwoViews(Record):
    """Uses one dataset twice."""

    joined_by: str

    def after(self, facts):
        racing = facts.but(known_draws=facts.known_draws and not facts.draws)
        return racing if self.joined_by == "zip" else racing.multiplied(2).but(mixed=False)

    def apply(self, dataset, scene):
        if self.joined_by == "concatenate":
            return dataset.concatenate(dataset)
        features = dataset.map(lambda x, y: x)
        labels = dataset.map(lambda x, y: y)
        return Dataset.zip(features, labels)


class Split(Record):
    """Holds out about a quarter of the rows."""

    by: str
    count: int

    def after(self, facts):
        return facts.cut(facts.rows * 2 // 3).but(split=True)

    def apply(self, dataset, scene):
        if self.by == "take":
            scene.held_out = dataset.take(self.count).batch(8)
            return dataset.skip(self.count)
        if self.by == "random":  # Without a seed, TensorFlow itself would leak.
            marked = Dataset.zip(Dataset.random(seed=self.count), dataset)
        else:
            marked = dataset.enumerate()

        def side(held):
            kept = marked.filter(lambda mark, row: tf.equal(mark % 4 == 0, held))
            return kept.map(lambda mark, row: row)

        scene.held_out = side(True).batch(8)
        return side(False)


class Cache(Record):
    where: str = "memory"

    def after(self, facts):
        # Whether a pass fills the cache can depend on how far TensorFlow has read ahead.
        return facts.but(
            cached=True,
            known=facts.known and facts.steady,
            known_draws=facts.known_draws and not facts.draws,
            known_levels=facts.known_levels and not facts.levels,
            copied_draws=facts.draws,
        )

    def apply(self, dataset, scene):
        if self.where == "memory":
            return dataset.cache()
        (scene.folder / "cache").mkdir()
        return dataset.cache(str(scene.folder / "cache" / "rows"))


class Tune(Record):
    """A step that changes only the speed."""

    how: str

    def after(self, facts):
        return facts

    def apply(self, dataset, scene):
        if self.how.startswith("prefetch"):
            return dataset.prefetch(2 if self.how == "prefetch" else tf.data.AUTOTUNE)
        options = tf.data.Options()
        if self.how == "threads":
            options.threading.private_threadpool_size = 2
        elif self.how == "unoptimized":
            options.experimental_optimization.apply_default_optimizations = False
        else:
            policy = tf.data.experimental.AutoShardPolicy.DATA
            options.experimental_distribute.auto_shard_policy = policy
        return dataset.with_options(options)


def _lengthened(x, y):
    return tf.concat([x, tf.ones([y % 4])], 0), y


class Batch(Record):
    size: int
    by: str = "batch"
    drop_remainder: bool = False

    def after(self, facts):
        if self.by in ("group_by_window", "bucket"):
            facts = facts.but(sized=False, mixed=False)
        return facts.cut(facts.rows) if self.drop_remainder else facts

    def apply(self, dataset, scene):
        size, drop = self.size, self.drop_remainder
        match self.by:
            case "padded_batch":
                return dataset.map(_lengthened).padded_batch(size, drop_remainder=drop)
            case "bucket":
                return dataset.map(_lengthened).bucket_by_sequence_length(
                    lambda x, y: tf.shape(x)[0], [7], [size, size + 1], drop_remainder=drop
                )
            case "group_by_window":
                return dataset.group_by_window(
                    lambda x, y: (y // CLASS + y) % 2,
                    lambda key, rows: rows.batch(size, drop),
                    window_size=size,
                )
            case "rebatch":
                return dataset.batch(size + 3).rebatch(size, drop)
            case "window":
                windows = dataset.window(size, drop_remainder=drop)
                return windows.flat_map(lambda x, y: Dataset.zip(x, y).batch(size))
            case "parallel":
                return dataset.batch(size, drop, num_parallel_calls=2)
        return dataset.batch(size, drop)
