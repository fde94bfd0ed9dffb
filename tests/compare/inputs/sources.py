"""The sources of tf.data pipelines. Each has one class for each number in `sizes`."""

from pathlib import Path

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

from tests.compare.inputs.facts import Facts
from tests.compare.inputs.rows import CLASS, ids_of, numpy_rows, tensor_row
from tests.compare.records import Record

Dataset = tf.data.Dataset
seeds = st.sampled_from([None, None, 1, 7])


class Memory(Record):
    kind: str
    sizes: tuple

    def facts(self, seeded):
        return Facts(sum(self.sizes), seeded)

    def build(self, scene):
        ids = np.concatenate(ids_of(self.sizes))
        match self.kind:
            case "range":
                return Dataset.range(len(ids)).map(tensor_row)
            case "from_tensors":
                return Dataset.from_tensors(numpy_rows(ids)).unbatch()
            case "from_generator":
                spec = tf.TensorSpec((), tf.int64)
                numbers = Dataset.from_generator(lambda: iter(ids), output_signature=spec)
                return numbers.map(tensor_row)
            case "load":
                Dataset.from_tensor_slices(numpy_rows(ids)).save(path := scene.path("saved"))
                return Dataset.load(path)
        return Dataset.from_tensor_slices(numpy_rows(ids))


class OneBatch(Record):
    """`from_tensors` of a ready batch."""

    rows: int

    def facts(self, seeded):
        return Facts(self.rows, seeded)

    def build(self, scene):
        return Dataset.from_tensors(numpy_rows(np.arange(self.rows)))


class Joined(Record):
    """A dataset for each class, and a way to make one of them."""

    how: str
    sizes: tuple
    seed: int | None = None

    def facts(self, seeded):
        facts = Facts(sum(self.sizes), seeded)
        if self.how == "sample":
            return facts.reordered(self.seed, again=self.seed is None and not seeded)
        return facts

    def build(self, scene):
        parts = [Dataset.from_tensor_slices(numpy_rows(ids)) for ids in ids_of(self.sizes)]
        match self.how:
            case "sample":
                return Dataset.sample_from_datasets(parts, seed=self.seed)
            case "choose":
                turns = Dataset.range(len(parts)).repeat(max(self.sizes))
                return Dataset.choose_from_datasets(parts, turns, stop_on_empty_dataset=False)
            case "interleave":
                sizes = tf.constant(self.sizes, tf.int64)

                def members(number):
                    return Dataset.range(CLASS * number, CLASS * number + sizes[number])

                return Dataset.range(len(parts)).interleave(members, 2, 3).map(tensor_row)
        for part in parts[1:]:
            parts[0] = parts[0].concatenate(part)
        return parts[0]


def _parse_example(record):
    return tf.io.parse_single_example(record, {"id": tf.io.FixedLenFeature((), tf.int64)})["id"]


class Files(Record):
    """A file for each class. A `damaged` file has lines that do not parse."""

    format: str
    sizes: tuple
    reading: str = "in turn"
    listing: str = "names"
    seed: int | None = None
    damaged: bool = False

    def facts(self, seeded):
        facts = Facts(sum(self.sizes), seeded, costly=True)
        if self.listing in ("list_files", "shuffled names"):
            facts = facts.reordered(self.seed, again=True)
        if self.reading == "sloppy interleave":
            return facts.but(known=False, steady=False)
        return facts

    def _write(self, path, ids):
        if self.format != "tfrecord":
            lines = ("bad" if self.damaged and one % 7 == 3 else str(one) for one in ids)
            Path(path).write_text("".join(f"{line}\n" for line in lines))
            return
        with tf.io.TFRecordWriter(path) as writer:
            for one in ids:
                example = tf.train.Example()
                if not (self.damaged and one % 7 == 3):
                    example.features.feature["id"].int64_list.value.append(one)
                writer.write(example.SerializeToString())

    def _open(self, names, **options):
        if self.format == "csv":
            return tf.data.experimental.CsvDataset(names, [tf.int64])
        reader = tf.data.TextLineDataset if self.format == "text" else tf.data.TFRecordDataset
        return reader(names, **options)

    def _parse(self, record):
        if self.format == "text":
            return tensor_row(tf.strings.to_number(record, tf.int64))
        return tensor_row(record if self.format == "csv" else _parse_example(record))

    def _names(self, paths):
        if self.listing.endswith("list_files"):
            return Dataset.list_files(paths, self.listing == "list_files", self.seed)
        names = Dataset.from_tensor_slices(paths)
        return names if self.listing == "names" else names.shuffle(len(paths), self.seed)

    def _records(self, paths):
        if self.reading == "in turn" and self.listing == "names":
            return self._open(paths)
        names = self._names(paths)
        match self.reading:
            case "interleave":
                return names.interleave(self._open, 2, 2)
            case "parallel interleave" | "sloppy interleave":
                exact = self.reading == "parallel interleave"
                return names.interleave(self._open, 3, num_parallel_calls=2, deterministic=exact)
            case "num_parallel_reads" if self.format != "csv":
                return self._open(names, num_parallel_reads=2)
        return names.flat_map(self._open)

    def build(self, scene):
        paths = [str(scene.folder / f"{n:02}.{self.format}") for n in range(len(self.sizes))]
        for path, ids in zip(paths, ids_of(self.sizes), strict=True):
            self._write(path, ids)
        rows = self._records(paths).map(self._parse)
        return rows.ignore_errors() if self.damaged else rows


class_sizes = st.one_of(
    st.lists(st.sampled_from([12, 13, 20, 31, 45]), min_size=2, max_size=3).map(tuple),
    st.builds(lambda size, count: (size,) * count, st.integers(12, 30), st.integers(2, 3)),
    st.tuples(st.integers(24, 70)),
    st.lists(st.integers(2, 5), min_size=12, max_size=26).map(tuple),
)
_READINGS = ["in turn", "in turn", "interleave", "parallel interleave", "num_parallel_reads"]
_files = st.builds(
    Files,
    st.sampled_from(["text", "tfrecord", "csv"]),
    class_sizes,
    st.sampled_from([*_READINGS, "sloppy interleave"]),
    st.sampled_from(["names", "names", "list_files", "sorted list_files", "shuffled names"]),
    seeds,
    st.sampled_from([False, False, False, True]),
)
_memory = st.builds(
    Memory,
    st.sampled_from(["slices"] * 5 + ["range", "range", "from_tensors", "from_generator", "load"]),
    class_sizes,
)
_joined = st.builds(
    Joined,
    st.sampled_from(["concatenate", "choose", "sample", "interleave"]),
    class_sizes.map(lambda sizes: sizes if len(sizes) < 4 else (15, 6, 9, 4)),
    seeds,
)
_one_batch = st.builds(OneBatch, st.integers(1, 9))
sources = st.sampled_from([_memory] * 9 + [_files] * 7 + [_joined] * 3 + [_one_batch]).flatmap(
    lambda kind: kind
)
