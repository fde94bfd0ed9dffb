"""Whole Keras programs, and how closely a cluster must follow each."""

from dataclasses import replace

from hypothesis import strategies as st

from tests.compare.inputs.python import Generator
from tests.compare.inputs.readings import Reading, readings
from tests.compare.inputs.tf_data import TfData
from tests.compare.programs.callbacks import callbacks
from tests.compare.programs.networks import PENALTIES, STATEFUL_BATCH, Network, networks, one_in
from tests.compare.records import Record


class Table(Record):
    """Arrays that are passed as `x` and `y`."""

    rows: int
    batch_size: int | None = None
    epochs: int = 1
    steps_per_epoch: int | None = None
    shuffle: bool = False
    has_nan: bool = False


class Validation(Record):
    kind: str
    steps: int | None = None
    freq: int | tuple = 1
    batch_size: int | None = None


class Disturbance(Record):
    """Kills the worker of that `number`, or scales to that `number` of workers."""

    action: str
    number: int
    moment: str


class Program(Record):
    network: Network
    data: Table | Reading
    workers: int | None = None
    weights: str | None = None
    validation: Validation | None = None
    callbacks: tuple = ()
    initial_epoch: int = 0
    positional: bool = False
    verbose: int = 0
    then: str | None = None
    disturbance: Disturbance | None = None

    @property
    def on_several(self):
        return (self.workers or 1) > 1

    @property
    def may_train_locally(self):
        """Whether the user names several workers for a step whose gradients do not add up."""
        network = self.network
        losses = [head for head in network.heads if head.trained]
        summed = {head.reduction in ("sum", None) for head in losses}
        if network.step == "compute_loss" or PENALTIES & set(network.middle):
            summed.add(False)
        by_weight = any(head.reduction == "mean_with_sample_weight" for head in losses)
        return self.on_several and (
            len(summed) > 1
            or (by_weight and self.weights is not None)
            or network.step == "two optimizers"
            or any(head.task == "in-batch" for head in losses)
        )

    @property
    def has_keras_order(self):
        return not self.data.shuffle if isinstance(self.data, Table) else self.data.facts.known

    @property
    def has_keras_values(self):
        middle = set(self.network.middle)
        return (
            self.has_keras_order
            and not self.may_train_locally
            and not (self.workers != 1 and middle & {"dropout", "monte carlo"})
            and not (self.on_several and "batch norm" in middle)
        )


@st.composite
def _tables(draw, network):
    epochs = draw(st.sampled_from([2, 2, 3, 1]))
    if network.stem == "stateful":
        return Table(STATEFUL_BATCH * draw(st.integers(3, 9)), STATEFUL_BATCH, epochs)
    size = draw(st.sampled_from([None, None, 5, 6, 8, 12, 16]))
    rows = (size or 32) * draw(st.integers(2, 6)) + draw(st.sampled_from([0, 1, 2, 3]))
    steps = draw(st.sampled_from([None] * 6 + [2, 3]))
    return Table(rows, size, epochs, steps, draw(one_in(5)), draw(one_in(25)))


@st.composite
def _validations(draw, network, on_arrays):
    if network.stem == "stateful":
        return Validation("arrays")
    kinds = ["arrays", "dataset", *["split"] * 3 * on_arrays]
    kinds += ["weighted arrays"] * _has_weights_by_row(network)
    kind = draw(st.sampled_from(kinds))
    return Validation(
        kind,
        None if kind == "split" else draw(st.sampled_from([None, None, 1])),
        draw(st.sampled_from([1, 1, 1, 2, (1, 3)])),
        None if kind == "dataset" else draw(st.sampled_from([None, None, 7])),
    )


_KINDS = ("tf.data",) * 4 + ("PyDataset",) * 3 + ("generator",)
_readings = readings(_KINDS).filter(lambda one: one.facts.known or one.facts.sized)
_AFTERWARDS = [None, "fit", "fit", "evaluate", "evaluate a list", "predict", "predict"]


def _has_weights_by_row(network):
    return all(head.task != "one-hot sequence" for head in network.heads)


def _weights(network, data):
    first, *others = network.heads
    by_row, source = _has_weights_by_row(network), getattr(data, "input", None)
    has_classes = not others and first.task.startswith(("binary", "class", "one-hot"))
    # Keras weighs no classes in a generator, and those of sequences only in a tf.data pipeline.
    supported = not isinstance(source, Generator) and (by_row or isinstance(source, TfData))
    return st.sampled_from(
        [None, None] + ["sample"] * by_row + ["class"] * 3 * (has_classes and supported)
    )


def _workers(program):
    """Prefer several workers where the values must be Keras's, since that compares the most."""
    if program.network.stem == "stateful":  # It needs one worker, and a named number is obeyed.
        return st.sampled_from([None, 1])
    exact = replace(program, workers=2).has_keras_values
    return st.sampled_from([None, 1] + [2, 3] * 4 if exact else [None, None, 1, 1, 2, 3])


def _disturbances(workers, epochs):
    moments = st.sampled_from(["first epoch", "second batch"] + ["second epoch"] * 2 * (epochs > 1))
    kills = st.builds(Disturbance, st.just("kill"), st.integers(0, (workers or 1) - 1), moments)
    return kills | st.builds(Disturbance, st.just("scale"), st.integers(1, 2), moments)


@st.composite
def programs(draw, disturbed=False):
    on_arrays = draw(one_in(3) if disturbed else st.booleans())
    network = draw(networks(on_arrays))
    data = draw(_tables(network) if on_arrays else _readings)
    recompiles = not network.mirrored and network.step != "two optimizers"
    program = Program(
        network,
        data,
        weights=draw(_weights(network, data)),
        validation=draw(st.none() | _validations(network, on_arrays)),
        callbacks=draw(callbacks(network)),
        initial_epoch=draw(st.sampled_from([0, 0, 0, 1, 2])),
        positional=draw(one_in(4)),
        verbose=draw(st.sampled_from([0, 0, 0, 0, 2])),
        then=draw(st.sampled_from(_AFTERWARDS + ["fine-tune"] * recompiles)),
    )
    workers = draw(_workers(program))
    disturbance = draw(_disturbances(workers, data.epochs)) if disturbed else None
    return replace(program, workers=workers, disturbance=disturbance)
