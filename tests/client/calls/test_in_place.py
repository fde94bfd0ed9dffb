"""`fit` trains the Keras model that it is given, and what it returns never changes."""

import asyncio

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.client.models.encodings import encoding_of
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.tracing import tracing
from tests.programs.catalogue import gan_with_a_gradient_penalty
from tests.support import COUNTED, assert_same_weights, numbered, until, visit_counter

X = np.linspace(-1, 1, 32, dtype="float32")[:, None]
ALONE = {"batch_size": 8, "shuffle": False, "workers": 1}
Hook = keras.callbacks.LambdaCallback


def line(optimizer="adam", **options):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, True, "zeros")])
    model.compile(optimizer, "mse", **options)
    return model


def state(model):
    return {name: one.numpy().tolist() for name, one in variables.state_of(model).items()}


def test_two_fits_go_on_as_in_keras_and_leave_each_result_as_it_was(cluster, monkeypatch):
    model, plain = line(), line()
    monkeypatch.delattr(tracing, "Trace")  # A built model is never traced in this process.
    first = cluster.fit(model, X, 3 * X, epochs=2, **ALONE)
    then = state(first.model)
    assert state(model) == then and model.history.epoch == first.epoch == [0, 1]
    second = cluster.fit(model, X, 3 * X, epochs=4, initial_epoch=2, **ALONE)
    losses = plain.fit(X, 3 * X, 8, 4, verbose=0, shuffle=False).history["loss"]
    assert_same_weights(model, plain)
    assert model.history.history["loss"] == pytest.approx(losses[2:], 1e-5)
    assert model.history.epoch == second.epoch == [2, 3]
    assert state(first.model) == then and encoding_of(model) is None

    taken = first.model
    cluster.fit(taken, X, 3 * X, epochs=2, **ALONE)
    assert_same_weights(taken, plain)
    assert state(first.model) == then


