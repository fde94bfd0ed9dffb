"""The only place where the comparison of pipelines calls dtf_lab."""

import itertools

from dtf_lab.client.calls import keras_inputs
from dtf_lab.data import nesting
from dtf_lab.networks.pipelines.base import PipelineShare
from dtf_lab.networks.pipelines.py_dataset import ArrayBatches
from dtf_lab.node.training.pipeline_queue import _Epochs


def dealt(data, *, workers, epochs, steps_per_epoch, shuffle, before_epoch):
    """Return each epoch's updates. An update has a flat list of arrays for each worker.

    Args:
        data: A dataset, a PyDataset, a generator, or `(x[, y[, weights]])` in batches of 32.
        before_epoch: Called with the epoch's number, where callbacks get `on_epoch_begin`.

    Raises:
        ArgumentError, DataError: The input is refused.
    """
    if isinstance(data, tuple):
        steps_per_epoch = steps_per_epoch or -(-len(nesting.first(data)) // 32)
        data = ArrayBatches(data, 32, 0 if shuffle else None)
    pipeline = keras_inputs.pipeline_of(
        keras_inputs.joined(data, None, None), shuffle, steps_per_epoch, "steps_per_epoch"
    )
    passes = [pipeline.divided(rank, workers, 0, 0) for rank in range(workers)]
    passes = [pipeline.divided(0, 1, 0, 0)] if None in passes else passes
    share = PipelineShare(pipeline, [], 0, 0, steps_per_epoch, False, b"")
    readers = [_Epochs(share, one, rank, len(passes)) for rank, one in enumerate(passes)]
    known, result = pipeline.digests(), []
    for epoch in range(epochs):
        before_epoch(epoch)
        changes = pipeline.begin_epoch(known)
        turns = itertools.zip_longest(*(reader.epoch(epoch, changes) for reader in readers))
        batches = [batch for turn in turns for batch in turn if batch is not None]
        result.append(
            [[[leaf[rank::workers] for leaf in one] for rank in range(workers)] for one in batches]
        )
        pipeline.end_epoch()
    return result
