"""Images and pretrained models against plain Keras, on Debian's dataset-fashion-mnist."""

from __future__ import annotations

import gzip
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from PIL import Image

import dtf_lab
from benchmarks import peers, race, training
from benchmarks.suites import Comparison, Round, Suite, apart
from benchmarks.workloads import Measured
from dtf_lab.common import memory

_SOURCE = Path("/usr/share/datasets/fashion-mnist")
_FOLDERS = {
    "train": ("train", 60_000),
    "test": ("t10k", 10_000),
    "few": ("train", 3000),
    "few-test": ("t10k", 1000),
}
_EPOCHS = {"cnn": 5, "resnet": 2}
_BATCH, _TEXTS = 64, ["a good film, which I would see again", "a bad film"] * 64


def write_images(folder: Path) -> Path:
    for name, (part, count) in _FOLDERS.items():
        if not (own := folder / "fashion" / name).exists():
            pixels = gzip.decompress((_SOURCE / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
            labels = gzip.decompress((_SOURCE / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
            for number, image in enumerate(
                np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28)[:count]
            ):
                (own / str(labels[number])).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(own / f"{labels[number]}/{number}.jpg", quality=90)
    return folder / "fashion"


def _model(kind: str, **options: Any) -> Any:
    keras.utils.set_random_seed(0)
    if kind == "cnn":
        layers = keras.layers
        convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32)]
        top = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10, "softmax")]
        model = keras.Sequential(
            [keras.Input((28, 28, 3)), layers.Rescaling(1 / 255), *convolutions, *top]
        )
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
        return model
    import keras_hub

    if kind == "bert":
        model = keras_hub.models.TextClassifier.from_preset(
            "hf://distilbert/distilbert-base-uncased", num_classes=2
        )
        model.preprocessor.sequence_length = 128
        return model
    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=10
    )
    model.backbone.trainable, model.preprocessor.image_size = False, (96, 96)
    model.compile(keras.optimizers.Adam(0.01), metrics=["accuracy"])
    return model


def _folders(root: str | Path, kind: str) -> list[Path]:
    return [
        Path(root, name) for name in (("train", "test") if kind == "cnn" else ("few", "few-test"))
    ]


def by_keras(root: str, kind: str, steps: int) -> Measured:
    """The seconds, the accuracy and the peak memory. Decoded images are cached, as ours are."""
    model = _model(kind, steps_per_execution=steps)
    started, (train, test) = time.perf_counter(), _folders(root, kind)
    read = keras.utils.image_dataset_from_directory
    data = read(train, image_size=(28, 28), batch_size=None, verbose=False).cache().shuffle(60_000)
    model.fit(data.batch(2 * _BATCH).prefetch(8), epochs=_EPOCHS[kind], verbose=0, shuffle=False)
    seconds = time.perf_counter() - started
    peak = memory.peak() / 2**20
    accuracy = model.evaluate(read(test, image_size=(28, 28), verbose=False), verbose=0)[1]
    return Measured(seconds, accuracy, peak)


def first_step_by_keras() -> Measured:
    model = _model("bert")
    judge = race.FirstStep(Path())
    model.fit(_TEXTS, np.arange(len(_TEXTS)) % 2, batch_size=16, verbose=0, callbacks=[judge])
    return judge.measured


def _by_us(root: Path, kind: str) -> tuple[Measured, float]:
    model, (train, test) = _model(kind), _folders(root, kind)
    options: dict[str, Any] = {
        "label": "label",
        "images": {"path": (28, 28)},
        "batch_size": 2 * _BATCH,
        "epochs": _EPOCHS[kind],
    }
    with training.usual_cluster() as dtf:
        started = time.perf_counter()
        trained = dtf.fit(model, dtf_lab.read(train), **options)
        seconds = time.perf_counter() - started
        peak = max(memory.peak(n.pid) for n in dtf.status().nodes) / 2**20
        return Measured(seconds, dtf.evaluate(trained, dtf_lab.read(test))["accuracy"]), peak


def _first_step() -> Measured:
    """A worker counts a batch as it begins it, so the second shows that the first is done."""
    model, rows = _model("bert"), pd.DataFrame({"text": _TEXTS, "y": np.arange(len(_TEXTS)) % 2})
    with training.cluster(worker=2) as dtf:
        started = time.perf_counter()
        run = dtf.fit(model, rows, label="y", batch_size=16, mode="sync", wait=False)
        while dtf.status().workers[0].batches < 2 and not run.done():
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        run.cancel()
    return Measured(seconds)


def _figures(name: str, kind: str, found: Measured, peak: float | None) -> Round:
    yield (
        f"{name}|{kind}",
        Measured(found.value if kind == "resnet" else 60_000 * _EPOCHS[kind] / found.value),
    )
    yield f"{name}|{kind} accuracy", Measured(100 * (found.loss or 0))
    yield f"{name}|{kind} memory", Measured(peak or 0)


def folder_of_files(folder: Path) -> Suite:
    root = write_images(folder)
    settings = {
        f"Keras ({one})": one for one in (peers.Setting(threads, 50) for threads in (True, False))
    }

    def one_round() -> Round:
        yield from _figures("ours", "cnn", *_by_us(root, "cnn"))
        for name, one in settings.items():
            found = apart(
                by_keras,
                str(root),
                "cnn",
                one.steps,
                env=peers.environment("tensorflow", one.one_thread),
            )
            yield from _figures(name, "cnn", found, None)

    def compared(title: str, figure: str, unit: str) -> Comparison:
        return Comparison(
            title, f"ours|{figure}", tuple(f"{name}|{figure}" for name in settings), unit
        )

    return Suite(
        one_round,
        [
            compared("A CNN from 60,000 JPEG files", "cnn", "k rows/s"),
            compared("Its accuracy", "cnn accuracy", "%"),
        ],
    )


def pretrained(folder: Path) -> Suite:
    root = write_images(folder)

    def one_round() -> Round:
        yield from _figures("ours", "resnet", *_by_us(root, "resnet"))
        found = apart(by_keras, str(root), "resnet", 1)
        yield from _figures("Keras", "resnet", found, found.first_step)
        yield "ours|bert", _first_step()
        yield "Keras|bert", apart(first_step_by_keras)

    titles = {
        "resnet": ("A head on a frozen ResNet-18", "s"),
        "resnet accuracy": ("Its accuracy", "%"),
        "resnet memory": ("A worker's memory for it", "MiB"),
        "bert": ("DistilBERT's first step", "s"),
    }
    return Suite(
        one_round,
        [Comparison(t, f"ours|{key}", (f"Keras|{key}",), u) for key, (t, u) in titles.items()],
    )
