"""Tell whether a model's config describes it completely."""

from __future__ import annotations

import types
from typing import Any

import keras

from dtf_lab.networks import hub, keras_internals
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.inspecting.variables import layers_by_path

_METHODS = {"call", "train_step", "test_step", "predict_step", "compute_loss"}


def _is_as_configured(layer: Any) -> bool:
    built_in = type(layer).__module__.startswith(("keras.", "keras_hub.", "dtf_lab."))
    patched = vars(layer).keys() & _METHODS
    lacks_vocabulary = getattr(layer, "input_vocabulary", ()) is None
    from_file = lacks_vocabulary and not keras_internals.learns_vocabulary(layer)
    weights = keras_internals.own_variables(layer)
    names = [name for name in vars(layer) if name.endswith(("regularizer", "constraint"))]
    rules = [getattr(layer, name) for name in names]
    configured = {id(rule) for rule in rules if rule and rule is not layer.activity_regularizer}
    applied = {id(rule) for one in weights for rule in (one.regularizer, one.constraint) if rule}
    rules_agree = not weights or applied == configured
    changed = patched or from_file or getattr(layer, "lora_enabled", False)
    return built_in and rules_agree and not (changed or keras_internals.rematerializes(layer))


def is_described_by_config(model: Any) -> bool:
    """Whether a model has only library layers, none of them changed since it was constructed."""
    layers = [layer for _, layer in layers_by_path(model)]
    shared = len({*map(id, layers)}) < len(layers) and not hub.is_from_hub(type(model))
    functions = [f for f in user_code.custom_objects(model) if isinstance(f, types.FunctionType)]
    used = (one for function in functions for one in user_code.used_by(function))
    part_ids = {*map(id, [*layers, *model.weights])}
    held = isinstance(model, keras.Function | keras.Sequential) and not hub.is_from_hub(type(model))
    optimizers = variables.optimizers_of(model).values()
    return (
        all(user_code.is_library(type(keras_internals.schedule_of(one))) for one in optimizers)
        and all(map(_is_as_configured, layers))
        and not (
            shared
            or user_code.untracked_variables(model)
            or any(id(one) in part_ids for one in used)
        )
        and not (held and keras_internals.own_variables(model))
        and len(optimizers) < 2
        and not any(
            hasattr(getattr(one, "inner_optimizer", one), "optimizers") for one in optimizers
        )
    )
