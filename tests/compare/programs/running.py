"""Runs a program, and notes all that its user could see."""

import contextlib
import io
from dataclasses import dataclass, field
from typing import Any

import keras

from tests.compare.inputs.readings import fresh_scene
from tests.compare.programs.arguments import fit_arguments
from tests.compare.programs.networks import STATEFUL_BATCH


@dataclass
class Fit:
    """The user's objects just after one call of `fit`."""

    result: Any
    weights: list
    optimizer: list
    iterations: int
    history: dict | None
    epochs: list | None

    @classmethod
    def of(cls, model, result):
        history = getattr(model, "history", None)
        optimizers = [model.optimizer, *([model.second] if hasattr(model, "second") else [])]
        return cls(
            result,
            model.get_weights(),
            [variable.numpy() for one in optimizers for variable in one.variables],
            int(model.optimizer.iterations.numpy()),
            history and dict(history.history),
            history and list(history.epoch),
        )


@dataclass
class Seen:
    model: Any
    fits: list = field(default_factory=list)
    notes: list = field(default_factory=list)
    dataset_hooks: list = field(default_factory=list)
    checkpoints: list = field(default_factory=list)
    printed: str = ""


def _fit_again(program, trainer, model):
    if program.then == "fine-tune":
        for layer in model.layers:
            layer.trainable = True
        program.network.compile(model)
    x, y, _ = program.network.arrays(12, 3)
    options = {"batch_size": STATEFUL_BATCH, "shuffle": False, "verbose": 0}
    return Fit.of(model, trainer.fit(program, model, [x, y], options))


def run(program, trainer):
    model, knob = program.network.build()
    seen, screen = Seen(model), io.StringIO()
    with fresh_scene(getattr(program.data, "seeded", True)) as scene:
        made = [one.build(model, knob, seen.notes, scene.folder) for one in program.callbacks]
        made += trainer.disturbing(program.disturbance)
        arguments, options = fit_arguments(program, scene, made)
        with contextlib.redirect_stdout(screen):
            seen.fits.append(Fit.of(model, trainer.fit(program, model, arguments, options)))
        seen.dataset_hooks, seen.printed = list(scene.hooks), screen.getvalue()
        seen.checkpoints = sorted(path.name for path in scene.folder.glob("*.h5"))
        if program.then in ("fit", "fine-tune"):
            seen.fits.append(_fit_again(program, trainer, model))
    return seen


def scores(program, trainer, model):
    """Return what `evaluate` or `predict` gives afterwards, by name."""
    x, y, _ = program.network.arrays(20, 4)
    size = STATEFUL_BATCH if program.network.stem == "stateful" else 6
    if program.then == "predict":
        outputs = trainer.predict(model, x, batch_size=size, verbose=0)
        return {f"output {path}": one for path, one in keras.tree.flatten_with_path(outputs)}
    if program.then == "evaluate":
        return trainer.evaluate(model, x, y, batch_size=size, verbose=0, return_dict=True)
    values = trainer.evaluate(model, x, y, size, 0, return_dict=False)
    return {f"value {path}": one for path, one in keras.tree.flatten_with_path(values)}
