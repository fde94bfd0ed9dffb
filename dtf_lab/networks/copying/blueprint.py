"""A Keras model as data from which another process can make an equal one.

A model made only of Keras's built-in layers is sent as its config. Any other is sent as a pickled
object, since a config leaves out what was set later. Either way the weights are sent separately.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import pickle
import random
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dtf_lab.common import pickling
from dtf_lab.common.errors import ArgumentError
from dtf_lab.common.overrides import overriding
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.tables.table import Table
from dtf_lab.networks import hub, keras_internals
from dtf_lab.networks.copying.growing import Growth
from dtf_lab.networks.copying.object_internals import ObjectCopy
from dtf_lab.networks.copying.plain_models import is_described_by_config
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.inspecting.variables import Path, layers_by_path
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.sharded_embedding import (
    SHARDS_TABLES,
    ShardedEmbedding,
    hold_tables,
    tables_of,
)
from dtf_lab.networks.state import UNTRACKED

_USE_A_FUNCTION = "Pass a function that builds and compiles the model instead of the model itself."
_PICKLING_ERRORS = TypeError, ValueError, RuntimeError, pickle.PickleError, tf.errors.OpError
_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")


@dataclass(frozen=True)
class KerasDefaults:
    """Keras's global settings, carried from the caller to wherever its model is built."""

    values: dict[str, Any]
    shards_tables: bool | None = None

    @classmethod
    def current(cls) -> KerasDefaults:
        values = {name: getattr(keras.config, name)() for name in _KERAS_SETTINGS}
        return cls(values | {"dtype_policy": values["dtype_policy"].name})

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        before = KerasDefaults.current().values
        changed = [name for name in _KERAS_SETTINGS if before[name] != self.values[name]]
        try:
            for name in changed:
                getattr(keras.config, f"set_{name}")(self.values[name])
            with overriding(SHARDS_TABLES, self.shards_tables):
                yield
        finally:
            for name in changed:
                getattr(keras.config, f"set_{name}")(before[name])


@contextlib.contextmanager
def _uniquely_named(objects: list[Any]) -> Iterator[dict[str, Any]]:
    """Rename lambdas and functions of equal names for a while, since Keras stores them by name."""
    named: dict[str, Any] = {}
    renamed: list[tuple[Any, str]] = []
    try:
        for number, thing in enumerate(objects):
            clashes = thing.__name__ == "<lambda>" or thing.__name__ in named
            if isinstance(thing, types.FunctionType) and clashes:
                renamed.append((thing, thing.__name__))
                thing.__name__ = f"function_{number}"
            named[thing.__name__] = named[keras.saving.get_registered_name(thing)] = thing
        yield named
    finally:
        for thing, name in renamed:
            thing.__name__ = name


def loadable(thing: Any) -> Any:
    """Wrap a class whose `__init__` takes no `**kwargs`, so that Keras can load its config."""
    bases = keras.Layer | keras.Metric | keras.Loss
    if not isinstance(thing, type) or not issubclass(thing, bases):
        return thing
    accepted = inspect.signature(inspect.getattr_static(thing, "__init__")).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return thing
    inherited = {"name", "trainable", "dtype", "reduction"} - set(accepted)

    class Loader:
        @staticmethod
        def from_config(config: dict[str, Any]) -> Any:
            return thing.from_config({k: v for k, v in config.items() if k not in inherited})

    return Loader


@dataclass(frozen=True)
class _LayerState:
    """What a layer's config leaves out."""

    trainable: bool
    values: list[tuple[bool, str, Any]]
    vocabulary: dict[str, Any]
    assets: dict[str, bytes]
    table: Table | None
    seeds: list[Any]

    @classmethod
    def of(cls, layer: Any) -> _LayerState:
        vocabulary = {}
        if keras_internals.learns_vocabulary(layer) and int(layer.lookup_table.size()):
            vocabulary["vocabulary"] = layer.get_vocabulary(include_special_tokens=False)
            if layer.output_mode == "tf_idf":
                vocabulary = {
                    "vocabulary": layer.get_vocabulary(),
                    "idf_weights": layer.idf_weights.numpy(),
                }
        values = [
            (v.trainable, v.path, np.asarray(v.numpy()))
            for v in keras_internals.own_variables(layer)
        ]
        table = next(iter(tables_of(layer)), None) if isinstance(layer, ShardedEmbedding) else None
        seeds = [one.state.numpy() for one in keras_internals.own_seed_generators(layer)]
        return cls(layer.trainable, values, vocabulary, hub.assets_of(layer), table, seeds)


