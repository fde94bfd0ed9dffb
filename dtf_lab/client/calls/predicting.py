"""`predict` on the cluster. Importing this loads TensorFlow."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import keras

from dtf_lab.client.calls import keras_inputs
from dtf_lab.client.calls.arguments import PredictArguments
from dtf_lab.client.calls.scoring import network_encoding, require_trained
from dtf_lab.client.models import keras_predict
from dtf_lab.client.models.runners import DaskRunner, as_inputs
from dtf_lab.client.models.trained import TrainedModel, history_frame
from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.spec import Encoding, Field, array_field
from dtf_lab.data.options import FeedOptions, column_list
from dtf_lab.driver.link import Link
from dtf_lab.models.base import Batching, PredictOptions
from dtf_lab.protocol.to_scheduler import Settled


def _with_gaps_kept(encoding: Encoding) -> Encoding:
    """Let NaN in arrays reach the model, as Keras does. No fit has found a mean to fill in."""

    def kept(field: Field) -> Field:
        column = field.columns[0]
        if not field.nested or field.dtype != "float32" or column.ONE_HOT:
            return field
        return array_field(Tensor(column.name, "float32", field.shape))

    return replace(encoding, fields=tuple(map(kept, encoding.fields)))


def predict(link: Link, trained: Any, data: Any, given: PredictArguments) -> Any:
    options = PredictOptions(given.keep, given.transform, bool(given.as_array))
    verbose = 0 if given.verbose == "auto" else int(given.verbose)
    batching = Batching(given.batch_size, given.steps, given.callbacks or (), verbose)
    if options.as_array and options.keep is not None:
        raise ArgumentError("keep needs a dataframe as the result. Leave it or as_array out.")
    is_keras = isinstance(trained, keras.Model)
    if keras_inputs.is_pipeline(data) or keras_predict.yields_batches(data):
        network = trained if is_keras else require_trained(trained).model
        encoding = None if is_keras else trained._encoding
        found = keras_predict.of_batches(network, encoding, data, options, batching)
        return keras_predict.on_dask(found)
    link.long_call(Settled(link.cluster))
    if is_keras:
        feed = FeedOptions.parse({"transform": options.transform})
        kept = column_list("keep", options.keep)
        encoding = network_encoding(link, trained, as_inputs(trained, None, data), feed, kept)
        trained = TrainedModel(trained, _with_gaps_kept(encoding), history_frame([]))
    return require_trained(trained)._predict(data, options, DaskRunner(link, trained, batching))
