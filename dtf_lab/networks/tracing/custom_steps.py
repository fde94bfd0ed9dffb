"""Support steps that apply their updates themselves: eager ones, and those with several updates."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dtf_lab.common.errors import ArgumentError
from dtf_lab.common.overrides import replaced
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.state import OPTIMIZER
from dtf_lab.networks.tracing.logs import LogSources, flat, scalars


class StepAppliesUpdates(BaseException):
    """The step cannot be split into gradients and one update that comes last.

    It is a BaseException because Keras would catch and reword an Exception.
    """


def applies_updates(model: Any) -> bool:
    if not (found := list(variables.optimizers_of(model))):
        raise ArgumentError("The model has no optimizer. Give one to compile().")
    return bool(model.run_eagerly) or found != [OPTIMIZER]


def checked(model: Any, optimizer: Any) -> Callable[..., Any]:
    """Return the optimizer's `apply`, made to refuse variables that are not part of the model."""
    apply = optimizer.apply

    def checking(grads: Any, trainable_variables: Any = None) -> Any:
        kept = [*model.weights, *user_code.untracked_variables(model)]
        known = {id(part) for variable in kept for part in (variable, variable.value)}
        for other in (one for one in trainable_variables or () if id(one) not in known):
            raise ArgumentError(
                f"train_step updates {other.name!r}, which is no part of the model. Make its layer "
                "an attribute of the model."
            )
        with optimizers.fused(optimizer):
            return apply(grads, trainable_variables)

    return checking


def _synthetic_batch(specs: Sequence[Any], rows: int) -> list[Any]:
    """Return a synthetic batch that most models can take."""
    random, batch = np.random.default_rng(0), []
    for spec in specs:
        shape = [spec.shape[0] or rows, *(size or 8 for size in spec.shape[1:])]
        if spec.dtype == tf.string:
            batch.append(tf.fill(shape, "a"))
        elif spec.dtype.is_floating:
            batch.append(tf.cast(random.random(shape), spec.dtype))
        else:
            batch.append(tf.cast(np.arange(np.prod(shape)).reshape(shape) % 2, spec.dtype))
    return batch


def eagerly(
    model: Any, step: Callable[..., Any], batch: Sequence[Any], sources: LogSources
) -> dict[str, Any]:
    """Run the step as one `py_function` op, after a dry run that creates its variables."""
    with tf.init_scope(), contextlib.redirect_stdout(io.StringIO()):
        with sources.noting():
            tried = _dry_run(model, step, _synthetic_batch(batch, 2))
        names = list(sources.untracked(tried))

    def run(*tensors: Any) -> Any:
        logs = flat(step(*tensors))
        return tf.convert_to_tensor([*scalars({n: logs[n] for n in names}).values()], tf.float64)

    values = tf.py_function(run, list(batch), tf.float64)
    return {name: values[place] for place, name in enumerate(names)}


def _dry_run(model: Any, step: Callable[..., Any], batch: Sequence[Any]) -> Any:
    """Run the step so that it builds its optimizers but changes nothing. Return its logs."""
    before = [
        (one, one.numpy()) for one in (*model.variables, *user_code.untracked_variables(model))
    ]

    def only_build(optimizer: Any, _: Any, weights: Any = None) -> None:
        if not optimizer.built:
            optimizer.build(list(weights))

    try:
        with contextlib.ExitStack() as patches:
            for optimizer in variables.optimizers_of(model).values():
                patches.enter_context(replaced(optimizer, "apply", partial(only_build, optimizer)))
            return step(*batch)
    finally:
        for variable, value in before:
            variable.assign(value)
        model.reset_metrics()
