"""Batches that Python code makes: by a PyDataset, by a generator, or by cutting arrays."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dtf_lab.common import pickling
from dtf_lab.common.errors import ArgumentError, DataError
from dtf_lab.data import nesting
from dtf_lab.data.blocks import Tensors
from dtf_lab.networks.pipelines import data_internals
from dtf_lab.networks.pipelines.base import BatchStream, Pipeline, encoding_of

_SAMPLES = 2  # Keras takes the shapes from so many batches. One more would use up random numbers.


def _arrays(batch: Any) -> dict[str, Any]:
    """Return a batch's arrays by name. As in Keras, a list is a structure and not an array."""
    arrays = {name: np.asarray(leaf) for name, leaf in nesting.named(batch).items()}
    floatx = keras.config.floatx()
    return {name: a.astype(floatx) if a.dtype.kind == "f" else a for name, a in arrays.items()}


def _spec(arrays: list[Any]) -> Any:
    sizes = (set(axis) for axis in zip(*(array.shape[1:] for array in arrays), strict=True))
    row_shape = [axis.pop() if len(axis) == 1 else None for axis in sizes]
    shape = [None, *row_shape] if arrays[0].ndim else []
    return tf.TensorSpec(shape, tf.string if arrays[0].dtype.kind in "OSU" else arrays[0].dtype)


class PythonPipeline(Pipeline):
    """`arguments` are those of Keras's `fit` that say what the data is, such as `x`."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments, data = arguments, arguments["x"]
        try:
            self._adapter = data_internals.data_adapter(**arguments)
        except ValueError as error:
            raise ArgumentError(str(error)) from error
        count, is_indexed = self._adapter.num_batches, isinstance(data, keras.utils.PyDataset)
        if count == 0:
            raise DataError("The dataset has no batches.")
        self.batches, self.endless = count or 0, is_indexed and count is None
        if is_indexed:
            samples = [_arrays(data[index]) for index in range(min(count or _SAMPLES, _SAMPLES))]
        else:
            samples = [
                *map(_arrays, itertools.islice(self._adapter.get_numpy_iterator(), _SAMPLES))
            ]
        self.encoding = encoding_of({n: _spec([one[n] for one in samples]) for n in samples[0]})
        self.batch_rows = len(nesting.first(samples[0]))

    def __getstate__(self) -> dict[str, Any]:
        if inspect.isgenerator(self._arguments["x"]):
            raise ArgumentError(
                "A running generator can be read only once and only here, so it cannot feed a "
                "search or a detached fit. Use tf.data.Dataset.from_generator or a PyDataset."
            )
        return vars(self) | {"_adapter": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _adapter=data_internals.data_adapter(**state["_arguments"]))

    def twin(self) -> PythonPipeline:
        """A PyDataset is copied, since its hooks may change it."""
        if isinstance(self._arguments["x"], keras.utils.PyDataset):
            return pickling.unpack(pickling.pack(self))
        (twin := object.__new__(PythonPipeline)).__setstate__(self.__getstate__())
        return twin

    def _batches(self) -> Iterator[Tensors]:
        columns = [(field.columns[0], field.place()) for field in self.encoding.fields]
        for arrays in map(_arrays, self._adapter.get_numpy_iterator()):
            # They are copied, since a generator may fill the same arrays again for its next batch.
            yield [np.array(one.encode(arrays[str(one.name)], place)) for one, place in columns]

    def open_stream(self, steps: int | None, defers: bool) -> BatchStream:
        threads = getattr(self._adapter, "enqueuer", None)
        return BatchStream(
            self._adapter, self._batches, steps, close=threads.stop if threads else lambda: None
        )
