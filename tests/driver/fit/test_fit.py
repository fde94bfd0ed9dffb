import _thread
import signal
import threading

import dask
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.driver.fit.state import node_group
from dtf_lab.networks.state import patched
from tests.support import (
    COUNTED,
    assert_same_weights,
    blocks_held,
    copy_of,
    learnable,
    numbered,
    partitioned,
    sleeper,
    small_model,
    stored,
    until,
    visit_counter,
    visits,
)

optimizers = keras.optimizers


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
def test_sync_equals_one_process_on_the_same_batches(cluster, reduction):
    frame = learnable(193).assign(w=np.linspace(0.5, 2, 193))
    data = partitioned(frame, [150, 0, 43])
    options = {"label": "y", "weight": "w", "batch_size": 16, "shuffle": False}
    regularizer = None if reduction == "sum" else "l2"
    model = small_model(
        keras.layers.Dense(
            4, kernel_regularizer=regularizer if "weight" not in reduction else None
        ),
        optimizer=optimizers.SGD(0.02, momentum=0.9, global_clipnorm=20.0),
        loss=keras.losses.BinaryCrossentropy(reduction=reduction),
    )
    trained = cluster.fit(copy_of(model), data, mode="sync", **options)
    x, y, weights = (frame[names].to_numpy() for names in (list("abc"), "y", "w"))
    model.fit(x, y, 16, sample_weight=weights, shuffle=False, verbose=0)
    assert_same_weights(trained.model, model)
    assert int(trained.model.optimizer.iterations.numpy()) == 13
    assert trained.run["plan"] == "sync mode on 3 workers."


def one_row():
    return learnable(1)


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_a_sharded_embedding_trains_as_in_keras(cluster, optimizer, monkeypatch):
    exported = []

    def noting(state, patches):
        exported.append(list(patches))
        return patched(state, exported[-1])

    monkeypatch.setattr(node_group, "patched", noting)
    ids = np.array([[3, 97, 3, 50]])
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Embedding(100, 2), keras.layers.Flatten()]
    )
    model.add(keras.layers.Dense(1))
    model.compile(optimizer, "mse")
    trained = cluster.fit(copy_of(model), (ids, np.ones(1)), epochs=3, mode="ps")
    for _ in range(3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids) - 1) ** 2)
        gradients = tape.gradient(loss, model.trainable_variables)
        model.optimizer.apply(
            [tf.convert_to_tensor(g) for g in gradients], model.trainable_variables
        )
    assert_same_weights(trained.model, model, 1e-6)
    pairs = zip(trained.model.optimizer.variables, model.optimizer.variables, strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)
    fetched = sum(
        patch.values.size
        for patch in exported[-2]
        if patch.name.startswith("model/") and "embeddings" in patch.name
    )
    assert fetched == 2 * (3 if optimizer == "adagrad" else 100)


def test_no_update_is_lost(cluster, mode):
    data = partitioned(numbered(3001), [2000, 0, 1, 1000])
    trained = cluster.fit(visit_counter(3001), data, mode=mode, epochs=3, batch_size=16, **COUNTED)
    assert visits(trained) == {3}


@pytest.mark.slow
def test_batch_normalization_survives_uneven_data_and_a_batch_of_one(cluster, mode):
    model = small_model(keras.layers.BatchNormalization(momentum=0.5))
    trained = cluster.fit(model, learnable(49), label="y", batch_size=16, epochs=2, mode=mode)
    assert all(np.isfinite(weight).all() for weight in trained.model.get_weights())
    assert np.abs(trained.model.layers[1].moving_mean.numpy()).max() > 0.05
    assert np.isfinite(trained.history.loss).all()


@pytest.mark.slow
def test_data_sorted_by_label_trains_well(cluster):
    frame = learnable(24_000).sort_values("y")
    with dask.config.set({"dtf.recovery.checkpoint-interval": "50ms"}):
        trained = cluster.fit(
            small_model(optimizer=optimizers.Adam(0.02)),
            partitioned(frame, [300] * 80),
            label="y",
            batch_size=32,
            mode="sync",
        )
    assert ((trained.predict(frame).prediction > 0.5) == frame.y).mean() > 0.97