def test_callbacks_steer_the_object_and_an_error_leaves_its_last_state(cluster):
    model, seen = line("sgd", metrics=["mae"]), []

    def steer(epoch, _):
        seen.append((hook.model is model, len(model.history.epoch), model.get_weights()[0].any()))
        model.set_weights([np.ones((1, 1)), np.zeros(1)])
        model.optimizer.learning_rate = 0.0
        model.stop_training = epoch == 1

    callbacks = [hook := Hook(on_epoch_end=steer), keras.callbacks.EarlyStopping("mae", patience=9)]
    trained = cluster.fit(model, X, X, epochs=5, callbacks=callbacks, **ALONE)
    assert seen == [(True, 0, True), (True, 1, True)] and trained.history["loss"][-1] == 0
    assert trained.model is not model and state(trained.model) == state(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cluster.fit(model, X, X, epochs=5, callbacks=[Hook(on_epoch_end=interrupt)], **ALONE)
    assert int(model.optimizer.iterations) == 12 and model.history.epoch == [0]


@pytest.mark.filterwarnings("ignore:This Dask cluster was made")
@pytest.mark.parametrize("how", [{"wait": False}, {"detach": True}])
def test_a_run_in_the_background_touches_the_object_once_at_its_result(cluster, how):
    before = state(model := line())
    run = cluster.fit(model, X, X, **ALONE, **how)
    until(run.done)
    assert state(model) == before

    async def result():
        return await run

    trained = run.result() if "detach" in how else asyncio.run(result())
    assert state(model) == state(trained.model) != before
    model.set_weights([np.zeros((1, 1)), np.zeros(1)])
    assert run.result() is trained and not model.get_weights()[0].any()


def test_a_failed_run_gives_the_object_its_last_kept_state(cluster):
    model, failing = line(), Hook(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cluster.fit(model, X, X, epochs=3, callbacks=[failing], wait=False, **ALONE).result()
    assert int(model.optimizer.iterations) == 4


class Late(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = (keras.layers.Dense(2), keras.layers.Dense(2))

    def build(self, _):
        self.last = self.add_weight((2, 1), "glorot_uniform")

    def call(self, x):
        return self.blocks[1](self.blocks[0](x)) @ self.last


@pytest.mark.parametrize("make", [Late, lambda: keras.Sequential([keras.layers.Dense(1)])])
def test_an_unbuilt_model_starts_from_the_weights_of_its_seed(cluster, make):
    def fitted(fit):
        keras.utils.set_random_seed(3)
        (model := make()).compile("sgd", "mse")
        fit(model)
        return model

    assert_same_weights(
        fitted(lambda model: cluster.fit(model, X, X, **ALONE)),
        fitted(lambda model: model.fit(X, X, 8, verbose=0, shuffle=False)),
    )


def test_loose_variables_and_recurrent_states_are_trained_and_not_shared(cluster):
    beta, x = tf.Variable(0.0, trainable=False), keras.Input(batch_shape=(8, 1, 1))
    cell = keras.layers.SimpleRNN(1, stateful=True)
    model = keras.Model(x, keras.layers.Lambda(lambda v: v + beta)(cell(x)))
    model.compile(keras.optimizers.SGD(0.0), lambda _, said: said)
    hook = Hook(on_epoch_begin=lambda epoch, _: (beta.assign(epoch), cell.reset_states()))
    trained = cluster.fit(model, X[..., None], X, epochs=2, callbacks=[hook], **ALONE)
    assert trained.history["loss"][1] - trained.history["loss"][0] == pytest.approx(1)
    assert state(model) == (then := state(trained.model)) and cell.states[0].numpy().any()
    beta.assign(9.0)
    cell.reset_states()
    assert state(trained.model) == then and np.max(trained.model(np.ones((8, 1, 1)))) <= 2


def test_several_optimizers_are_built_and_filled(cluster):
    model, data, _ = gan_with_a_gradient_penalty()
    trained = cluster.fit(model, *data, workers=1)
    assert state(model) == state(trained.model)


def test_a_second_fit_keeps_the_encoding_and_grows_the_table(cluster):
    ids = keras.Input((), dtype="int64", name="user")
    model = keras.Model({"user": ids}, (table := keras.layers.Embedding(4, 1, "zeros"))(ids))
    model.compile(optimizer := keras.optimizers.Adam(0.1), "mse")
    old, new = (pd.DataFrame({"user": list(users), "y": 1.0}) for users in ("mnmn", "abab"))
    first = cluster.fit(model, old, label="y", features={"user": "user"}, ids="user", workers=1)
    model.predict_on_batch({"user": np.array([3])})
    second = cluster.fit(model, new, workers=1)
    assert (second.new_values, second.epoch) == ({"user": 2}, [0])
    assert encoding_of(model).sizes == {"user": 6} and model.optimizer is optimizer
    assert state(model) == state(second.model) and len(first.model.get_weights()[0]) == 4
    rows = model.predict_on_batch({"user": np.arange(6)})
    np.testing.assert_array_equal(rows, table.embeddings)
    np.testing.assert_array_equal(second.predict(pd.DataFrame({"user": [*"mnab"]})), rows[2:])
    with pytest.raises(DtfError, match=r"trained with label=\['y'\]"):
        cluster.fit(model, new.assign(z=0.0), label="z")


def test_a_sharded_table_arrives_in_the_object(cluster):
    model = visit_counter(6, table=dtf_lab.ShardedEmbedding)
    first = cluster.fit(model, numbered(6), workers=1, **COUNTED)
    cluster.fit(model, numbered(6), workers=1, callbacks=[Hook()], **COUNTED)
    counts = [one({"id": np.arange(6)}).numpy().ravel().tolist() for one in (first.model, model)]
    assert counts == [[1] * 6, [2] * 6]


@pytest.mark.parametrize("built", [True, False])
def test_a_model_made_under_a_strategy_is_trained(cluster, built):
    with tf.distribute.MirroredStrategy(["/cpu:0"]).scope():
        model = line() if built else Late()
        model.compile("adam", "mse", metrics=["mae"])
    trained = cluster.fit(model, X, X, callbacks=[Hook()] if built else None, **ALONE)
    assert state(model) == state(trained.model)
    model.fit(X, X, 8, verbose=0)
    assert model.optimizer.iterations.numpy() == 8
