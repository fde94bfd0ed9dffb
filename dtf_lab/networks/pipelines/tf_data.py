"""A `tf.data.Dataset` as a pipeline."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from dtf_lab.common.errors import ArgumentError, type_name
from dtf_lab.data import nesting
from dtf_lab.data.blocks import Tensors
from dtf_lab.networks.pipelines import data_internals, graphs, splitting
from dtf_lab.networks.pipelines.base import BatchStream, Pipeline, encoding_of

_RELEASE_SECONDS = 1.0


class DatasetPipeline(Pipeline):
    """If a detached fit cannot be sent the dataset, it calls the `function` that made it."""

    def __init__(
        self, dataset: Any, function: Callable[[], Any] | None = None, may_be_steered: bool = True
    ) -> None:
        if not isinstance(dataset, tf.data.Dataset):
            raise ArgumentError(
                f"The data function returned {type_name(dataset)}, not a tf.data.Dataset."
            )
        named = nesting.named(dataset.element_spec)
        numbered = tf.nest.pack_sequence_as(dataset.element_spec, list(range(len(named))))
        order = sorted(named, key=nesting.named(numbered).__getitem__)
        self.encoding = encoding_of({name: named[name] for name in order})
        count = int(dataset.cardinality())
        self.batches, self.endless = max(count, 0), count == tf.data.INFINITE_CARDINALITY
        self.batch_rows = self.encoding.batch_rows or graphs.batch_rows(dataset)
        self.has_random_order = True in graphs.unseeded_shuffles(dataset)
        self._function, self._split = function, splitting.split(dataset, may_be_steered)
        self._whole, self.has_costly_maps = splitting.Split(dataset), bool(self._split.maps)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            head = graphs.PackedDataset.of(self._split.head)
        except ArgumentError:
            if self._function is None:
                raise
            return _made_anew, (self._function,)
        facts = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return _unpacked, (head, self._split.maps, facts)

    def open_stream(self, steps: int | None, defers: bool) -> BatchStream:
        dataset, maps = self._split if defers else self._whole
        cancellation = data_internals.CancellationManager()
        return BatchStream(
            data_internals.data_adapter(x=dataset),
            partial(_Pass, dataset, cancellation),
            steps,
            maps,
            cancellation.start_cancel,
        )


def _made_anew(function: Callable[[], Any]) -> DatasetPipeline:
    return DatasetPipeline(function(), function)


def _unpacked(head: graphs.PackedDataset, maps: Any, facts: dict[str, Any]) -> DatasetPipeline:
    pipeline, split = object.__new__(DatasetPipeline), splitting.Split(head.unpacked(), maps)
    vars(pipeline).update(facts, _function=None, _split=split, _whole=split)
    return pipeline


class _Pass:
    """One pass over a dataset, whose end never holds up a thread for long.

    To free an iterator, TensorFlow cancels its autotuning thread and waits for it. That thread
    sometimes misses the signal and sleeps on for up to a minute, which would stall the end of an
    epoch, or whichever later fit happens to collect the garbage.
    """

    def __init__(self, dataset: Any, cancellation: Any) -> None:
        with tf.device("CPU:0"):
            self._held = [data_internals.element_reader(iter(dataset), cancellation)]
        weakref.finalize(self, _release, self._held).atexit = False

    def __iter__(self) -> _Pass:
        return self

    def __next__(self) -> Tensors:
        try:
            return self._held[0]()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None


def _release(held: list[Any]) -> None:
    thread = threading.Thread(target=held.clear, name="dtf-release", daemon=True)
    thread.start()
    thread.join(_RELEASE_SECONDS)  # An unfinished cache file must be gone before the next pass.
