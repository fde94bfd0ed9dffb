"""A pipeline is one stream of batches: the one that Keras would read from the user's object."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.blocks import Tensors
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.spec import Encoding, array_field
from dtf_lab.data.sources.base import Source
from dtf_lab.networks.pipelines import data_internals
from dtf_lab.networks.pipelines.deferred_maps import Stages


class BatchStream:
    """One job's reading of a pipeline. Keras's own iterator cuts it into epochs and calls hooks.

    Args:
        adapter: Keras's data adapter for the user's object.
        open_pass: Begins a pass over the batches.
        steps: The batches in an epoch, or None for a whole pass.
        maps: What is left for the workers to do to each batch.
        close: Interrupts the reading for good. Any thread may call it.
    """

    def __init__(
        self,
        adapter: Any,
        open_pass: Callable[[], Iterator[Tensors]],
        steps: int | None,
        maps: Stages = (),
        close: Callable[[], None] = lambda: None,
    ) -> None:
        self._epochs = data_internals.epoch_iterator(adapter, open_pass, steps)
        self.maps, self.close = maps, close

    def restart(self) -> None:
        """Do what Keras does before a fit and before each validation."""
        self._epochs.reset()

    def epoch(self, steps_per_execution: int = 1) -> Iterator[Tensors | None]:
        """Yield an epoch's batches, and None wherever Keras would call `on_batch_begin`."""
        self._epochs.steps_per_execution = steps_per_execution
        with self._epochs.catch_stop_iteration():
            for batches in data_internals.executions(self._epochs):
                yield None
                yield next(batches)
                yield from itertools.islice(batches, steps_per_execution - 1)

    def skip_epoch(self, steps_per_execution: int, reads: bool) -> None:
        """Pass over an epoch that an earlier process has trained on, with its hooks and seeds."""
        self._epochs.steps_per_execution = steps_per_execution
        if reads:
            for _ in self.epoch(steps_per_execution):
                pass
        else:
            data_internals.skip_epoch(self._epochs)


class Pipeline(Source):
    """A source of ready batches. `batches` per pass and `batch_rows` are 0 where unknown."""

    partitions, repeatable = 1, True
    encoding: Encoding
    batches = batch_rows = 0
    endless = False
    has_costly_maps = False  # Whether `open` can leave some of the work to the workers.
    has_random_order = False  # Whether another process would read it in another order anyway.

    def twin(self) -> Pipeline:
        return self

    def open_stream(self, steps: int | None, defers: bool) -> BatchStream:
        """Begin a reading. With `defers`, costly maps are left to the workers where they can be."""
        raise NotImplementedError


def encoding_of(specs: Mapping[str, Any]) -> Encoding:
    """Return the encoding for a batch's tensor specs, which are keyed by their paths in it."""
    for name, spec in specs.items():
        if type(spec).__name__ != "TensorSpec":
            raise ArgumentError(
                f"In the dataset, {name} is a {type(spec).__name__.removesuffix('Spec')}. Make it "
                "dense, as with padded_batch or to_tensor."
            )
        if not spec.shape.rank:
            known = spec.shape.rank is not None
            raise ArgumentError(
                f"In the dataset, {name} has no batch dimension. Call batch on the dataset."
                if known
                else f"In the dataset, {name} has no known shape. Give it one with tf.ensure_shape."
            )
    rows = {spec.shape[0] for spec in specs.values()}
    columns = (Tensor(n, spec.dtype.name, tuple(spec.shape[1:])) for n, spec in specs.items())
    return Encoding(
        tuple(map(array_field, columns)), batch_rows=rows.pop() if len(rows) == 1 else None
    )
