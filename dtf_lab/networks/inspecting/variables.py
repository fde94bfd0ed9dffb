"""Name a model's variables by their position, since Keras's names differ between processes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from dtf_lab.networks import keras_internals
from dtf_lab.networks.inspecting import user_code
from dtf_lab.networks.state import OPTIMIZER, SEEDS, UNTRACKED, WEIGHTS

Path = tuple[int, ...]
Variables = dict[str, Any]


def layers_by_path(layer: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, layer
    children = keras_internals.children(layer)
    children = [child for child in children if not isinstance(child, keras.layers.InputLayer)]
    for number, child in enumerate(children):
        yield from layers_by_path(child, (*path, number))


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+", "", name)


def _distinct(named: Iterable[tuple[str, Any]]) -> Variables:
    found: Variables = {}
    for wanted, variable in named:
        name, count = wanted, 1
        while name in found:
            count += 1
            name = f"{wanted}#{count}"
        found[name] = variable
    return found


def weights_of(model: Any) -> Variables:
    """Return the weights by name. "model/2/0/kernel" is in the first layer of the third layer."""
    names: dict[int, str] = {}
    for path, layer in layers_by_path(model):
        for variable in keras_internals.own_variables(layer):
            parts = WEIGHTS, *map(str, path), _unnumbered(variable.name)
            names.setdefault(id(variable), "/".join(parts))
    return _distinct((names.get(id(v), f"{WEIGHTS}/other"), v) for v in model.weights)


def optimizers_of(model: Any) -> dict[str, Any]:
    """Return the optimizers by name: the compiled one first, then those held as attributes."""
    found = {} if getattr(model, "optimizer", None) is None else {OPTIMIZER: model.optimizer}
    for attribute, value in sorted(vars(model).items()):
        if attribute.startswith("_self_unconditional_"):  # TensorFlow's lists, which a copy lacks.
            continue
        held = list(value.values()) if isinstance(value, dict) else value
        held = held if isinstance(held, list | tuple) else [held]
        for number, one in enumerate(held):
            if isinstance(one, keras.Optimizer) and not any(one is o for o in found.values()):
                place = "" if one is value else f".{number}"
                found[f"{OPTIMIZER}.{attribute}{place}"] = one
    return found


def main_optimizer(model: Any) -> Any:
    return next(iter(optimizers_of(model).values()))


def slots_of(model: Any) -> list[Any]:
    """Return the variables of all of the model's optimizers."""
    return [variable for one in optimizers_of(model).values() for variable in one.variables]


def _in_stored_order(model: Any) -> list[tuple[str, Any]]:
    """Checkpoints go by place. A model that is no copy has its optimizers as they were assigned."""
    assigned = [*map(id, vars(model).get("_self_unconditional_dependency_names", {}).values())]

    places = {key: place for place, key in enumerate(assigned)} | {
        id(getattr(model, OPTIMIZER, None)): -1
    }
    return sorted(
        optimizers_of(model).items(), key=lambda named: places.get(id(named[1]), len(places))
    )


def seed_states(model: Any) -> Variables:
    layers = keras_internals.all_layers(model)
    every = (seeds for layer in layers for seeds in keras_internals.own_seed_generators(layer))
    return {f"{SEEDS}/{number}": seeds.state for number, seeds in enumerate(every)}


def state_of(model: Any) -> Variables:
    """Return all variables that training changes, by name. Slots are named after their weights."""
    weights = weights_of(model)
    owners = {variable.path.replace("/", "_"): name for name, variable in reversed(weights.items())}

    def slot_name(variable: Any) -> str:
        words = variable.name.split("_")
        for count in range(len(words) - 1, 0, -1):
            if owner := owners.get("_".join(words[:count])):
                return f"{owner}/{'_'.join(words[count:])}"
        return _unnumbered(variable.name)

    untracked = {
        f"{UNTRACKED}/{n}": one for n, one in enumerate(user_code.untracked_variables(model))
    }
    slots = _distinct(
        (f"{prefix}/{slot_name(variable)}", variable)
        for prefix, optimizer in _in_stored_order(model)
        for variable in optimizer.variables
    )
    return weights | slots | untracked | seed_states(model)
