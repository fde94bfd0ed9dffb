"""Inspect Keras's optimizers, and apply dense and sparse gradients quickly."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from dtf_lab.common.overrides import replaced
from dtf_lab.networks import keras_internals
from dtf_lab.networks.inspecting import variables

_ELEMENTWISE = "SGD Adam AdamW RMSprop Adagrad Adadelta Adamax Nadam Ftrl Lion"
_MULTI = keras.optimizers.MultiOptimizer


def leaves(optimizer: Any) -> list[Any]:
    """Return the optimizers that update weights, unwrapping any that only wrap others."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer] if optimizer else []))


def decay_exclusions(model: Any) -> list[tuple[list[int], str]]:
    """Return for each leaf of the compiled optimizer what its weight decay leaves out."""
    every = leaves(getattr(model, "optimizer", None))
    return [keras_internals.decay_exclusions(leaf, model.weights) for leaf in every]


def exclude_from_decay(model: Any, exclusions: Sequence[tuple[list[int], str]]) -> None:
    every = leaves(getattr(model, "optimizer", None))
    for leaf, (places, pattern) in zip(every, exclusions, strict=False):
        if places or pattern:
            names = [pattern] if pattern else None
            leaf.exclude_from_weight_decay([model.weights[i] for i in places], names)


def start_afresh(model: Any, exclusions: Sequence[tuple[list[int], str]] = ()) -> None:
    """Make the model's optimizers unbuilt. They stay the same objects, which the user may hold."""
    for optimizer in variables.optimizers_of(model).values():
        if optimizer.built:
            fresh = type(optimizer).from_config(optimizer.get_config())
            vars(optimizer).clear()
            vars(optimizer).update(vars(fresh))
    exclude_from_decay(model, exclusions)


def is_elementwise(optimizer: Any) -> bool:
    """Whether the optimizer updates each element independently, so that a weight can be sharded."""
    return any(type(optimizer) is getattr(keras.optimizers, n) for n in _ELEMENTWISE.split())


def finalizes(optimizer: Any) -> bool:
    """Whether the optimizer changes the weights once more when training ends."""
    usual = keras.Optimizer.finalize_variable_values
    overrides = type(optimizer).finalize_variable_values is not usual
    return overrides or any(leaf.use_ema for leaf in leaves(optimizer))


def clips(optimizer: Any) -> bool:
    return bool(optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue)


def is_linear(optimizer: Any) -> bool:
    """Whether adding up the gradient rows of one id beforehand leaves its update as it is."""
    return type(optimizer) is keras.optimizers.SGD and not clips(optimizer)


def updates_rows_alone(optimizer: Any) -> bool:
    """Whether an update leaves untouched rows as they are, so that they need not be visited."""
    plain_sgd = type(optimizer) is keras.optimizers.SGD and not optimizer.momentum
    extras = optimizer.weight_decay or optimizer.use_ema or optimizer.gradient_accumulation_steps
    extras = extras or optimizer.loss_scale_factor or clips(optimizer)
    return (plain_sgd or type(optimizer) is keras.optimizers.Adagrad) and not extras


def distinct_rows(ids: Any, values: Any) -> tuple[Any, Any]:
    """Add up the gradient rows that share an id."""
    distinct, places = tf.unique(tf.cast(ids, tf.int64))
    return distinct, tf.math.unsorted_segment_sum(values, places, tf.size(distinct))


def fused(optimizer: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which Adam uses TensorFlow's fused op, in place of twenty per weight."""
    plain = type(optimizer) in (keras.optimizers.Adam, keras.optimizers.AdamW)
    if not plain or optimizer.amsgrad or optimizer.gradient_accumulation_steps:
        return contextlib.nullcontext()
    usual, step = optimizer.update_step, tf.cast(optimizer.iterations, tf.float32) + 1
    betas = [tf.cast(beta, tf.float32) for beta in (optimizer.beta_1, optimizer.beta_2)]
    powers, epsilon = [beta**step for beta in betas], tf.cast(optimizer.epsilon, tf.float32)

    def update(gradient: Any, variable: Any, rate: Any) -> None:
        if isinstance(gradient, tf.IndexedSlices) or variable.dtype != tf.float32:
            return usual(gradient, variable, rate)
        first, second = keras_internals.adam_moments(optimizer, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=first.value.handle,
            v=second.value.handle,
            beta1_power=powers[0],
            beta2_power=powers[1],
            lr=keras.ops.cast(rate, "float32"),
            beta1=betas[0],
            beta2=betas[1],
            epsilon=epsilon,
            grad=tf.cast(gradient, tf.float32),
        )

    return replaced(optimizer, "update_step", update)


def apply(optimizer: Any, updates: Sequence[tuple[Any, Any]], summed: bool = True) -> None:
    """Make one step from (gradient, variable) pairs. A table's gradient may be `IndexedSlices`.

    With `summed`, the gradient rows of one id are added up before the optimizer squares them.
    Otherwise each is squared separately, as Keras does on TensorFlow.
    """
    dense = []
    for gradient, variable in updates:
        if isinstance(gradient, tf.IndexedSlices):
            ids, values = gradient.indices, tf.cast(gradient.values, variable.dtype)
            if updates_rows_alone(optimizer):
                _apply_rows(optimizer, variable, ids, values, summed)
                continue
            if summed:
                gradient = tf.math.unsorted_segment_sum(values, ids, variable.shape[0])
        dense.append((gradient, variable))
    if dense and isinstance(getattr(optimizer, "inner_optimizer", optimizer), _MULTI):
        found = {id(variable): gradient for gradient, variable in dense}  # It wants every weight.
        dense = [(found.get(id(one)), one) for one in keras_internals.optimized(optimizer)]
    if dense:
        with fused(optimizer):
            optimizer.apply_gradients(dense)
    else:
        keras_internals.count_step(optimizer)


def _apply_rows(optimizer: Any, table: Any, ids: Any, values: Any, summed: bool) -> None:
    if isinstance(optimizer, keras.optimizers.Adagrad):
        ids, values = distinct_rows(ids, values) if summed else (ids, values)
        squares = keras_internals.adagrad_squares(optimizer, table).value
        squares.scatter_add(tf.IndexedSlices(tf.square(values), ids))
        values /= tf.sqrt(tf.gather(squares, ids) + optimizer.epsilon)
    rate = tf.cast(optimizer.learning_rate, table.dtype)
    table.value.scatter_sub(tf.IndexedSlices(values * rate, ids))
