"""The parity table: in every mode, a model learns what Keras's own `fit` teaches it."""

from functools import partial

import dask
import keras
import numpy as np
import pytest
import tensorflow as tf

import dtf_lab
from dtf_lab.common.errors import DtfError
from tests.support import (
    COUNTED,
    assert_same_weights,
    dask_client,
    every_mode,
    learnable,
    numbered,
    small_model,
    visit_counter,
    visits,
)

optimizers, layers = keras.optimizers, keras.layers
pytestmark = pytest.mark.slow


def with_optimizer(name, **options):
    def make():
        optimizer = getattr(optimizers, name)(
            optimizers.schedules.ExponentialDecay(0.02, 1, 0.9), **options
        )
        if name == "AdamW":
            optimizer.exclude_from_weight_decay(var_names=["kernel"])
        bounded = layers.Dense(4, kernel_constraint=keras.constraints.MaxNorm(0.5))
        return small_model(bounded, optimizer=optimizer)

    return make


def under_policy(name):
    def make():
        keras.config.set_dtype_policy(name)
        return small_model(optimizer=optimizers.SGD(0.1))

    return make


def loss_scaled():
    inner = optimizers.AdamW(0.02, weight_decay=0.5)
    inner.exclude_from_weight_decay(var_names=["kernel"])
    return small_model(optimizer=optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=2))


def table_read_directly():
    class Direct(keras.Layer):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(4, 8)
            self.table.build()

        def call(self, x):
            ids = tf.cast(x[:, 0] > 0, tf.int32)
            return x + self.table(ids) + tf.gather(self.table.embeddings, ids + 1)

    return small_model(Direct(), optimizer=optimizers.SGD(0.1))


def embedding_under_xla():
    ids = layers.Lambda(lambda x: tf.cast(x > 0.1, tf.int32), output_shape=(8,))
    middle = ids, layers.Embedding(2, 2), layers.Flatten()
    return small_model(*middle, optimizer=optimizers.SGD(0.1), jit_compile=True)


def large(**options):
    """Two of its gradients are sent ahead of the rest."""

    def make():
        middle = [layers.Dense(width, "tanh") for width in (512, 520, 512)]
        return small_model(*middle, optimizer=optimizers.SGD(0.05, **options))

    return make


CELLS = {
    "large layers": large(momentum=0.9),
    "large layers, clipping": large(global_clipnorm=0.1),
    "Adam, global clipping": with_optimizer("Adam", global_clipnorm=0.01, amsgrad=True),
    "AdamW, exclusions": with_optimizer("AdamW", weight_decay=0.5),
    "Lamb, clipping": with_optimizer("Lamb", clipnorm=0.05),
    "RMSprop, EMA": with_optimizer("RMSprop", centered=True, momentum=0.5, use_ema=True),
    "Ftrl, clipped values": with_optimizer("Ftrl", clipvalue=0.01),
    "SGD, accumulation": with_optimizer("SGD", gradient_accumulation_steps=2),
    "Muon, by path": with_optimizer("Muon", exclude_layers=["bias"]),
    **{name: with_optimizer(name) for name in ("Nadam", "Adafactor", "Adagrad", "Lion")},
    "mixed_float16": under_policy("mixed_float16"),
    "mixed_bfloat16": under_policy("mixed_bfloat16"),
    "loss scaling": loss_scaled,
    "regularizers": lambda: small_model(
        layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
    ),
    "BatchNormalization": lambda: small_model(layers.BatchNormalization(), optimizer="sgd"),
    "a table read directly": table_read_directly,
    "Embedding under XLA": embedding_under_xla,
}
REFUSED = {("mixed_float16", "ps"), ("loss scaling", "ps")}


def twin_of(model, make):
    (twin := make()).set_weights(model.get_weights())
    return twin


