"""The only place where the comparison of pipelines calls dtf_lab. It needs no cluster."""

import contextlib
import threading

import tensorflow as tf

from dtf_lab.client.calls import keras_inputs
from dtf_lab.data.blocks import part_of
from dtf_lab.driver.inputs.dealer import Dealer
from dtf_lab.networks.pipelines import deferred_maps
from dtf_lab.networks.pipelines.python_batches import PythonPipeline
from dtf_lab.plan.options import FitOptions


def _pipeline(data, steps, shuffle):
    if isinstance(data, tuple):
        options = FitOptions.parse({"steps_per_epoch": steps, "shuffle": shuffle})
        arrays, changed = keras_inputs.in_steps(data, options)
        if isinstance(data := arrays, tuple):  # A cluster feeds these as rows.
            named = dict(zip(["x", "y", "sample_weight"], arrays, strict=False))
            data = PythonPipeline(**named, batch_size=changed.get("batch_size"), shuffle=shuffle)
    return keras_inputs.pipeline_of(data, shuffle, steps, "steps_per_epoch")


def _epoch(dealer, workers):
    """Yield each batch with the worker that it is dealt to. After two, the workers are replaced."""
    stop = threading.Event()
    for last in (2, None):
        dealer.seat(workers, is_divided=True, repeats_end=False)
        hands, turn = [[] for _ in range(workers)], 0
        while turn != last:
            hand = hands[rank := turn % workers]
            hand += [] if hand else dealer.taker(rank)(stop)
            number, batch = hand.pop(0)
            dealer.release([number], has_ended=batch is None)
            if batch is None:
                return
            yield rank, batch
            turn += 1


def dealt(data, *, workers, epochs, steps_per_epoch, shuffle, before_epoch):
    """Return each epoch's updates. An update has a flat list of arrays for each worker.

    Args:
        data: A dataset, a PyDataset, a generator, or `(x[, y[, weights]])`.
        before_epoch: Called with the epoch's number, where callbacks get `on_epoch_begin`.

    Raises:
        ArgumentError, DataError: The input is refused.
    """
    pipeline = _pipeline(data, steps_per_epoch, shuffle)
    stream = pipeline.open_stream(steps_per_epoch, workers > 1)
    maps = [
        deferred_maps.compiled(stream.maps, [rank]) if stream.maps else list
        for rank in range(workers)
    ]
    stream.restart()
    result = []
    with contextlib.closing(Dealer(stream)) as dealer:
        for epoch in range(epochs):
            before_epoch(epoch)
            dealer.begin(lambda: None, 1, is_paced=False)
            batches = [maps[rank](batch) for rank, batch in _epoch(dealer, workers)]
            batches = [tf.nest.flatten(pipeline.encoding.pack(one)) for one in batches]
            result.append([[part_of(one, n, workers) for n in range(workers)] for one in batches])
    return result
