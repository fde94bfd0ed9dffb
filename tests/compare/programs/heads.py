"""A model's outputs, each with its labels, loss and metrics."""

import keras
import numpy as np
from hypothesis import strategies as st
from keras import losses, metrics

from tests.compare.programs import own_code
from tests.compare.records import Record

TIMES = 3  # The length of sequences.
MEAN = "sum_over_batch_size"
PER_PART = ("spread", "highest")  # On several workers, these metrics see each worker's part.
_METRICS = {
    "mae": lambda: "mae",
    "accuracy": lambda: "accuracy",
    "rmse": lambda: metrics.RootMeanSquaredError(name="rmse"),
    "r2": lambda: metrics.R2Score(name="r2"),
    "auc": lambda: metrics.AUC(5, name="auc"),
    "precisions": lambda: metrics.Precision([0.4, 0.6], name="precisions"),
    "f1": lambda: metrics.F1Score(threshold=0.5, name="f1"),
    "top2": lambda: metrics.SparseTopKCategoricalAccuracy(2, name="top2"),
    "spread": lambda: own_code.spread,
    "highest": own_code.Highest,
    "totals": own_code.Totals,
}
# The width, the activation, the loss and the metrics that suit each task.
_TASKS = {
    "number": (1, None, losses.MeanSquaredError, ["mae", "rmse", "r2"]),
    "two numbers": (2, None, losses.Huber, ["mae", "rmse"]),
    "binary": (1, "sigmoid", losses.BinaryCrossentropy, ["accuracy", "auc", "precisions", "f1"]),
    "class": (3, "softmax", losses.SparseCategoricalCrossentropy, ["accuracy", "top2"]),
    "one-hot": (3, "softmax", losses.CategoricalCrossentropy, ["accuracy", "f1"]),
    "one-hot sequence": (3, "softmax", losses.CategoricalCrossentropy, ["accuracy"]),
    "in-batch": (2, None, None, ["mae"]),
}


class Head(Record):
    task: str
    reduction: str | None = MEAN
    metrics: tuple = ()
    weighted: bool = False  # The metrics are `weighted_metrics`.
    trained: bool = True  # If not, its loss is None.

    def layer(self, name):
        width, activation, *_ = _TASKS[self.task]
        if self.task != "one-hot sequence":
            return keras.layers.Dense(width, activation, name=name)
        shape = (TIMES, width)
        return keras.layers.EinsumDense("ab,bcd->acd", shape, activation, "cd", name=name)

    def loss(self):
        if not self.trained:
            return None
        kind = _TASKS[self.task][2]
        return kind(reduction=self.reduction) if kind else own_code.in_batch_loss

    def made_metrics(self, weighted):
        return [_METRICS[name]() for name in self.metrics if weighted == self.weighted]

    def labels(self, rows, random):
        classes = random.integers(0, 3, (rows, TIMES))
        match self.task:
            case "binary":
                return (classes[:, :1] > 0).astype("float32")
            case "class":
                return classes[:, 0]
            case "one-hot":
                return np.eye(3, dtype="float32")[classes[:, 0]]
            case "one-hot sequence":
                return np.eye(3, dtype="float32")[classes]
        drift = np.linspace(0, 1, rows)[:, None]  # So that it matters which rows are held out.
        return (random.normal(size=(rows, _TASKS[self.task][0])) + drift).astype("float32")


@st.composite
def _head(draw, reduction, trained):
    task = draw(st.sampled_from([*_TASKS, "two numbers", "binary"]))
    names = st.sampled_from([*_TASKS[task][3] * 2, "spread", "highest", "totals"])
    chosen = tuple(draw(st.lists(names, max_size=2, unique=True))) if trained else ()
    weighted = bool(chosen) and "spread" not in chosen and draw(st.booleans())
    return Head(task, MEAN if task == "in-batch" else reduction, chosen, weighted, trained)


@st.composite
def heads(draw, several):
    reductions = st.sampled_from(
        [MEAN] * 6 + ["sum", "sum", "mean", "mean_with_sample_weight", None]
    )
    first = draw(_head(draw(reductions), True))
    if not several:
        return (first,)
    reduction = draw(st.sampled_from([first.reduction] * 3 + [MEAN]))
    if first.reduction is None:  # A loss for each row cannot be added to one of another shape.
        first, reduction = Head(first.task, "sum", first.metrics), "sum"
    return first, draw(_head(reduction, draw(st.sampled_from([True, True, False]))))
