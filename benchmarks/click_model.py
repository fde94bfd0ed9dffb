"""A click model with 26 columns of Zipf-distributed ids and 13 numbers, for either Keras."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

IDS, NUMBERS, WIDTH = [f"c{n}" for n in range(26)], [f"n{n}" for n in range(13)], 16


def clicks(rows: int, seed: int = 0) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    ids = random.zipf(1.2, (rows, len(IDS))) % 2**40
    numbers = random.normal(size=(rows, len(NUMBERS)))
    frame = pd.concat(
        [pd.DataFrame(ids, columns=IDS), pd.DataFrame(numbers, columns=NUMBERS)], axis=1
    )
    return frame.assign(y=(ids[:, 0] % 2 + ids[:, 1] % 3 + numbers[:, 0] > 1.5).astype("float32"))


def model(keras: Any, table: Any, table_rows: int, optimizer: Any, **compile_options: Any) -> Any:
    """`table_rows` are those of all columns together."""
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in IDS}
    vectors = [table(table_rows // len(IDS), WIDTH)(ids) for ids in inputs.values()]
    inputs["features"] = keras.Input((len(NUMBERS),), name="features")
    hidden = keras.layers.Concatenate()([*vectors, inputs["features"]])
    for width in (64, 32):
        hidden = keras.layers.Dense(width, "relu")(hidden)
    made = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    made.compile(optimizer, "binary_crossentropy", **compile_options)
    return made


def arrays(rows: int, table_rows: int) -> tuple[dict[str, Any], Any]:
    frame = clicks(rows)
    x = {name: frame[name].to_numpy() % (table_rows // len(IDS)) for name in IDS}
    return x | {"features": frame[NUMBERS].to_numpy("float32")}, frame.y.to_numpy()
