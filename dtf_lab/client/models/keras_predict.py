"""Run a Keras model's own `predict` in this process, where order or state matters.

Importing this loads TensorFlow.
"""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import dask.array as da
import dask.dataframe as dd
import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from dtf_lab.common.errors import ArgumentError, DataError
from dtf_lab.common.logs import warn
from dtf_lab.data import frames
from dtf_lab.data.blocks import Mixture
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.predictions import Output, PartitionPredictor, missing
from dtf_lab.models.base import Batching, PredictOptions
from dtf_lab.networks import hub, inference, keras_internals, tensors
from dtf_lab.networks.inspecting import user_code
from dtf_lab.networks.sharded_embedding import raising_lookup_errors, sharded_layers
from dtf_lab.networks.tracing import tracing


def yields_batches(data: Any) -> bool:
    is_loader = any(kind.__name__ == "DataLoader" for kind in type(data).__mro__)
    return inspect.isgenerator(data) or is_loader


def is_needed(trained: Any, batching: Batching) -> bool:
    """Whether copies of the network, each on rows of its own, could give another result."""
    network = trained.model
    own = type(network).predict
    if batching.steps or batching.callbacks or getattr(network, "run_eagerly", False):
        return True
    if not (user_code.is_library(own) or hub.is_from_hub(own)):
        return True
    if any(getattr(layer, "stateful", False) for layer in keras_internals.all_layers(network)):
        return True
    try:
        return trained._predictor().keeps_state
    except inference.VaryingShape:
        return True


def _predicted(network: Any, x: Any, batching: Batching) -> Any:
    given = {name: value for name, value in vars(batching).items() if value}
    accepted = inspect.signature(network.predict).parameters
    if "verbose" in accepted or any(one.kind is one.VAR_KEYWORD for one in accepted.values()):
        given["verbose"] = batching.verbose
    with raising_lookup_errors(sharded_layers(network)):
        return network.predict(x, **given)


def _rows(value: Any) -> Any:
    """Return an output as an array. A ragged one has an array for each of its rows."""
    if isinstance(value, tf.SparseTensor):
        return tf.sparse.to_dense(value).numpy()
    if not isinstance(value, tf.RaggedTensor):
        return np.atleast_1d(value)
    rows = np.empty(int(value.nrows()), object)
    for number, row in enumerate(value.numpy()):
        rows[number] = row
    return rows


def _columns(network: Any, encoding: Encoding, found: Any) -> tuple[list[Output], list[Any]]:
    named = {name: _rows(value) for name, value in inference.named(network, found).items()}
    outputs = [
        inference.output(name, values.shape[1:], values.dtype, encoding, len(named))
        for name, values in named.items()
    ]
    if len({len(values) for values in named.values()}) > 1:
        raise ArgumentError("The outputs differ in their number of rows. Pass as_array=True.")
    return outputs, list(named.values())


def of_batches(
    network: Any, encoding: Encoding | None, data: Any, options: PredictOptions, batching: Batching
) -> Any:
    """Predict a dataset or a generator, which yields what the network takes."""
    if options.keep is not None or options.transform:
        raise ArgumentError("keep and transform are for tables. A dataset has no columns.")
    data = data() if inspect.isfunction(data) else data
    is_endless = (
        data.cardinality() == tf.data.INFINITE_CARDINALITY
        if isinstance(data, tf.data.Dataset)
        else isinstance(data, keras.utils.PyDataset) and data.num_batches is None
    )
    if is_endless and not (batching.steps or batching.callbacks):
        raise ArgumentError("The dataset never ends. Say how many batches to take with steps=.")
    found = _predicted(network, data, batching)
    if options.as_array:
        return found
    outputs, arrays = _columns(network, encoding or Encoding(()), found)
    return PartitionPredictor(Encoding(()), outputs, [], None, False).frame(arrays, arrays[0])


def of_rows(trained: Any, data: Any, options: PredictOptions, batching: Batching) -> Any:
    """Predict a pandas DataFrame or NumPy arrays."""
    network, encoding = trained.model, trained._encoding
    predictor = PartitionPredictor.checked(
        encoding, [], options.keep, options.transform, options.as_array, data
    )
    inputs = predictor.encoding
    partition, block, whole = predictor.encoded(data, lambda text, _: warn(text))
    if not block.rows:
        raise DataError("There are no rows to predict.")
    batch = [tf.constant(one) for one in Mixture([block], None).take(inputs, 0, block.rows)]
    x, _, _ = keras.utils.unpack_x_y_sample_weight(tensors.for_model(network, inputs, batch))
    with tracing.without_cudnn_for_empty_lists(network, inputs):
        found = _predicted(network, x, batching)
    if options.as_array:
        return tf.nest.map_structure(lambda one: _spread(one, whole), found)
    outputs, arrays = _columns(network, encoding, found)
    predictor = replace(predictor, outputs=outputs).with_checked_names()
    rows, may_stop = len(arrays[0]), batching.steps or batching.callbacks
    if rows > block.rows or (rows < block.rows and not may_stop):
        if predictor.keep:
            raise ArgumentError(f"keep needs a prediction for each row. There are {rows:,}.")
        return predictor.frame(arrays, arrays[0])
    arrays = [_spread(one, whole) for one in arrays]
    is_table = isinstance(partition, pd.DataFrame)
    return predictor.frame(arrays, partition.iloc[: len(arrays[0])] if is_table else arrays[0])


def _spread(values: Any, whole: Any) -> Any:
    """Put the rows that have no whole window or image back among the predicted ones."""
    if whole is None:
        return values
    values, places = _rows(values), np.flatnonzero(whole)
    rows = len(whole) if len(values) >= len(places) else places[len(values) - 1] + 1
    spread = missing((rows, *values.shape[1:]), values.dtype)
    spread[places[: len(values)]] = values
    return spread


def on_dask(found: Any) -> Any:
    """Return predictions as Dask collections. Dask has no ragged arrays, so those stay."""
    if isinstance(found, pd.DataFrame):
        with frames.keeping_types():
            return dd.from_pandas(found, npartitions=1, sort=False)

    def chunked(one: Any) -> Any:
        if not isinstance(one, np.ndarray):
            return one
        rows = -1 if one.dtype == object or not one.size else "auto"
        return da.from_array(one, (rows, *one.shape[1:])[: one.ndim], name=False)

    return tf.nest.map_structure(chunked, found)
