"""Generated callbacks. What they see goes into `notes`, as (hook, number, values)."""

import keras
import numpy as np
from hypothesis import strategies as st

from tests.compare.records import Record

# No change counts as an improvement, so that rounding cannot decide when a callback acts.
_NEVER_BETTER = {"min_delta": 1e9, "mode": "min"}


def _size(model):
    return sum(float(np.abs(weight).sum()) for weight in model.get_weights())


class _EpochRecorder(keras.callbacks.Callback):
    def __init__(self, notes):
        super().__init__()
        self.notes = notes

    def note(self, hook, number, logs):
        self.notes.append((hook, number, {key: np.array(logs[key]) for key in logs or {}}))

    def on_train_begin(self, logs=None):
        self.note("train begin", (self.params["epochs"], self.params["steps"]), logs)

    def on_epoch_begin(self, epoch, logs=None):
        history = getattr(self.model, "history", None)
        self.note("epoch begin", (epoch, history and len(history.epoch)), logs)

    def on_epoch_end(self, epoch, logs=None):
        self.note("epoch end", epoch, logs)

    def on_test_begin(self, logs=None):
        self.note("test begin", None, logs)

    def on_test_end(self, logs=None):
        self.note("test end", None, logs)

    def on_train_end(self, logs=None):
        self.note("train end", None, logs)


class _BatchRecorder(_EpochRecorder):
    def on_train_batch_begin(self, batch, logs=None):
        self.note("batch begin", batch, logs)

    def on_train_batch_end(self, batch, logs=None):
        self.note("batch end", batch, logs)


class _FullRecorder(_BatchRecorder):
    def on_test_batch_begin(self, batch, logs=None):
        self.note("test batch begin", batch, logs)

    def on_test_batch_end(self, batch, logs=None):
        self.note("test batch end", batch, logs)


_RECORDERS = {
    "record epochs": _EpochRecorder,
    "record batches": _BatchRecorder,
    "record all": _FullRecorder,
}


class Callback(Record):
    kind: str
    at: int = 1

    def build(self, model, knob, notes, folder):
        """Return the callback. Those made of functions name the user's own objects."""
        library, when = keras.callbacks, keras.callbacks.LambdaCallback

        def watch(number, logs):
            notes.append((self.kind, number, {"size of the weights": _size(model)}))

        def stop(number, logs):
            model.stop_training = model.stop_training or number >= self.at

        def slow_down(number, logs):
            model.optimizer.learning_rate = 0.01 / (1 + number % 3)

        def shrink(number, logs):
            model.set_weights([0.9 * weight for weight in model.get_weights()])

        def add_log(number, logs):
            logs["own"] = float(number)

        match self.kind:
            case "watch epochs":
                return when(on_epoch_end=watch)
            case "watch batches":
                return when(on_train_batch_end=watch)
            case "stop at an epoch":
                return when(on_epoch_end=stop)
            case "stop at a batch":
                return when(on_train_batch_end=stop)
            case "change weights":
                return when(on_epoch_end=shrink)
            case "add a log":
                return when(on_epoch_end=add_log)
            case "set the variable":
                return when(on_epoch_begin=lambda epoch, logs: knob.assign(0.5 + epoch / 4))
            case "rate by batch":
                return when(on_train_batch_begin=slow_down)
            case "rate by epoch":
                return library.LearningRateScheduler(lambda epoch, rate: rate * 0.5)
            case "rate on plateau":
                return library.ReduceLROnPlateau("loss", 0.5, patience=1, **_NEVER_BETTER)
            case "early stopping":
                return library.EarlyStopping(
                    "loss", patience=self.at, restore_best_weights=True, **_NEVER_BETTER
                )
            case "early stopping on f1":
                return library.EarlyStopping("f1", patience=9, mode="max")
            case "checkpoints":
                path = str(folder / "{epoch}-{batch}.weights.h5")
                return library.ModelCheckpoint(path, save_weights_only=True, save_freq=self.at + 3)
            case "TerminateOnNaN":
                return library.TerminateOnNaN()
        return _RECORDERS[self.kind](notes)


@st.composite
def callbacks(draw, network):
    kinds = [
        *("watch epochs", "watch batches", "stop at an epoch", "stop at a batch"),
        *("change weights", "add a log", "early stopping", "TerminateOnNaN"),
        *("rate by batch", "rate by epoch", "rate on plateau") * network.optimizer.has_a_plain_rate,
        *("checkpoints",) * network.built,
    ]
    chosen = draw(st.lists(st.sampled_from(kinds), max_size=2, unique=True))
    if "variable" in network.middle:
        chosen.append("set the variable")
    head, *others = network.heads
    if head.task == "binary" and "f1" in head.metrics and not others:
        chosen.append("early stopping on f1")
    chosen += draw(st.sampled_from([[], ["record epochs"], *([name] for name in _RECORDERS)]))
    return tuple(Callback(kind, draw(st.integers(1, 2))) for kind in chosen)
