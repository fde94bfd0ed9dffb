"""Take data in the forms that Keras's own `fit` takes. Importing this loads TensorFlow."""

from __future__ import annotations

import inspect
import math
import random
from typing import Any

import dask.array as da
import keras
import numpy as np
import tensorflow as tf

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data import nesting
from dtf_lab.data.feed.splits import USUAL_SHARE
from dtf_lab.data.sources.kinds import arrays_in
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.pipelines.base import Pipeline
from dtf_lab.networks.pipelines.python_batches import PythonPipeline
from dtf_lab.networks.pipelines.tf_data import DatasetPipeline
from dtf_lab.plan.options import FitOptions
from dtf_lab.plan.resolve import KERAS_BATCH


def is_pipeline(data: Any) -> bool:
    is_code = inspect.isfunction(data) or inspect.isgenerator(data)
    return is_code or isinstance(data, tf.data.Dataset | keras.utils.PyDataset | Pipeline)


def joined(data: Any, y: Any, sample_weight: Any) -> Any:
    """Return Keras's three arguments as one value."""
    if data is None:
        raise ArgumentError("The data is missing.")
    if y is None and sample_weight is None:
        return data
    if is_pipeline(data) or isinstance(data, str) or isinstance(y, str):
        raise ArgumentError(
            "y and sample_weight are arrays that go with arrays. A dataset yields its own, and a "
            "table's columns are named with label= and weight=."
        )
    return (data, y) if sample_weight is None else (data, y, sample_weight)


def _may_steer(callbacks: Any) -> bool:
    """Whether any callback runs the user's code."""
    every = keras.tree.flatten(callbacks) if callbacks else []
    own = keras.callbacks.LambdaCallback | keras.callbacks.LearningRateScheduler
    return any(isinstance(one, own) or not user_code.is_library(type(one)) for one in every)


def pipeline_of(
    data: Any, shuffles: bool, steps: int | None, option: str, callbacks: Any = None
) -> Pipeline | None:
    """Return a dataset as a `Pipeline`, or None for rows. `option` names the `steps` in errors."""
    if not is_pipeline(data):
        return None
    made = data() if inspect.isfunction(data) else data
    pipeline: Pipeline
    if isinstance(made, Pipeline):
        pipeline = made
    elif isinstance(made, keras.utils.PyDataset):
        pipeline = PythonPipeline(x=made, shuffle=shuffles and made.num_batches is not None)
    elif inspect.isgenerator(made):
        pipeline = PythonPipeline(x=made)
    else:
        pipeline = DatasetPipeline(made, None if made is data else data, _may_steer(callbacks))
    if pipeline.endless and steps is None:
        raise ArgumentError(f"The dataset never ends. Say how many batches to take with {option}=.")
    return pipeline


def _arrays(data: Any, kinds: Any) -> Any:
    """Return the data as nested arrays, if it is made of such with known lengths. Else None."""
    arrays = arrays_in(data) if isinstance(data, tuple | dict | np.ndarray | da.Array) else None
    leaves = [one for _, one in nesting.leaves(arrays)]
    is_known = all(isinstance(one, kinds) and one.ndim and one.shape[0] >= 0 for one in leaves)
    return arrays if leaves and is_known and len({*map(len, leaves)}) == 1 else None


def _in_memory(data: Any, option: str) -> Any:
    if (arrays := _arrays(data, np.ndarray)) is None:
        raise ArgumentError(
            f"{option} is for a dataset or for NumPy arrays of equal lengths. Other data is read "
            "whole in each epoch: pass a part of it, or bound the fit with time_limit."
        )
    return arrays


def with_last_rows_held_out(data: Any, options: FitOptions) -> tuple[Any, dict[str, Any]]:
    """Split arrays as Keras does. Return the data, and the options that change with it."""
    chooses = (
        options.epochs == "auto" and options.validation_data is None and options.steps_per_epoch
    )
    share = options.validation_split or (USUAL_SHARE if chooses else 0)
    if (
        not share
        or options.validation_by
        or (arrays := _arrays(data, np.ndarray | da.Array)) is None
    ):
        return data, {}
    total = len(nesting.first(arrays))
    if not 0 < (rows := math.floor(total * (1.0 - share))) < total:
        raise ArgumentError(
            f"validation_split={share} leaves none of the {total} rows for one part."
        )
    held_out = nesting.mapped(lambda array: array[rows:], arrays)
    changed = {"validation_split": 0.0, "validation_data": held_out}
    return nesting.mapped(lambda array: array[:rows], arrays), changed


def in_steps(data: Any, options: FitOptions) -> tuple[Any, dict[str, Any]]:
    """Make arrays a dataset if an epoch of `steps_per_epoch` is not one pass over them.

    Returns:
        The data, and the options that change with it.
    """
    if (steps := options.steps_per_epoch) is None or is_pipeline(data):
        return data, {}
    arrays = _in_memory(data, "steps_per_epoch")
    rows, feed = len(nesting.first(arrays)), options.feed
    size = options.batch_size or math.ceil(rows / steps)
    validation = {
        "validation_batch_size": options.validation_batch_size or options.batch_size or KERAS_BATCH
    }
    # What only rows can have is worth more than leaving out a last, short batch.
    needs_rows = feed.for_columns or feed.transform or options.folds
    if steps >= (rows // size if needs_rows else math.ceil(rows / size)):
        return data, {"steps_per_epoch": None, "batch_size": size} | validation
    x, y, weights = keras.utils.unpack_x_y_sample_weight(arrays)
    batches = {"batch_size": size, "shuffle": feed.shuffle}
    return PythonPipeline(x=x, y=y, sample_weight=weights, **batches), {}


def usual_seed(model: Any) -> int:
    """Return a seed that follows from `keras.utils.set_random_seed`.

    For a model that exists, no number is drawn, so that later layers start as they do under Keras.
    """
    if not isinstance(model, keras.Model):
        return random.getrandbits(32)
    updates = [int(one.iterations.numpy()) for one in variables.optimizers_of(model).values()]
    return hash((random.getstate()[1], *updates)) % 2**32


def first_steps(
    model: Any, data: Any, steps: int | None, size: int | None, option: str
) -> tuple[Any, int | None]:
    """Cut arrays to the rows of so many batches. Return them, and the size of a batch."""
    if steps is None or data is None or is_pipeline(data):
        return data, size
    arrays = _in_memory(data, option)
    rows = size or math.ceil(len(nesting.first(arrays)) / steps)  # As in Keras.
    steps += -steps % getattr(model, "steps_per_execution", 1)  # An execution is never cut short.
    return nesting.mapped(lambda array: array[: steps * rows], arrays), rows
