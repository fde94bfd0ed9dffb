"""Whole Keras programs, and how closely a cluster must follow each."""

from hypothesis import strategies as st

from tests.compare.inputs.python import Generator
from tests.compare.inputs.readings import Reading, readings
from tests.compare.programs.callbacks import callbacks
from tests.compare.programs.networks import STATEFUL_BATCH, Network, networks, one_in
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
        if network.step == "compute_loss" or {"regularized", "activity", "add_loss"} & {
            *network.middle
        }:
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
    kinds = ["arrays", "weighted arrays", "dataset", *["split"] * 3 * on_arrays]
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


@st.composite
def programs(draw, disturbed=False):
    on_arrays = draw(one_in(3) if disturbed else st.booleans())
    network = draw(networks(on_arrays))
    data = draw(_tables(network) if on_arrays else _readings)
    # A stateful layer needs one worker, so naming more is the user's mistake.
    workers = draw(st.sampled_from([None, 1] + [2, 2, 3, 3] * (network.stem != "stateful")))
    has_classes = len(network.heads) == 1 and network.heads[0].task.startswith(
        ("binary", "class", "one-hot")
    )
    by_row = all(head.task != "one-hot sequence" for head in network.heads)
    weights = [None, None, *["sample"] * by_row]
    from_generator = not on_arrays and isinstance(data.input, Generator)
    weights += ["class"] * 2 * (has_classes and not from_generator)
    validation = draw(st.none() | _validations(network, on_arrays))
    if validation and validation.kind == "weighted arrays" and not by_row:
        validation = Validation("arrays")
    recompiles = not network.mirrored and network.step != "two optimizers"
    disturbance = None
    if disturbed:
        action = draw(st.sampled_from(["kill", "kill", "scale"]))
        number = st.integers(0, (workers or 1) - 1) if action == "kill" else st.integers(1, 2)
        moment = draw(st.sampled_from(["first epoch", "second epoch", "second batch"]))
        disturbance = Disturbance(action, draw(number), moment)
    return Program(
        network,
        data,
        workers,
        draw(st.sampled_from(weights)),
        validation,
        draw(callbacks(network)),
        draw(st.sampled_from([0, 0, 0, 1, 2])),
        draw(one_in(4)),
        draw(st.sampled_from([0, 0, 0, 0, 2])),
        draw(st.sampled_from(_AFTERWARDS + ["fine-tune"] * recompiles)),
        disturbance,
    )