@pytest.mark.slow
def test_a_seed_repeats_sync_training_exactly(cluster):
    def unbuilt():
        layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile("adam", "mse")
        return model

    def weights(seed):
        trained = cluster.fit(
            unbuilt(), learnable(300), label="y", epochs=2, seed=seed, mode="sync"
        )
        return np.concatenate([weight.ravel() for weight in trained.model.get_weights()]).tolist()

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.slow
def test_notebook_layers_losses_metrics_and_lambdas_work(cluster, mode):
    factor = 3.0

    class Scale(keras.Layer):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def call(self, x):
            return x * self.by

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.steps = [Scale(2.0), keras.layers.Lambda(lambda x: tf.tanh(x) * factor)]
            self.frozen, self.out = keras.layers.Dense(3, use_bias=False), keras.layers.Dense(1)

        def call(self, x):
            return self.out(self.frozen(self.steps[1](self.steps[0](x))))

    def largest(y_true, y_pred):
        return tf.ones_like(y_pred) * factor

    model = Net()
    model(np.zeros((1, 3), "float32"))
    model.frozen.trainable = False
    frozen = model.frozen.kernel.numpy()
    model.compile("adam", lambda y, p: tf.abs(y - p) * factor, metrics=[largest])
    trained = cluster.fit(model, learnable(), label="y", epochs=2, batch_size=16, mode=mode)
    assert isinstance(trained.model, Net)
    assert trained.history.loss.loc[2] < trained.history.loss.loc[1]
    assert trained.history.largest.tolist() == [3, 3]
    assert (trained.model.frozen.kernel.numpy() == frozen).all()
    assert_same_weights(trained.model, model, 0)


@pytest.mark.slow
def test_a_model_with_its_own_train_step_works(cluster, mode):
    class Autoencoder(keras.Model):
        def __init__(self, matrix):
            super().__init__()
            self.matrix, self.layer = matrix, keras.layers.Dense(3)
            self.seen = self.add_weight((), "zeros", trainable=False, aggregation="sum")

        def call(self, x):
            return self.layer(x) @ self.matrix

        def train_step(self, x):
            with tf.GradientTape() as tape:
                error = tf.reduce_mean((self(x) - x) ** 2)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(error, weights), weights, strict=True))
            self.seen.assign_add(tf.cast(tf.shape(x)[0], tf.float32))
            return {"error": error}

    def make(spec):
        model = Autoencoder(tf.eye(spec.shape[1]))
        model.compile(optimizers.Adam(0.05))
        return model

    data = learnable()[list("abc")]
    trained = cluster.fit(make, data, epochs=3, batch_size=16, mode=mode)
    assert list(trained.history) == ["error"] and trained.history.error.loc[3] < 0.1
    assert trained.model.seen.numpy() == 6000
    assert np.abs(cluster.predict(trained, data).compute().to_numpy() - data).mean().max() < 0.3


@pytest.mark.slow
def test_several_inputs_and_outputs(cluster, mode):
    frame = learnable().assign(
        word=lambda f: np.where(f.c > 0, "up", "down"), side=lambda f: np.where(f.c > 0, "r", "l")
    )
    numbers = keras.Input((2,), name="numbers")
    word = keras.Input((), dtype="string", name="word")
    lookup = keras.layers.StringLookup()
    lookup.adapt(frame.word.tolist())
    joined = keras.layers.concatenate([numbers, keras.layers.Embedding(3, 2)(lookup(word))])
    outputs = [
        keras.layers.Dense(1, "sigmoid", name="y")(joined),
        keras.layers.Dense(2, "softmax", name="side")(joined),
    ]
    model = keras.Model([word, numbers], outputs)
    model.compile(optimizers.Adam(0.05), ["binary_crossentropy", "sparse_categorical_crossentropy"])
    columns = {"features": {"numbers": ["a", "b"], "word": "word"}}
    columns["label"] = {"side": "side", "y": "y"}
    trained = cluster.fit(model, frame, epochs=2, batch_size=16, mode=mode, **columns)
    predicted = trained.predict(frame)
    assert trained.classes == {"side": ["l", "r"]}
    assert list(predicted) == ["y", "side_l", "side_r"]
    assert ((predicted.side_r > 0.5) == (frame.c > 0)).all()
    assert ((predicted.y > 0.5) == frame.y).mean() > 0.95


@pytest.mark.slow
def test_class_weight_acts_as_in_keras(cluster, mode):
    frame = one_row().assign(y=pd.Categorical(["yes"], ["no", "yes"]))
    model = small_model(optimizer="sgd")
    trained = cluster.fit(copy_of(model), frame, label="y", class_weight={"yes": 7}, mode=mode)
    model.fit(frame[list("abc")].to_numpy(), np.ones(1), class_weight={0: 1, 1: 7}, verbose=0)
    assert_same_weights(trained.model, model)


@pytest.mark.slow
def test_fit_continues_from_a_trained_model(cluster):
    options = {"label": "y", "shuffle": False, "mode": "sync", "normalize": True}
    model = small_model()
    whole = cluster.fit(small_model(), learnable(), epochs=2, **options)
    continued = cluster.fit(cluster.fit(model, learnable(), **options), learnable(), **options)
    assert_same_weights(continued.model, whole.model, 1e-6)
    assert continued.history.index.tolist() == [1, 2]
    with pytest.raises(ValueError, match="trained with label"):
        cluster.fit(whole, learnable(), label="a")