@dataclass
class Blueprint:
    """A recipe for a network: a `builder` function, Keras configs, or the `whole` pickled object.

    Attributes:
        objects: The user's classes and functions that the configs name.
        layers: Each layer's weights and other state, by its path.
        optimizer_values: The optimizer's variables. With no scalar among them, only its slots.
        undecayed: For each optimizer, the weights and the pattern that weight decay leaves out.
        tables: The sharded tables of a fit's result, in the order of the layers.
        plain_loss: Whether the reported loss leaves out the regularization.
        is_built: Whether the network has all its weights before a step is traced.
        add_prior: Adds regularizers for this fit alone, given the network and `new_parts`.
        callback_variables: The original's scalar and untracked variables, which a callback may
            hold and set.
        random_state: That of the caller's `random` module, if some layers are not built yet.
            Initializers that are made in `build` draw their seeds from it.
    """

    builder: Callable[[Encoding], Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    compile_config: dict[str, Any] = field(default_factory=dict)
    whole: ObjectCopy | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    layers: dict[Path, _LayerState] = field(default_factory=dict)
    optimizer_values: list[Any] = field(default_factory=list)
    undecayed: list[tuple[list[int], str]] = field(default_factory=list)
    defaults: KerasDefaults = field(default_factory=KerasDefaults.current)
    tables: tuple[Table, ...] = ()
    plain_loss: bool = False
    is_built: bool = False
    add_prior: Callable[[Any, Callable[[Any], Any]], None] | None = None
    callback_variables: dict[str, Any] = field(default_factory=dict)
    growth: Growth = field(default_factory=Growth)
    random_state: tuple[Any, ...] | None = None

    @classmethod
    def weights_of(cls, network: Any, optimizer: Any) -> Blueprint:
        """Take a trained network's weights, to fill into one that is built anew.

        Adagrad's accumulators are taken too, since they keep the steps small for well-known ids.
        """
        layers = {
            path: _LayerState.of(layer)
            for path, layer in layers_by_path(network)
            if not getattr(layer, "DERIVED", False)
        }
        has_sums = isinstance(optimizer, keras.optimizers.Adagrad) and optimizer.built
        weights = network.trainable_variables if has_sums else []
        sums = [keras_internals.adagrad_squares(optimizer, one).numpy() for one in weights]
        return cls(layers=layers, optimizer_values=sums)

    @classmethod
    def of(
        cls,
        model: Any,
        builder: Callable[[Encoding], Any] | None = None,
        trains: bool = True,
        reseeds: bool = False,
    ) -> Blueprint:
        """Copy a Keras model. If that cannot be done, fall back on the `builder` that made it.

        A config leaves out the seeds that the initializers have drawn, so an unbuilt model goes by
        its config only if the fit `reseeds` them anyway.
        """
        require_tensorflow()
        if trains:
            require_trainable(model)
        layers = {path: _LayerState.of(layer) for path, layer in layers_by_path(model)}
        slots = [v.numpy() for v in variables.slots_of(model)] if trains else []
        settable = _settable_variables(model) if trains else {}
        if (model.built or reseeds) and is_described_by_config(model):
            with contextlib.suppress(NotImplementedError, TypeError, ValueError):
                values = slots if trains and model.optimizer.built else []
                described = cls.described(model)
                return replace(
                    described, layers=layers, optimizer_values=values, callback_variables=settable
                )
        try:
            whole = ObjectCopy.of(model)
            pickling.pack(whole.referred)
        except _PICKLING_ERRORS as error:
            if builder is not None:
                return cls(builder=builder, layers=layers, optimizer_values=slots)
            cause = " ".join(str(error).split())[:200]
            raise ArgumentError(
                f"This model cannot be copied: {cause}. {_USE_A_FUNCTION}"
            ) from error
        return cls(
            whole=whole,
            layers=layers,
            optimizer_values=slots,
            callback_variables=settable,
            random_state=_random_state_for(model) if trains else None,
        )

    @classmethod
    def described(cls, model: Any) -> Blueprint:
        """Take a model's configs, without any weights."""
        with _uniquely_named(user_code.custom_objects(model)) as objects:
            config = keras.saving.serialize_keras_object(model)
            compile_config = config.pop("compile_config", None) or model.get_compile_config() or {}
            if compile_config:
                compile_config["optimizer"] = keras.saving.serialize_keras_object(model.optimizer)
            if "jit_compile" in compile_config:
                compile_config["jit_compile"] = keras_internals.asks_for_xla(model)
        undecayed = optimizers.decay_exclusions(model)
        return cls(
            config=config, compile_config=compile_config, objects=objects, undecayed=undecayed
        )

    @property
    def nbytes(self) -> int:
        weights = (value for layer in self.layers.values() for _, _, value in layer.values)
        return sum(value.nbytes for value in (*weights, *self.optimizer_values, *self.tables))

    def configs(self) -> dict[str, Any]:
        """Return the fields from which a checkpoint builds the network again, as JSON values."""
        names = "config", "compile_config", "undecayed"
        return json.loads(json.dumps({name: getattr(self, name) for name in names}))

    def without_weights(self) -> Blueprint:
        """Drop the weights, for a process that has built its model already."""
        return replace(self, layers={}, optimizer_values=[], callback_variables={})

    def with_own_variables(self) -> Blueprint:
        """Return the recipe for a copy in the original's process, where no pickle parts the two."""
        return replace(self, whole=self.whole and self.whole.with_own_variables())

    def instantiate(self, encoding: Encoding | None) -> Any:
        """Return a compiled model. If it is not built yet, call `fill` again once it is."""
        if self.builder is not None:
            assert encoding is not None
            model = self.builder(encoding)
            if not isinstance(model, keras.Model):
                raise ArgumentError(
                    f"The model function returned {type(model).__name__}, not a Keras 3 model."
                )
            require_trainable(model)
        elif self.whole:
            model = self.whole.make(self.optimizer_values)
        else:
            return self._from_configs()
        keras_internals.undo_automatic_xla(model)
        self.growth.enlarge(model)
        self.fill(model)
        if self.random_state:
            random.setstate(self.random_state)
        return model

    def _from_configs(self) -> Any:
        objects = {name: loadable(thing) for name, thing in self.objects.items()}
        with keras.saving.custom_object_scope(objects), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras warns of unbuilt layers, which tracing builds.
            # Keras changes the configs as it reads them.
            config, compile_config = copy.deepcopy((self.config, self.compile_config))
            try:
                model = keras.saving.deserialize_keras_object(config, safe_mode=False)
            except TypeError as error:
                cause = str(error).strip().rsplit("\n", 1)[-1][:200]
                raise ArgumentError(
                    f"Keras cannot copy this model: {cause}. {_USE_A_FUNCTION}"
                ) from error
            for layer, state in self._matched(model):
                if state.vocabulary:
                    layer.set_vocabulary(**state.vocabulary)
                if state.assets:
                    hub.restore_assets(layer, state.assets)
            self.growth.enlarge(model)
            self.fill(model)
            if compile_config:
                model.compile(**keras.saving.deserialize_keras_object(compile_config))
        return model

    def require_equal(self, model: Any) -> None:
        """Refuse a built copy in which a layer has weights of other shapes than the original's."""
        copied = dict(layers_by_path(model))
        for path, state in self.layers.items() if self.growth == Growth() else ():
            layer = copied.get(path)
            own = keras_internals.own_variables(layer) if layer else []
            same = [tuple(v.shape) for v in own] == [value.shape for *_, value in state.values]
            if state.values and not (same or isinstance(layer, ShardedEmbedding)):
                raise ArgumentError(
                    f"The copy of the model has other weights than the model, at "
                    f"{state.values[0][1]}. {_USE_A_FUNCTION}"
                )

    def _matched(self, model: Any) -> list[tuple[Any, _LayerState]]:
        found = layers_by_path(model)
        return [(layer, self.layers[path]) for path, layer in found if path in self.layers]

    def fill(self, model: Any) -> None:
        """Copy the weights and the frozen flags into whatever layers are built."""
        for layer, state in self._matched(model):
            keras_internals.flag_trainable(layer, state.trainable)
            own = keras_internals.own_variables(layer)
            for variable, (trainable, path, value) in zip(own, state.values, strict=False):
                variable.trainable = trainable
                if isinstance(layer, ShardedEmbedding):
                    table = state.table and replace(state.table, rows=layer.input_dim)
                    shape = layer.input_dim, layer.output_dim
                    layer.fill(table or self.growth.fitted(layer, shape, value))
                else:
                    variable.assign(self.growth.fitted(layer, tuple(variable.shape), value))
                keras_internals.set_path(variable, path)  # Some optimizers select by path.
            for seeds, value in zip(
                keras_internals.own_seed_generators(layer), state.seeds, strict=False
            ):
                seeds.state.assign(value)
            if own and state.values and isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()
        hold_tables(model, self.tables)

    def new_parts(self, model: Any) -> Callable[[Any], Any]:
        """Return a function that masks the parts which `growth` has added to a weight."""
        old: dict[int, tuple[int, ...]] = {}
        for layer, state in self._matched(model):
            pairs = zip(keras_internals.own_variables(layer), state.values, strict=False)
            old |= {id(variable): value.shape for variable, (*_, value) in pairs}
        return lambda weight: self.growth.added(old[id(weight)], tuple(weight.shape))

    def build_optimizer(self, model: Any) -> None:
        optimizer = getattr(model, "optimizer", None)
        if optimizer is None or optimizer.built:
            return
        optimizers.exclude_from_decay(model, self.undecayed)
        optimizer.build(model.trainable_variables)
        held = optimizer.variables
        if all(map(np.ndim, self.optimizer_values)):
            held = [variable for variable in held if len(variable.shape)]
        if len(held) != len(self.optimizer_values):
            return
        # `set_weights` of a LossScaleOptimizer would skip its inner optimizer.
        for variable, value in zip(held, self.optimizer_values, strict=True):
            if variable.shape == np.shape(value):
                variable.assign(value)
            # A table that has moved to or from the ps nodes starts with a fresh optimizer state.
            elif variable.shape[1:] == np.shape(value)[1:] and 1 < len(value) < variable.shape[0]:
                variable.assign(np.concatenate([value, variable[len(value) :]]))  # It has grown.


def _settable_variables(model: Any) -> dict[str, Any]:
    return {
        name: one
        for name, one in variables.state_of(model).items()
        if name.startswith(UNTRACKED)
        or (not (len(one.shape) or one.trainable) and "float" in one.dtype)
        # A strategy's variables cannot be pickled for a detached run.
        if not isinstance(one.value, tf.distribute.DistributedValues)
    }


def _random_state_for(model: Any) -> tuple[Any, ...] | None:
    unbuilt = [layer for layer in keras_internals.all_layers(model) if not layer.built]
    state = random.getstate()
    # Keras's layers draw their seeds when they are made. The user's may draw them in `build`, and
    # the next model must not get the same ones.
    if not all(user_code.is_library(type(layer)) for layer in unbuilt):
        random.seed(random.getrandbits(64))
    return state if unbuilt else None


def require_tensorflow() -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ArgumentError(
            f"dtf_lab needs Keras's TensorFlow backend, and this process uses {backend}. Set "
            "KERAS_BACKEND=tensorflow before Keras is imported."
        )


def require_trainable(model: Any) -> None:
    overrides = (vars(kind)["fit"] for kind in type(model).__mro__ if "fit" in vars(kind))
    user_fits = [
        fit for fit in overrides if not user_code.is_library(fit) and not hub.is_from_hub(fit)
    ]
    if not all(map(user_code.only_delegates, user_fits)):
        raise ArgumentError(
            f"{type(model).__name__} has a fit of its own, which does more than call Keras's and "
            "would be skipped here. Move what it does into layers, train_step, a callback or a "
            "transform, and remove it."
        )
    if not model.compiled and not variables.optimizers_of(model):
        raise ArgumentError("The model is not compiled. Call model.compile(optimizer, loss) first.")
