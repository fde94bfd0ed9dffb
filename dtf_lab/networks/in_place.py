"""Give the user's own model the variables that its copies on the nodes have, and their values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.networks import keras_internals, tensors
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.sharded_embedding import (
    SHARDS_TABLES,
    ShardedEmbedding,
    hold_tables,
    tables_of,
)
from dtf_lab.networks.state import OPTIMIZER
from dtf_lab.networks.tracing import tracing


def for_callbacks(model: Any, blueprint: Blueprint, encoding: Encoding) -> Any:
    """Return the model, with a variable for all of the fit's state.

    Its metrics are built too, since `EarlyStopping` asks them which way is better.
    """
    _resize_tables(model, blueprint)
    parts = (*keras_internals.all_layers(model), *model.metrics)
    if not all(getattr(part, "built", True) for part in parts):
        _build(model, blueprint, encoding)
    _build_optimizers(model, blueprint, lambda: _traced(blueprint.with_own_variables(), encoding))
    return model


def copy_into(model: Any, trained: Any, blueprint: Blueprint, encoding: Encoding) -> None:
    """Give the model the state of `trained`, which is what the `blueprint` of it has become."""
    _resize_tables(model, blueprint)
    if model.built < trained.built or len(model.weights) < len(trained.weights):
        _build(model, blueprint, encoding)
    _build_optimizers(model, blueprint, lambda: trained)
    own = variables.state_of(model)
    for name, variable in variables.state_of(trained).items():
        own[name].assign(variable.numpy())
    hold_tables(model, tables_of(trained))


def _resize_tables(model: Any, blueprint: Blueprint) -> None:
    """Shard and enlarge the Embeddings as the fit does. That replaces their variables."""
    before = list(model.weights)
    with model.distribute_strategy.scope(), blueprint.defaults.in_force():
        undecayed = optimizers.decay_exclusions(model)
        for layer in keras_internals.all_layers(model):
            if isinstance(layer, ShardedEmbedding) and SHARDS_TABLES.get() != layer.sharded:
                layer.settle()
        blueprint.growth.enlarge(model)
        if [*map(id, model.weights)] != [*map(id, before)]:
            blueprint.fill(model)
            optimizers.start_afresh(model, undecayed)
            model.train_function = model.test_function = model.predict_function = None


def _traced(blueprint: Blueprint, encoding: Encoding) -> Any:
    return tracing.build(blueprint, encoding, 0).model


def _build(model: Any, blueprint: Blueprint, encoding: Encoding) -> None:
    itself = Blueprint(
        lambda _: model, defaults=blueprint.defaults, random_state=blueprint.random_state
    )
    if keras_internals.has_strategy(model):  # Its step could be traced only for each replica.
        with model.distribute_strategy.scope(), itself.defaults.in_force():
            batch = [keras.KerasTensor(s.shape, s.dtype.name) for s in tensors.specs(encoding)]
            keras_internals.build_symbolically(model, tensors.for_model(model, encoding, batch))
        return
    with keras_internals.keeping_xla(model):
        _traced(itself, encoding)


def _build_optimizers(model: Any, blueprint: Blueprint, copy: Callable[[], Any]) -> None:
    """Where there are several, only a traced `copy` shows which weights each of them updates."""
    own = variables.optimizers_of(model)
    with model.distribute_strategy.scope():
        if list(own) == [OPTIMIZER]:
            known = {*map(id, keras_internals.optimized(model.optimizer))}
            is_outdated = not known >= {*map(id, model.trainable_variables)}
            if model.optimizer.built and is_outdated and not blueprint.whole:
                # Layers were unfrozen with no new `compile`, so the nodes made a new optimizer.
                optimizers.start_afresh(model, optimizers.decay_exclusions(model))
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            return
    if all(one.built for one in own.values()):
        return
    pairs = zip(_updatable(other := copy()), _updatable(model), strict=True)
    counterparts = {id(theirs): ours for theirs, ours in pairs}
    with model.distribute_strategy.scope():
        for name, theirs in variables.optimizers_of(other).items():
            if theirs.built and not own[name].built:
                own[name].build([counterparts[id(v)] for v in keras_internals.optimized(theirs)])


def _updatable(model: Any) -> list[Any]:
    """An optimizer may be given a Keras variable, or the TensorFlow variable behind it."""
    held = (*model.weights, *user_code.untracked_variables(model))
    return [part for variable in held for part in (variable, variable.value)]
