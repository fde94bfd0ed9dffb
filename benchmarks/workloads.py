"""The data and models that dtf_lab and its baselines share."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FEATURES = [f"f{number}" for number in range(32)]
ROWS_PER_FILE = 125_000
EPOCHS = 3
_WIDTHS = {"dense": (128, 64), "large": (4096, 2400), "deep": (1024,) * 9}


@dataclass(frozen=True)
class Measured:
    """`value` is what is compared. The others are reported beside it where they apply."""

    value: float
    loss: float | None = None
    first_step: float | None = None


@dataclass(frozen=True)
class Task:
    folder: Path
    model: str = "dense"
    batch_size: int = 256
    files: int = 16
    rows: int | None = None  # Fewer than the files hold, for the slow models.
    timed_epochs: int = 0

    @property
    def paths(self) -> list[str]:
        return [str(self.folder / f"part-{number:03}.parquet") for number in range(self.files)]

    @property
    def epochs(self) -> int:
        """At small batches one timed epoch is thousands of steps, which is plenty."""
        if self.timed_epochs:
            return 1 + self.timed_epochs
        return 2 if self.total_rows // self.batch_size > 2000 else EPOCHS

    @property
    def total_rows(self) -> int:
        return self.rows or self.files * ROWS_PER_FILE

    def arrays(self) -> tuple[Any, Any]:
        frame = pd.concat(map(pd.read_parquet, self.paths))[: self.total_rows]
        return np.ascontiguousarray(frame[FEATURES]), frame.y.to_numpy()


def write_files(folder: Path, files: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    truth = np.random.default_rng(0).normal(size=len(FEATURES))
    for number, path in enumerate(Task(folder, files=files).paths):
        if not Path(path).exists():
            random = np.random.default_rng(number + 1)
            x = random.normal(size=(ROWS_PER_FILE, len(FEATURES))).astype("float32")
            y = (x @ truth + random.normal(size=len(x)) > 0).astype("float32")
            pd.DataFrame(x, columns=FEATURES).assign(y=y).to_parquet(path)


def make_model(keras: Any, name: str, **compile_options: Any) -> Any:
    """`keras` is Keras 3 or `tf_keras`."""
    layers = keras.layers
    if name == "conv":
        convolutions = [
            layers.Conv2D(width, 3, padding="same", activation="relu") for width in (16, 32)
        ]
        hidden = [layers.Reshape((4, 8, 1)), *convolutions, layers.Flatten()]
    else:
        hidden = [layers.Dense(width, "relu") for width in _WIDTHS[name]]
    model = keras.Sequential([keras.Input((len(FEATURES),)), *hidden, layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", **compile_options)
    return model


def dense(keras: Any, rate: float = 1e-3, last: str | None = "sigmoid", **options: Any) -> Any:
    """The dense model for rows of any width. Without a last activation, it predicts a number."""
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(64, "relu")]
    model = keras.Sequential([*layers, keras.layers.Dense(1, last)])
    model.compile(keras.optimizers.Adam(rate), "binary_crossentropy" if last else "mse", **options)
    return model


class Stopwatch:
    """Notes when each epoch ends, through a callback of either Keras."""

    def __init__(self, keras: Any) -> None:
        self.started = time.perf_counter()
        self.ends: list[float] = []
        self.loss = float("nan")
        self.callback = keras.callbacks.LambdaCallback(on_epoch_end=self._note)

    def _note(self, epoch: int, logs: dict[str, float]) -> None:
        self.ends.append(time.perf_counter())
        self.loss = float(logs["loss"])

    def measured(self, rows: int) -> Measured:
        """The steady rate, and as time to first step, what the first epoch took beyond that."""
        epoch = (self.ends[-1] - self.ends[0]) / (len(self.ends) - 1)
        return Measured(rows / epoch, self.loss, self.ends[0] - self.started - epoch)
