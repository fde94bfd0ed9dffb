import keras
import pandas as pd
import psutil
import pytest

from tests.support import until

pytestmark = pytest.mark.slow


def test_a_node_gives_a_models_memory_back_after_the_fit(cluster):
    def model():
        """With Adagrad's sums, it takes 366 MiB."""
        ids = keras.Input((), dtype="int64", name="id")
        vectors = keras.layers.Embedding(1_500_000, 32)(ids)
        made = keras.Model({"id": ids}, keras.layers.Dense(1)(vectors))
        made.compile("adagrad", "mse")
        return made

    node = psutil.Process(cluster.status().workers[0].pid)
    before, rows = node.memory_info().rss, pd.DataFrame({"id": range(99), "y": 0.5})
    cluster.fit(model, rows, features={"id": "id"}, label="y", mode="sync")
    until(lambda: node.memory_info().rss < before + 250 * 2**20)
