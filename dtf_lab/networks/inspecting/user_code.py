"""Find the user's classes, functions and variables in a model."""

from __future__ import annotations

import ast
import contextlib
import inspect
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from dtf_lab.networks import keras_internals

_LIBRARIES = ("keras", "tensorflow", "builtins", "numpy", "functools", "collections")
_HARMLESS_CALLS = {"print", "debug", "info", "warning", "time", "perf_counter", "monotonic"}


def is_library(thing: Any) -> bool:
    return (getattr(thing, "__module__", "") or "").split(".")[0] in _LIBRARIES


def custom_objects(model: Any) -> list[Any]:
    """Return the user's classes and functions that the model refers to."""
    found: dict[int, Any] = {}
    seen: dict[int, Any] = {}
    pending = [model, keras_internals.compile_arguments(model)]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, types.FunctionType):
            if not is_library(item):
                found[id(item)] = item
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list | tuple | set):
            pending.extend(item)
        elif not isinstance(item, type) and hasattr(type(item), "get_config"):
            if not is_library(type(item)):
                found[id(type(item))] = type(item)
            pending.extend(v for k, v in vars(item).items() if k not in ("call", "build"))
    return list(found.values())


def used_by(function: Any) -> list[Any]:
    """Return a function's default arguments, its closure's values and the globals that it names."""
    found = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    names = () if is_library(function) else function.__code__.co_names
    return found + [function.__globals__[name] for name in names if name in function.__globals__]


def _reachable(model: Any) -> Iterator[Any]:
    """Yield what the model reaches by attributes and code, skipping metrics and other models."""
    is_model = isinstance(model, keras.Layer)  # Or else it is an optimizer.
    layer_ids = {id(layer) for layer in keras_internals.all_layers(model)} if is_model else ()
    pending: list[Any] = [model, keras_internals.compile_arguments(model)]
    seen: dict[int, Any] = {}
    for item in pending:
        if id(item) in seen or isinstance(item, keras.Metric | str | int | float | None):
            continue
        seen[id(item)] = item
        yield item
        item = getattr(item, "python_function", item) if callable(item) else item
        if isinstance(item, types.FunctionType) and not is_library(item):
            pending += used_by(item)
        elif isinstance(item, dict | list | tuple):
            # With `+=`, TensorFlow's wrapper of a container would make a new list, or raise.
            pending.extend(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, type) and not is_library(item) and hasattr(item, "get_config"):
            pending += [vars(item)[name] for name in sorted(vars(item)) if name[:2] != "__"]
        elif id(item) in layer_ids or isinstance(
            item, keras.Loss | keras.Optimizer | keras.Regularizer
        ):
            held = (value for name, value in vars(item).items() if not name.startswith("_self_"))
            pending += [type(item), *held]


def untracked_variables(model: Any) -> list[Any]:
    """Return the variables that Keras does not track: a `tf.Variable`, or one in a closure."""
    found = list(_reachable(model))
    optimizers = [one for one in found if isinstance(one, keras.Optimizer)]
    slots = [variable for optimizer in optimizers for variable in optimizer.variables]
    ids = {id(variable.value) for variable in (*model.variables, *model.metrics_variables, *slots)}
    untracked = [_as_keras(one) for one in found if isinstance(one, tf.Variable | keras.Variable)]
    return list({id(v.value): v for v in untracked if id(v.value) not in ids}.values())


def untracked_slots(optimizer: Any) -> list[Any]:
    """Return the variables that an optimizer holds and does not list, as a wrapped Nadam does."""
    known = (*optimizer.variables, *keras_internals.optimized(optimizer))
    ids = {id(getattr(variable, "value", variable)) for variable in known}
    held = (one for one in _reachable(optimizer) if isinstance(one, tf.Variable | keras.Variable))
    return [one for one in map(_as_keras, held) if id(one.value) not in ids]


def _as_keras(variable: Any) -> Any:
    if isinstance(variable, keras.Variable):
        return variable
    if not hasattr(variable, "dtf_lab_wrapper"):
        options = {"dtype": variable.dtype.name, "trainable": False, "name": "loose"}
        with tf.init_scope():
            variable.dtf_lab_wrapper = keras.Variable(variable, **options)
    return variable.dtf_lab_wrapper


def _is_fit(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "fit"


def only_delegates(fit: Any) -> bool:
    """Whether an override of `fit` hands its arguments to Keras's unchanged, and at most prints."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(fit))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    nodes = [node for statement in getattr(function, "body", ()) for node in ast.walk(statement)]
    parameters, calls = inspect.signature(fit).parameters, [*filter(_is_fit, nodes)]
    if len(calls) != 1 or not isinstance(call := calls[0], ast.Call):
        return False
    given = [getattr(one, "value", one) for one in (*call.args, *call.keywords)]
    if not all(isinstance(one, ast.Name) and one.id in parameters for one in given):
        return False
    for node in nodes:
        if isinstance(node, ast.For | ast.While | ast.With):
            return False
        changed = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if changed and (not isinstance(node, ast.Name) or node.id in parameters):
            return False
        if isinstance(node, ast.Call) and node is not call:
            name = getattr(node.func, "id", getattr(node.func, "attr", ""))
            if name not in (*_HARMLESS_CALLS, "super", "len", "type"):
                return False
    usual = inspect.signature(keras.Model.fit).parameters
    optional = (one for one in parameters.values() if one.default is not one.empty)
    return all(
        one.name == "verbose" or one.default == getattr(usual.get(one.name), "default", ...)
        for one in optional
    )
