"""Keras programs with their own input, on two workers against Keras in one process."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from benchmarks import training
from benchmarks.suites import Comparison, Round, Suite, apart
from benchmarks.workloads import Measured

_ROWS, _BATCH, _EPOCHS = {"jpeg": 4096, "python": 8192, "gan": 32768, "encoder": 8192}, 64, 4
layers = keras.layers


def _photos(folder: Path) -> list[str]:
    (folder := folder / "photos").mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(_ROWS["jpeg"])]
    for number, path in enumerate(path for path in paths if not path.exists()):
        pixels = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((192, 192)).save(path)
    return list(map(str, paths))


def _augmented(path: Any) -> Any:
    image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (40, 40)) / 255
    return tf.image.random_flip_left_right(tf.image.random_crop(image, (32, 32, 3))), 1.0


def _slow_features(number: Any) -> Any:
    return np.full(8, sum(n * n % 7 for n in range(4000)) / 1e4, np.float32)


class _Gan(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.maker, self.judge = (
            keras.Sequential([keras.Input((32,)), layers.Dense(256, "relu"), layers.Dense(out)])
            for out in (32, 1)
        )
        self.for_maker, self.for_judge = keras.optimizers.Adam(), keras.optimizers.Adam()

    def train_step(self, real: Any) -> dict[str, Any]:
        with tf.GradientTape(persistent=True) as tape:
            judged = self.judge(self.maker(tf.random.normal(tf.shape(real))))
            caught = tf.reduce_mean(tf.nn.softplus(judged) + tf.nn.softplus(-self.judge(real)))
            passed = tf.reduce_mean(tf.nn.softplus(-judged))
        sides = (self.for_judge, self.judge, caught), (self.for_maker, self.maker, passed)
        for optimizer, side, loss in sides:
            optimizer.apply(tape.gradient(loss, side.weights), side.weights)
        return {"caught": caught}


def _convolutions() -> Any:
    hidden = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
    return keras.Sequential([keras.Input((32, 32, 3)), *hidden, layers.Flatten(), layers.Dense(1)])


def _program(kind: str, folder: str, steps: int) -> tuple[Any, Any]:
    slices, rows = tf.data.Dataset.from_tensor_slices, _ROWS[kind]

    def in_python(number: Any) -> Any:
        return tf.ensure_shape(tf.numpy_function(_slow_features, [number], tf.float32), [8]), 1.0

    if kind == "gan":
        model, data = _Gan(), slices(np.random.default_rng(0).random((rows, 32), np.float32))
    elif kind == "jpeg":
        model = _convolutions()
        data = slices(_photos(Path(folder))).shuffle(rows).map(_augmented, tf.data.AUTOTUNE)
    else:
        model = keras.Sequential([keras.Input((8,)), layers.Dense(1)])
        data = tf.data.Dataset.range(rows).map(in_python, tf.data.AUTOTUNE)
    model.compile("adam", None if kind == "gan" else "mse", steps_per_execution=steps)
    return model, data.batch(_BATCH).prefetch(tf.data.AUTOTUNE)


def _rate(kind: str, fit: Any) -> Measured:
    """Over all epochs but the first, which traces."""
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    fit(epochs=_EPOCHS, callbacks=[clock], verbose=0)
    return Measured(_ROWS[kind] * (_EPOCHS - 1) / (ends[-1] - ends[0]))


def _encoded(predict: Any) -> Measured:
    hidden = [layers.Conv2D(64, 3, activation="relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((32, 32, 3)), *hidden, layers.GlobalMaxPooling2D()])
    images = np.random.default_rng(0).random((_ROWS["encoder"], 32, 32, 3), np.float32)
    predict(model, images[:256])
    started = time.perf_counter()
    predict(model, images)
    return Measured(len(images) / (time.perf_counter() - started))


def in_keras(kind: str, folder: str, steps: int) -> Measured:
    if kind == "encoder":
        return _encoded(lambda model, images: model.predict(images, 32 * steps, verbose=0))
    model, data = _program(kind, folder, steps)
    return _rate(kind, lambda **options: model.fit(data, shuffle=False, **options))


def suite(folder: Path) -> Suite:
    def on_cluster(dtf: Any, kind: str) -> Measured:
        if kind == "encoder":
            return _encoded(lambda *given: dtf.predict(*given, as_array=True).compute())
        model, data = _program(kind, str(folder), 1)
        return _rate(kind, lambda **options: dtf.fit(model, data, **options))

    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            found = [(kind, on_cluster(dtf, kind)) for kind in _ROWS]
        yield from found
        for kind in _ROWS:
            for steps in (1, 16):
                yield f"Keras|{kind} {steps}", apart(in_keras, kind, str(folder), steps)

    titles = {
        "jpeg": "A pipeline that decodes and augments JPEG files",
        "python": "A pipeline bound by a Python function",
        "gan": "A small GAN",
        "encoder": "predict with a frozen encoder",
    }
    return Suite(
        one_round,
        [
            Comparison(t, kind, (f"Keras|{kind} 1", f"Keras|{kind} 16"))
            for kind, t in titles.items()
        ],
    )
