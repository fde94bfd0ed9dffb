"""Copy a model by pickling its objects' attributes, for when its config would leave some out.

Classes and functions are kept by reference, so a copy in the same process shares them with the
original. Keras keys some attributes by `id()` or by a variable's unique id, and `_renumber`
rewrites those that are known. A contract test fails if a copy still holds any other.
"""

from __future__ import annotations

import io
import pickle
import threading
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import keras
import numpy as np
import tensorflow as tf
from keras.src.models.model import inject_functional_model_class
from keras.src.ops.node import Node
from keras.src.utils import tracking
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from dtf_lab.networks import hub, keras_internals
from dtf_lab.networks.copying import outside_variables
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.sharded_embedding import ShardedEmbedding

# Objects of these types, the parts, are created empty and then filled. That avoids deep recursion.
_PARTS = (
    keras.Operation,
    keras.Metric,
    keras.Loss,
    keras.Optimizer,
    keras.KerasTensor,
    keras.random.SeedGenerator,
    Node,
    tracking.Tracker,
)
_NOT_COPIED = (
    "train_function",
    "test_function",
    "predict_function",
    "history",
    "_eval_epoch_iterator",
)
_TRACKING = (  # What TensorFlow keeps for its own checkpoints.
    "_self_setattr_tracking",
    "_self_unconditional_",
    "_self_name_based_restores",
    "_self_saveable_object_factories",
    "_self_tracked_trackables",
    "_self_update_uid",
)
# TensorFlow's wrappers become plain containers, since they would inspect parts that are empty.
_WRAPPED: dict[str, Any] = {"ListWrapper": list, "_DictWrapper": dict, "_TupleWrapper": tuple}
_LOCKS: dict[type, Any] = {type(make()): make for make in (threading.Lock, threading.RLock)}
_KEYED_BY_VARIABLE = (
    "_trainable_variables_indices",
    "_weight_decay_by_var_key",
    "_var_to_optimizer_idx",
    "_exclude_from_weight_decay",
)


def _tracked(kind: Any, values: Any, tracker: Any) -> Any:
    made = kind(values)
    made.tracker = tracker
    return made


def _table(keys: Any, values: Any, default: Any) -> Any:
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


def _mutable_table(keys: Any, values: Any, default: Any) -> Any:
    made = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    made.insert(keys, values)
    return made


def _with_assets(kind: Any, config: Any, assets: dict[str, bytes]) -> Any:
    hub.restore_assets(made := kind.from_config(config), assets)
    return made


def _has_custom_getattr(thing: Any) -> bool:
    """Whether pickle's search for `__setstate__` on the empty object might recurse forever."""
    kind: Any = type(thing)
    if not hasattr(kind, "__getattr__") or isinstance(thing, types.ModuleType):
        return False
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")
    return all(getattr(kind, name, None) is getattr(object, name, None) for name in hooks)


def _fill(thing: Any, state: dict[str, Any]) -> None:
    vars(thing).update(state)


class _Writer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, part_ids: set[int]) -> None:
        super().__init__(file, protocol=5)
        self._part_ids = part_ids
        self._numbers: dict[int, tuple[bool, int]] = {}  # By id: is it a part, and its index.
        self.parts: list[Any] = []
        self.referred: list[Any] = []

    def _is_part(self, thing: Any) -> bool:
        return (isinstance(thing, _PARTS) and not hub.has_assets(thing)) or id(
            thing
        ) in self._part_ids

    def _uses_a_part(self, function: Any) -> bool:
        used = (getattr(one, "__self__", one) for one in user_code.used_by(function))
        return any(
            isinstance(one, keras.Optimizer)
            or id(one) in self._part_ids
            or self._numbers.get(id(one), (False,))[0]
            for one in used
        )

    def persistent_id(self, thing: Any) -> Any:
        if id(thing) not in self._numbers:
            shared = isinstance(thing, type | types.CodeType | tf.Variable | keras.Variable)
            shared |= isinstance(thing, types.FunctionType) and not self._uses_a_part(thing)
            if not ((is_part := self._is_part(thing)) or shared):
                return None
            held = self.parts if is_part else self.referred
            self._numbers[id(thing)] = is_part, len(held)
            held.append(thing)
        return self._numbers[id(thing)]

    def reducer_override(self, thing: Any) -> Any:
        if type(thing).__module__ == tracking.__name__ and hasattr(thing, "tracker"):
            plain = dict if isinstance(thing, dict) else list
            return _tracked, (type(thing), plain(thing), thing.tracker)
        if plain_kind := _WRAPPED.get(type(thing).__name__):
            return plain_kind, (plain_kind(thing),)
        if isinstance(thing, tf.lookup.StaticHashTable):
            return _table, (*thing.export(), thing._default_value)
        if isinstance(thing, tf.lookup.experimental.MutableHashTable):
            return _mutable_table, (*thing.export(), thing._default_value)
        if make_lock := _LOCKS.get(type(thing)):
            return make_lock, ()
        if isinstance(thing, tf.distribute.Strategy):
            return tf.distribute.get_strategy, ()
        if isinstance(thing, tf.types.experimental.PolymorphicFunction):
            return tf.function, (thing.python_function, thing.input_signature)
        if hub.has_assets(thing):
            return _with_assets, (type(thing), thing.get_config(), hub.assets_of(thing))
        if _has_custom_getattr(thing):
            *made, state, items, pairs = thing.__reduce_ex__(5)
            return *made, state, items, pairs, _fill
        return super().reducer_override(thing)


