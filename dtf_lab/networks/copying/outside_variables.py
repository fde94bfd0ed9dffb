"""Copy the variables that a model uses without tracking them, and the functions that hold them.

A class cannot be copied without changing the model's type, so a variable that a class's own code
names, such as a global one in `call`, stays shared.
"""

from __future__ import annotations

import copy
import types
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from dtf_lab.networks.inspecting import user_code

Copier = Callable[[Any], Any]


def _held_by(thing: Any) -> Iterable[Any]:
    if isinstance(thing, keras.Variable):
        return [thing.value]
    if isinstance(thing, tf.types.experimental.PolymorphicFunction):
        return [thing.python_function]
    if isinstance(thing, dict):
        return thing.values()
    if isinstance(thing, list | tuple):
        return thing
    if isinstance(thing, keras.Loss | keras.Regularizer):
        return [type(thing), *vars(thing).values()]
    if isinstance(thing, types.FunctionType) and not user_code.is_library(thing):
        return user_code.used_by(thing)
    if isinstance(thing, type) and not user_code.is_library(thing):
        return [*vars(thing).values(), *thing.__bases__]
    return ()


def _closure(first: Iterable[Any], following: Callable[[Any], Iterable[Any]]) -> dict[int, Any]:
    found, pending = {}, list(first)
    while pending:
        thing = pending.pop()
        if id(thing) not in found and not isinstance(thing, str | int | float | None):
            found[id(thing)] = thing
            pending.extend(following(thing))
    return found


def _leading_to_variables(referred: list[Any], kinds: list[type]) -> dict[int, Any]:
    """Return by id the variables that can be copied, and all through which they are reached."""
    reached = _closure([*referred, *kinds], _held_by).values()
    shared = _closure((one for one in reached if isinstance(one, type)), _held_by)
    holders = defaultdict(list)
    for holder in reached:
        for held in _held_by(holder):
            holders[id(held)].append(holder)
    loose = (one for one in reached if isinstance(one, tf.Variable) and id(one) not in shared)
    return _closure(loose, lambda thing: holders[id(thing)])


def _names_in(code: types.CodeType) -> set[str]:
    inner = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def unshared(
    referred: list[Any], kinds: list[type], clone: Callable[[Any, Copier], Any]
) -> list[Any]:
    """Return `referred` with copies of its variables. `kinds` are the model's other classes."""
    affected, copies = _leading_to_variables(referred, kinds), dict[int, Any]()

    def copied(thing: Any) -> Any:
        if id(thing) not in affected or id(thing) in copies:
            return copies.get(id(thing), thing)
        made: Any
        if isinstance(thing, tf.Variable | keras.Variable):
            made = clone(thing, copied)
        elif isinstance(thing, tf.types.experimental.PolymorphicFunction):
            made = tf.function(copied(thing.python_function), thing.input_signature)
        elif isinstance(thing, types.FunctionType):
            made = copied_function(thing)
        elif isinstance(thing, tuple):
            items = map(copied, thing)
            made = thing.__class__(*items) if hasattr(thing, "_fields") else tuple(items)
        else:  # It is known before it is filled, since it may lead back to itself.
            made = copies[id(thing)] = copy.copy(thing)
            held = made if isinstance(made, dict | list) else vars(made)
            for key in list(held) if isinstance(held, dict) else range(len(held)):
                held[key] = copied(held[key])
        return copies.setdefault(id(thing), made)

    def copied_function(old: types.FunctionType) -> types.FunctionType:
        names = _names_in(old.__code__) | {"__builtins__", "__name__", "__package__"}
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        scope = {name: old.__globals__[name] for name in names & old.__globals__.keys()}
        new = copies[id(old)] = types.FunctionType(old.__code__, scope, old.__name__, None, cells)
        scope.update({name: copied(value) for name, value in scope.items()})
        for cell, original in zip(cells, old.__closure__ or (), strict=True):
            if original != types.CellType():  # It is not empty.
                cell.cell_contents = copied(original.cell_contents)
        new.__defaults__ = tuple(map(copied, old.__defaults__ or ()))
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
        vars(new).update(vars(old))
        return new

    return [*map(copied, referred)]
