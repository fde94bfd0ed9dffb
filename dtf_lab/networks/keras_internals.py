"""Wrappers for the private names of Keras that dtf_lab uses outside `object_internals`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from keras.src.backend.common import global_state, remat
from keras.src.losses import loss as loss_module

from dtf_lab.common.overrides import replaced

CURRENT_RATE = "_get_current_learning_rate"  # An optimizer's method.
REDUCES_LOSS = loss_module, "reduce_weighted_values"  # Every `keras.Loss` ends in this function.


def input_structure(model: Any) -> Any:
    """Return how a functional model's inputs are nested, or None for other models."""
    return getattr(model, "_inputs_struct", None)


def output_structure(model: Any) -> Any:
    return getattr(model, "_outputs_struct", None)


def compile_arguments(model: Any) -> Any:
    """Return the objects that were given to `compile`, before any serialising."""
    return getattr(getattr(model, "_compile_config", None), "config", None)


def compiled_loss(model: Any) -> Any:
    """Return the compiled loss, whose `call` leaves out the regularization."""
    return getattr(model, "_compile_loss", None)


def loss_tracker(model: Any) -> Any:
    return model._loss_tracker


def masked(weights: Any, mask: Any) -> Any:
    """Return the weight of each of a loss's values, given sample weights, a mask or both."""
    return loss_module.apply_mask(weights, mask, "float32", "sum")


def rematerializing(model: Any) -> contextlib.AbstractContextManager[None]:
    """Bind a rematerialized call's keywords first, since TensorFlow refuses them in a graph."""
    wrap = remat.remat

    def binding(call: Any) -> Any:
        return lambda *args, **named: wrap(partial(call, **named))(*args)

    is_needed = any(map(rematerializes, all_layers(model)))
    return replaced(remat, "remat", binding) if is_needed else contextlib.nullcontext()


def children(layer: Any) -> list[Any]:
    return list(layer._layers)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def own_variables(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def flag_trainable(layer: Any, trainable: bool) -> None:
    """Set `trainable` on the layer alone. The public setter also sets it on all that it holds."""
    layer._trainable = trainable


def set_path(variable: Any, path: str) -> None:
    variable._path = path


def learns_vocabulary(layer: Any) -> bool:
    """Whether it is a lookup layer whose config holds no vocabulary."""
    return hasattr(layer, "lookup_table") and not layer._has_input_vocabulary


def own_seed_generators(layer: Any) -> list[Any]:
    return list(layer._seed_generators)


def seed_generators(model: Any) -> list[Any]:
    """Return the layers' seed generators, and this thread's global one if it exists."""
    shared = global_state.get_global_attribute("global_seed_generator")
    own = [seeds for layer in all_layers(model) for seeds in layer._seed_generators]
    return own if shared is None else [*own, shared]


def optimized(optimizer: Any) -> list[Any]:
    return list(optimizer._trainable_variables)


def decay_exclusions(optimizer: Any, variables: Sequence[Any]) -> tuple[list[int], str]:
    """Return the arguments of `exclude_from_weight_decay`: indices in `variables`, a pattern."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    places = [place for place, v in enumerate(variables) if optimizer._var_key(v) in keys]
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return places, pattern.pattern if pattern else ""


def decays(optimizer: Any, variable: Any) -> bool:
    return not optimizer._is_excluded_from_weight_decay(variable)


def clipped(optimizer: Any, gradients: list[Any]) -> list[Any]:
    return list(optimizer._clip_gradients(gradients))


def adagrad_squares(optimizer: Any, variable: Any) -> Any:
    return optimizer._accumulators[optimizer._get_variable_index(variable)]


def adam_moments(optimizer: Any, variable: Any) -> tuple[Any, Any]:
    place = optimizer._get_variable_index(variable)
    return optimizer._momentums[place], optimizer._velocities[place]


def count_step(optimizer: Any) -> None:
    optimizer._iterations.assign_add(1)


def profiles(tensorboard: Any) -> bool:
    return bool(tensorboard._stop_batch)


def direction(metric: Any) -> str | None:
    """Return "up" or "down", whichever way the metric gets better, or None."""
    return getattr(metric, "_direction", None)


def undo_automatic_xla(model: Any) -> None:
    """Turn `jit_compile` off if Keras turned it on by itself because it saw a GPU."""
    if hasattr(model, "_jit_compile") and not asks_for_xla(model):
        model.jit_compile = False
        if arguments := compile_arguments(model):
            arguments["jit_compile"] = False


@contextlib.contextmanager
def keeping_xla(model: Any) -> Iterator[None]:
    """Reverse an `undo_automatic_xla` in the block, for a model that goes back to its user."""
    arguments = compile_arguments(model) or {}
    before = [(vars(model), "_jit_compile"), (arguments, "jit_compile")]
    kept = [(held, name, held[name]) for held, name in before if name in held]
    try:
        yield
    finally:
        for held, name, value in kept:
            held[name] = value


def rematerializes(layer: Any) -> bool:
    """Whether it was made under a `RematScope`."""
    return bool(layer._remat_mode)


def has_strategy(model: Any) -> bool:
    """Whether it was made in the scope of a `tf.distribute` strategy."""
    return model._distribute_strategy is not None


def build_symbolically(model: Any, batch: Any) -> None:
    """Build the layers, the metrics, the loss and the optimizer, as `fit` does under a strategy."""
    model._symbolic_build(data_batch=batch)


def asks_for_xla(model: Any) -> bool:
    return bool(model.jit_compile and not model._resolve_auto_jit_compile())


def set_table(embedding: Any, variable: Any) -> None:
    embedding._embeddings = variable


def rate_at(optimizer: Any, step: Any) -> Any:
    """Return the learning rate at `step`, regardless of the optimizer's count of steps."""
    rate = optimizer._learning_rate
    return rate(step) if hasattr(rate, "get_config") else optimizer.learning_rate


def unbuild(layer: Any) -> None:
    layer._tracker.unlock()
    for variable in own_variables(layer):
        layer._tracker.untrack(variable)
    layer.built = False


def schedule_of(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate if hasattr(rate, "get_config") else None


def set_schedule(optimizer: Any, schedule: Any) -> None:
    vars(optimizer)["_learning_rate"] = schedule


def step_count(optimizer: Any) -> Any:
    return optimizer._iterations