def _state_of(part: Any, large: set[int]) -> dict[str, Any]:
    """Return a part's attributes to pickle, without the values of the `large` variables."""
    state = {k: v for k, v in vars(part).items() if not k.startswith(_TRACKING) and k != "_reader"}
    if isinstance(part, keras.Layer):  # The losses of its last call belong to that call's graph.
        state |= {"_losses": [], "_loss_ids": set()}
    if isinstance(part, keras.Model):
        state |= {name: None for name in _NOT_COPIED if name in state}
    if isinstance(part, keras.Variable):
        state = {name: value for name, value in state.items() if name not in ("numpy", "assign")}
        value = None if id(part) in large else np.asarray(part.value.numpy())
        state["_value"] = value, part.value._unique_id
    return state


@dataclass(frozen=True)
class ObjectCopy:
    """A pickled model without its weights."""

    content: bytes  # The parts' attributes, one pickle after another.
    kinds: list[type]  # The parts' classes.
    ids: list[int]  # The parts' ids in the original.
    referred: list[Any]  # The classes, functions and outside variables, kept by reference.
    functional: list[type]  # Keras changes the bases of these when it first makes one.
    keys: tuple[str | None, ...] = ()  # The unique ids of the variables among the referred.

    @classmethod
    def of(cls, model: Any) -> ObjectCopy:
        slots = variables.slots_of(model)
        part_ids = {*map(id, [*model.variables, *model.metrics_variables, *slots])}
        part_ids |= {
            id(layer) for _, layer in variables.layers_by_path(model) if not hub.has_assets(layer)
        }
        large = {id(one) for one in (*model.weights, *slots) if len(one.shape)}
        writer = _Writer(file := io.BytesIO(), part_ids)
        writer.persistent_id(model)
        states: list[Any] = []  # Kept alive, since the pickler remembers objects by id.
        for part in writer.parts:
            states.append(_state_of(part, large))
            writer.dump(states[-1])
        parts = writer.parts
        kinds = [*map(type, parts)]
        functional = [
            k for k in kinds if issubclass(k, keras.Model) and issubclass(k, keras.Function)
        ]
        referred = writer.referred
        keys = tuple(map(_key_of, referred))
        copy = cls(file.getvalue(), kinds, [*map(id, parts)], referred, functional, keys)
        # A strategy's variables cannot be pickled.
        return copy.with_own_variables() if keras_internals.has_strategy(model) else copy

    def with_own_variables(self) -> ObjectCopy:
        """Return a recipe whose models do not share the outside variables with the original."""
        return replace(self, referred=outside_variables.unshared(self.referred, self.kinds, _clone))

    def make(self, slots: list[Any]) -> Any:
        """Return a copy with zero weights. Without the optimizers' `slots`, it cannot train."""
        for kind in self.functional:
            if not issubclass(kind, keras.Function):
                inject_functional_model_class(kind)
        parts: list[Any] = [object.__new__(kind) for kind in self.kinds]
        referred = self.referred

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: Any) -> Any:
                return (parts if number[0] else referred)[number[1]]

        reader = Reader(io.BytesIO(self.content))
        with tf.init_scope():
            for part in parts:
                vars(part).update(reader.load())
            model = parts[0]
            held = variables.slots_of(model)
            given = dict(zip(map(id, held), slots or [np.zeros(0)] * len(held), strict=True))
            keys = dict(_initialized(p, given) for p in parts if isinstance(p, keras.Variable))
        pairs = zip(self.keys, map(_key_of, referred), strict=False)
        keys |= {old: new for old, new in pairs if old and new}
        ids = {str(old): id(part) for old, part in zip(self.ids, parts, strict=True)}
        for part in parts:
            _renumber(part, ids, keys)
        moved = [part.settle() for part in parts if isinstance(part, ShardedEmbedding)]
        if any(moved):
            optimizers.start_afresh(model)
        return model


def _key_of(thing: Any) -> str | None:
    value = thing.value if isinstance(thing, keras.Variable) else thing
    return value._unique_id if isinstance(value, tf.Variable) else None


def _clone(variable: Any, copied: Callable[[Any], Any]) -> Any:
    """Return an equal variable. It is a plain one, also in the scope of a strategy."""
    if isinstance(variable, tf.Variable):
        name = variable.name.partition(":")[0]
        with tf.init_scope():
            return ResourceVariable(variable.numpy(), variable.trainable, name=name)
    made = object.__new__(type(variable))
    state = {k: v for k, v in vars(variable).items() if not k.startswith(_TRACKING)}
    vars(made).update(state, _value=copied(variable.value))
    return made


def _initialized(variable: Any, given: dict[int, Any]) -> tuple[str, str]:
    """Give a copied variable its TensorFlow variable, and return its old and new unique ids."""
    (value, key), variable._value = variable._value, None
    if value is None:
        value = given.get(id(variable))
        value = tf.zeros(variable._shape, variable.dtype) if value is None else value
    variable._shape = np.shape(value)
    variable._initialize(
        tf.cast(value, variable.dtype)
        if np.size(value)
        else tf.zeros(np.shape(value), variable.dtype)
    )
    return key, variable.value._unique_id


def _renumber(part: Any, ids: dict[str, int], keys: dict[str, str]) -> None:
    """Replace the original's ids and unique ids in a part's attributes with the copy's."""
    state = vars(part)
    if isinstance(part, tracking.Tracker):
        part.stored_ids = {name: {*map(id, held)} for name, (_, held) in part.config.items()}
    elif isinstance(part, keras.Function):
        pairs = (key.split("_", 1) for key in state["_nodes"])
        state["_nodes"] = {f"{ids[old]}_{rest}" for old, rest in pairs}
    elif isinstance(part, keras.Optimizer):
        for name in state.keys() & _KEYED_BY_VARIABLE:
            if isinstance(old := state[name], dict):
                state[name] = {keys.get(key, key): value for key, value in old.items()}
            else:
                state[name] = {keys.get(key, key) for key in old}
