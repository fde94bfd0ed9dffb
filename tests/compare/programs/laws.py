"""What must hold between a program's run under Keras and its run on a cluster."""

import contextlib
import itertools

import numpy as np

from dtf_lab.common.errors import TrainingFailed
from tests.compare.programs.heads import PER_PART
from tests.compare.programs.program import Table
from tests.compare.programs.running import run, scores
from tests.compare.programs.trainers import PlainKeras
from tests.compare.survey import Invalid


def _close(a, b):
    a, b = np.asarray(a, float), np.asarray(b, float)
    return a.shape == b.shape and np.allclose(a, b, rtol=2e-4, atol=3e-5, equal_nan=True)


def _short(value):
    return np.round(np.ravel(np.asarray(value, float))[:4], 4).tolist()


def _arrays(what, theirs, ours, values=True):
    if [np.shape(one) for one in theirs] != [np.shape(one) for one in ours]:
        yield f"{what}: {len(ours)} arrays with other shapes than Keras's {len(theirs)}"
    elif values:
        for place, (a, b) in enumerate(zip(theirs, ours, strict=True)):
            if not _close(a, b):
                gap = f"they are up to {np.abs(np.subtract(a, b, dtype=float)).max():.2g} apart"
                yield f"{what}: number {place} is {_short(b)}, where Keras has {_short(a)}, {gap}"
                return


def _logs(what, theirs, ours, values=True, but=()):
    if set(theirs) != set(ours):
        yield f"{what}: the names are {sorted(ours)}, where Keras has {sorted(theirs)}"
        return
    for name, wanted in theirs.items():
        found = ours[name]
        if np.shape(wanted) != np.shape(found):
            yield f"{what}: {name} has shape {np.shape(found)}, and not {np.shape(wanted)}"
        elif values and not any(part in name for part in but) and not _close(wanted, found):
            yield f"{what}: {name} is {_short(found)}, where Keras has {_short(wanted)}"


def _logs_of(program, what, theirs, ours):
    skipped = PER_PART if program.on_several else ()
    return itertools.islice(_logs(what, theirs, ours, program.has_keras_values, skipped), 1)


def _result_history(program, theirs, ours):
    frame = ours.result.history
    columns = {name: list(frame[name]) for name in theirs.history if name in frame}
    for name, values in columns.items():  # It has NaN in the epochs without validation.
        if len(values) > len(theirs.history[name]):
            validated = _validated(program, theirs.epochs)
            columns[name] = list(itertools.compress(values, validated))
    yield from _logs_of(program, "result's history", theirs.history, columns)
    if (epochs := getattr(ours.result, "epoch", None)) != theirs.epochs:
        yield f"result's epochs: {epochs}, where Keras has {theirs.epochs}"
        return
    losses = frame["loss"]
    if not _close([losses[0], losses[-1]], [losses.iloc[0], losses.iloc[-1]]):
        yield "result's history: its rows are not counted by position"


def _validated(program, epochs):
    freq = program.validation.freq if program.validation else 1
    return [(n + 1) in freq if isinstance(freq, tuple) else (n + 1) % freq == 0 for n in epochs]


def _fit(program, theirs, ours):
    exact = program.has_keras_values
    yield from _arrays("weights", theirs.weights, ours.weights, exact)
    yield from _arrays("result's weights", ours.weights, ours.result.model.get_weights())
    if not program.may_train_locally:
        if ours.iterations != theirs.iterations:
            yield f"updates: {ours.iterations}, where Keras makes {theirs.iterations}"
        yield from _arrays("optimizer", theirs.optimizer, ours.optimizer, exact)
    if ours.epochs != theirs.epochs:
        yield f"model.history: the epochs are {ours.epochs}, where Keras has {theirs.epochs}"
    else:
        yield from _logs_of(program, "model.history", theirs.history, ours.history)
    yield from _result_history(program, theirs, ours)


def _hooks(program, theirs, ours):
    if program.may_train_locally:
        theirs, ours = ([one for one in notes if "batch" not in one[0]] for notes in (theirs, ours))
    for place, (a, b) in enumerate(itertools.zip_longest(theirs, ours, fillvalue=("nothing",))):
        if a[:2] != b[:2]:
            yield f"hooks: call {place} is {b[:2]}, where Keras has {a[:2]}"
            return
        if wrong := list(_logs_of(program, f"logs at {a[:2]}", a[2], b[2])):
            yield from wrong
            return


def _afterwards(program, trainer, theirs, ours):
    """Compare `evaluate` or `predict` for the same weights."""
    theirs.model.set_weights(ours.model.get_weights())
    wanted, found = (
        scores(program, PlainKeras(), theirs.model),
        scores(program, trainer, ours.model),
    )
    draws = "monte carlo" in program.network.middle
    yield from _logs(program.then, wanted, found, values=not draws)
    if draws and program.then == "predict":
        first, second = (
            next(iter(one.values())) for one in (found, scores(program, trainer, ours.model))
        )
        if np.array_equal(first, second):
            yield "predict: dropout that stays on drew the same twice"


def _lines(seen):
    return sum("loss" in line for line in seen.printed.splitlines())


def _with_nan(program, trainer):
    """Where Keras trains on with NaN in its weights, a fit may fail instead."""
    with contextlib.suppress(TrainingFailed):
        if all(np.isfinite(one).all() for one in run(program, trainer).fits[-1].weights):
            yield "weights: they are finite, where Keras's are not"


def differences(program, trainer):
    """Yield a sentence for each way in which the trainer departs from Keras."""
    try:
        theirs = run(program, PlainKeras())
    except Exception as error:
        raise Invalid from error
    if not all(np.isfinite(one).all() for one in theirs.fits[-1].weights):
        yield from _with_nan(program, trainer)
        return
    ours = run(program, trainer)
    for number, (wanted, found) in enumerate(zip(theirs.fits, ours.fits, strict=True)):
        yield from ("second fit, " * number + one for one in _fit(program, wanted, found))
    yield from _hooks(program, theirs.notes, ours.notes)
    if ours.dataset_hooks != theirs.dataset_hooks:
        yield f"dataset's hooks: {ours.dataset_hooks}, where Keras has {theirs.dataset_hooks}"
    if ours.checkpoints != theirs.checkpoints and not program.may_train_locally:
        yield f"checkpoints: {ours.checkpoints}, where Keras writes {theirs.checkpoints}"
    if program.verbose and _lines(ours) < len(theirs.fits[0].epochs):
        yield f"verbose=2: {_lines(ours)} lines for {len(theirs.fits[0].epochs)} epochs"
    if program.then and program.then.startswith(("evaluate", "predict")):
        yield from _afterwards(program, trainer, theirs, ours)
    shuffled = isinstance(program.data, Table) and program.data.shuffle
    if shuffled and not (program.disturbance or program.may_train_locally):
        again = run(program, trainer).fits[0].weights
        if any(_arrays("", ours.fits[0].weights, again)):
            yield "seed: a second run under the same seed gave other weights"