def test_an_error_in_a_step_names_the_node_and_frees_the_cluster(cluster, mode):
    def picky_loss(y_true, y_pred):
        tf.debugging.assert_less(y_true, 2.0, message="no such label")
        return (y_true - y_pred) ** 2

    frame = learnable()
    frame.loc[1500, "y"] = 5
    with pytest.raises(DtfError, match=r"(?s)worker/\d raised.*no such label"):
        cluster.fit(small_model(loss=picky_loss), frame, label="y", mode=mode, epochs=1000)
    status = cluster.status()
    assert (status.job.state, status.job.restarts) == ("failed", 0)
    assert all(node.queue_bytes == 0 for node in status.nodes)
    assert cluster.run(lambda node: 1) == [1, 1, 1]


def test_an_interrupt_ends_the_job_and_its_feed(cluster):
    def interrupt_once_training():
        until(
            lambda: over.is_set() or (cluster.status().job.rows and sum(stored(cluster)) > before)
        )
        if not over.is_set():
            _thread.interrupt_main()

    cluster.run(lambda node: None)
    before = sum(stored(cluster))  # The sharded tables of earlier runs.
    over, data = threading.Event(), partitioned(learnable(90_000), [9000] * 10)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(target=interrupt_once_training).start()
    with pytest.raises(KeyboardInterrupt):
        try:
            cluster.fit(small_model(sleeper(0.05)), data, label="y", epochs=99, shuffle=False)
        finally:
            over.set()
    assert cluster.runs[-1].state == "cancelled" and cluster.runs[-1].trained
    until(lambda: not blocks_held(cluster) and sum(stored(cluster)) <= before)
    assert cluster.run(lambda node: 1) == [1, 1, 1]


def test_a_terminal_gets_a_progress_bar(cluster, capsys):
    with dask.config.set({"dtf.progress": True}):
        cluster.fit(small_model(), learnable(), label="y", epochs=2)
    assert "epoch 2 of 2: 100%" in capsys.readouterr().err


def two_optimizers():
    model = small_model()
    model.second = optimizers.SGD()
    return model


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: keras.Sequential([keras.layers.Dense(1)]), {}, "not compiled"),
        (lambda: "model", {}, "must be a compiled Keras 3 model"),
        (lambda: small_model(run_eagerly=True), {"workers": 2}, "run_eagerly"),
        (lambda: two_optimizers, {"mode": "ps"}, "one optimizer"),
        (small_model, {"mode": "async"}, "mode must be"),
        (small_model, {"local_steps": 4}, "needs mode='local'"),
        (small_model, {"class_weight": {"cat": 2}}, "class_weight names 'cat'"),
        (small_model, {"callbacks": [keras.callbacks.BackupAndRestore("x")]}, "checkpoint_dir"),
        (small_model, {"transform": lambda part: part[:0]}, "no rows"),
        (small_model, {"features": ["a", "b"]}, r"shape \(3,\).*shape \(2,\)"),
    ],
)
def test_what_cannot_work_is_refused(cluster, model, options, message):
    with pytest.raises(DtfError, match=message):
        cluster.fit(model(), learnable(10), label="y", **options)


def test_a_model_whose_own_fit_would_preprocess_is_refused(cluster):
    def model():
        class Classifier(keras.Sequential):
            def fit(self, x, y):
                return super().fit(self.preprocessor(x), y)

        built = Classifier([keras.layers.Dense(1)])
        object.__setattr__(built, "preprocessor", keras.layers.Rescaling(1 / 255))
        built.compile("sgd", "mse")
        return built

    with pytest.raises(ValueError, match="Classifier has a fit of its own"):
        cluster.fit(model, learnable(9), label="y")


def test_a_fit_whose_weights_become_nan_fails_and_keeps_the_last_finite_ones(cluster, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    faster = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 1e6 if epoch else rate)
    options = {"label": "y", "epochs": 3, "callbacks": [faster], "checkpoint_dir": tmp_path}
    with pytest.raises(dtf_lab.DtfError, match="NaN or infinite in epoch 2") as caught:
        cluster.fit(model, learnable(500), **options)
    assert np.isfinite(caught.value.trained.predict(learnable(5))).all(axis=None)
    assert len(caught.value.trained.history) == len(list(tmp_path.iterdir())) == 1


def test_a_model_function_keeps_the_default_of_its_first_parameter(cluster):
    def build(species=3):
        return small_model(keras.layers.Dense(species))

    assert cluster.fit(build, learnable(20), label="y", workers=1).model.layers[1].units == 3