@pytest.fixture(autouse=True)
def usual_policy():
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize("cell", CELLS)
def test_a_model_learns_what_it_learns_in_keras(cluster, mode, cell):
    """Sync mode has three workers here. The other modes are free of races only with one."""
    model, frame = CELLS[cell](), learnable(96)
    options = {"label": "y", "batch_size": 16, "shuffle": False}
    alone = mode != "sync" or cell == "BatchNormalization"  # Each worker normalises its own batch.
    options |= {"mode": mode, "epochs": 2, "workers": 1 if alone else None}
    fit = partial(cluster.fit, twin_of(model, CELLS[cell]), frame, **options)
    if (cell, mode) in REFUSED:
        with pytest.raises(DtfError, match="needs mode="):
            fit()
        return
    trained, x, y = fit(), frame[list("abc")].to_numpy(), frame.y.to_numpy()
    before = model.get_weights()
    losses = model.fit(x, y, 16, 2, verbose=0, shuffle=False).history["loss"]
    tolerance = 2e-3 if "float16" in cell else 5e-5
    assert (
        max(abs(a - b).max() for a, b in zip(model.get_weights(), before, strict=True)) > tolerance
    )
    assert_same_weights(trained.model, model, tolerance)
    assert trained.history.loss.tolist() == pytest.approx(losses, abs=5 * tolerance)
    pairs = zip(trained.model.optimizer.variables, model.optimizer.variables, strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=tolerance, rtol=1e-3)


@every_mode
def test_a_fit_long_enough_for_xla_ends_where_one_without_it_does(cluster, mode):
    options = {
        "label": "y",
        "batch_size": 4 if mode == "sync" else 2,
        "seed": 0,
        "mode": mode,
        "workers": 1 if mode == "ps" else 2,
    }
    options |= {"local_steps": 8} if mode == "local" else {}
    models = []
    for xla in (True, False):
        with dask.config.set({"dtf.node.xla": xla}):
            model = small_model(optimizer=optimizers.SGD(1e-3))
            models.append(cluster.fit(model, learnable(16_403), **options).model)
    assert_same_weights(*models, 1e-3)
    assert not np.array_equal(*(m.get_weights()[0] for m in models)), "XLA rounds in its own way"


def test_a_worker_out_of_rows_adds_nothing_to_the_large_gradients(cluster):
    model, frame = large()(), learnable(2)
    trained = cluster.fit(twin_of(model, large()), frame, label="y", mode="sync", epochs=3)
    model.fit(frame[list("abc")].to_numpy(), frame.y.to_numpy(), epochs=3, verbose=0)
    assert_same_weights(trained.model, model)


@pytest.mark.parametrize("cell", ["BatchNormalization", "a table read directly"])
def test_a_worker_with_threads_loops_inside_tensorflow_and_learns_the_same(cell):
    model, frame = CELLS[cell](), learnable(4 * 1100 + 3)
    twin = twin_of(model, CELLS[cell])
    for one in (model, twin):
        one.compile(optimizers.SGD(1e-3), one.loss)
    threads = dask.config.set({"dtf.node.threads": 2})
    with threads, dask_client(1) as client, dtf_lab.start(client, worker=1) as dtf:
        trained = dtf.fit(twin, frame, label="y", batch_size=4, shuffle=False)
    model.fit(frame[list("abc")].to_numpy(), frame.y.to_numpy(), 4, verbose=0, shuffle=False)
    assert_same_weights(trained.model, model, 1e-3)


def test_unseeded_random_numbers_differ_between_workers(cluster, mode):
    def noise(y_true, y_pred):
        return -y_pred * keras.random.uniform(())

    model = visit_counter(3)
    model.compile(optimizers.SGD(1.0), noise)
    one_each = {"batch_size": 3 if mode == "sync" else 1}
    assert len(visits(cluster.fit(model, numbered(3), mode=mode, **one_each, **COUNTED))) == 3


def test_a_model_function_is_built_under_the_callers_dtype_policy(cluster):
    def model():
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
        return small_model()

    keras.config.set_dtype_policy("mixed_bfloat16")
    assert cluster.fit(model, learnable(9), label="y").model.compute_dtype == "bfloat16"


def test_terminate_on_nan_stops_the_fit(cluster, mode):
    model = small_model(
        layers.Dense(2), optimizer=optimizers.SGD(1e30), loss=lambda y, p: p * np.nan
    )
    stopper = keras.callbacks.TerminateOnNaN()
    trained = cluster.fit(
        model, learnable(), label="y", epochs=9, callbacks=[stopper], mode=mode, verbose=0
    )
    assert len(trained.history) == 1
