"""The model that trains is the one that was given, with all that its config leaves out."""

import importlib
import pickle
import sys

import dask.dataframe as dd
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.common import pickling
from dtf_lab.networks import in_place, keras_internals
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.inspecting import variables
from tests.programs.catalogue import X, Y, compiled, gan_with_a_gradient_penalty, mlp
from tests.support import copy_of


class Scaled(keras.Model):
    def __init__(self, scale=1.0, **options):
        super().__init__(**options)
        self.dense, self.scale, self.shift = keras.layers.Dense(1), scale, 0.0
        self.beta = tf.Variable(0.0, trainable=False)

    def call(self, x):
        return self.dense(x) * self.scale + self.shift + self.beta


def subclassed():
    (model := Scaled(3.0)).shift = 5.0
    model(X)
    return compiled(model)


def with_a_loss_over_its_own_weights():
    model = mlp(6)
    return compiled(model, lambda y, said: (y - said) ** 2 + tf.reduce_sum(model.weights[0] ** 2))


def with_a_late_penalty():
    (model := mlp(6)).weights[0].regularizer = keras.regularizers.L2(1.0)
    return compiled(model)


def with_a_layer_in_two_models():
    shared, rows = keras.layers.Dense(6), keras.Input((6,))
    first, second = (keras.Sequential([keras.Input((6,)), shared]) for _ in range(2))
    return compiled(keras.Model(rows, keras.layers.Dense(1)(second(first(rows)))))


def deep():
    hidden = rows = keras.Input((6,))
    for _ in range(300):
        hidden = keras.layers.Identity()(hidden)
    return compiled(keras.Model(rows, Scaled(2.0)(hidden)))


@pytest.mark.parametrize(
    "make",
    [
        subclassed,
        with_a_loss_over_its_own_weights,
        with_a_late_penalty,
        with_a_layer_in_two_models,
        deep,
    ],
)
def test_a_copy_trains_on_as_the_original_does(make):
    def step(model):
        return float(model.train_step((tf.constant(X), tf.constant(Y[:, None])))["loss"])

    step(model := make())
    copy = pickling.unpack(pickling.pack(Blueprint.of(model))).instantiate(None)
    assert [step(copy) for _ in range(3)] == pytest.approx([step(model) for _ in range(3)])
    assert len(copy.weights) == len(model.weights) and len(copy.get_config()) == len(
        model.get_config()
    )


def test_a_subclass_is_saved_and_pickled_with_its_attributes(cluster, tmp_path):
    model = subclassed()
    model.beta.assign(2.0)
    expected = (trained := cluster.fit(model, X, Y)).predict(X)
    trained.save(tmp_path)
    for again in (
        pickle.loads(pickle.dumps(trained)),
        dtf_lab.load(tmp_path, None, {"Scaled": Scaled}),
    ):
        pd.testing.assert_frame_equal(again.predict(X), expected)


@pytest.mark.parametrize("held", ["by the model", "by the loss", "as a weight"])
def test_a_variable_that_a_callback_sets_reaches_the_workers(cluster, mode, held):
    model = Scaled(0.0)
    beta = model.beta if held == "by the model" else keras.Variable(0.0, trainable=False)
    if held == "as a weight":
        model.beta = beta
    extra = beta if held == "by the loss" else 0
    compiled(model, lambda _, said: said + extra)
    anneal = keras.callbacks.LambdaCallback(lambda epoch, _: beta.assign(epoch))
    trained = cluster.fit(model, X, Y, epochs=3, mode=mode, callbacks=[anneal])
    assert list(trained.history.loss) == pytest.approx([0, 1, 2])


def test_a_schedule_counts_the_batches_of_all_workers_and_goes_on(cluster, mode):
    model, rates = mlp(6), []
    model.compile(
        keras.optimizers.SGD(keras.optimizers.schedules.PolynomialDecay(1e-3, 96, 0)), "mse"
    )
    note = keras.callbacks.LambdaCallback()
    note.on_epoch_end = lambda *_: rates.append(float(note.model.optimizer.learning_rate))
    options = {"epochs": 2, "batch_size": 10, "mode": mode, "callbacks": [note]}
    cluster.fit(cluster.fit(model, X[:240], Y[:240], **options), X[:240], Y[:240], **options)
    assert rates == pytest.approx([7.5e-4, 5e-4, 2.5e-4, 0], abs=3e-5)


class Summed(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


def test_a_loss_that_its_own_step_sums_gets_the_whole_update(cluster):
    model = Summed([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(1.0))
    assert cluster.fit(model, np.ones((90, 1)), np.ones(90)).model.get_weights()[0] == 90


def test_several_optimizers_are_refused_in_a_mode_that_cannot_run_them(cluster):
    model, data, _ = gan_with_a_gradient_penalty()
    with pytest.raises(DtfError, match="Use mode='local'"):
        cluster.fit(model, *data, mode="sync")


def test_an_eager_step_runs_as_python_and_its_prints_arrive(cluster, capsys):
    def loss(y, said):
        print("rows:", len(y.numpy()))
        return (y - said[:, 0]) ** 2

    model, options = compiled(mlp(6), loss, run_eagerly=True), {"batch_size": 100, "shuffle": False}
    trained = cluster.fit(copy_of(model), X, Y, validation_data=(X, Y), **options)
    assert capsys.readouterr().out.startswith("rows: 100\nrows: 100\nrows: 56\n")
    plain = model.fit(X, Y, validation_data=(X, Y), verbose=0, **options).history
    np.testing.assert_allclose(trained.history.val_loss, plain["val_loss"], 1e-4)


def test_a_vocabulary_file_travels(cluster, tmp_path):
    (words := tmp_path / "words.txt").write_text("oak\nelm")
    lookup = keras.layers.StringLookup(vocabulary=str(words))
    model = keras.Sequential(
        [keras.Input((), dtype="string"), lookup, keras.layers.Embedding(3, 1)]
    )
    model.compile(keras.optimizers.SGD(0.5), "mse")
    words.unlink()
    trained = cluster.fit(model, ["oak", "elm"] * 200, [1.0, 2.0] * 200, batch_size=8)
    np.testing.assert_allclose(trained.predict(["elm", "oak"]).prediction, [2, 1], 0.01)


def test_a_module_beside_the_notebook_travels_as_it_now_is(cluster, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_parts.py").write_text(
        "def loss(y, said):\n    return 0 * said + y\n"
        "def label(rows):\n    import own_level\n    return rows.assign(y=own_level.LEVEL)\n"
    )
    own, rows = importlib.import_module("own_parts"), dd.from_pandas(pd.DataFrame(X), 2)
    for level in (2.0, 30.0):
        (tmp_path / "own_level.py").write_text(f"LEVEL = {level}")
        importlib.invalidate_caches()
        trained = cluster.fit(compiled(mlp(6), own.loss), rows, label="y", transform=own.label)
        assert trained.history.loss.item() == level


def test_any_model_predicts_and_is_evaluated_with_no_fit(cluster):
    text = keras.Input((), dtype="string")
    (words := keras.layers.TextVectorization(output_sequence_length=3)).adapt(["a b c"])
    outputs = {"ids": (ids := words(text)), "vectors": keras.layers.Embedding(5, 2)(ids)}
    encoder, texts = keras.Model(text, outputs), ["c b", "a a b"] * 9
    for data in (texts, dd.from_pandas(pd.DataFrame({"review": texts}), 3)):
        for name, found in cluster.predict(encoder, data, as_array=True).items():
            expected = encoder(tf.constant(texts))[name].numpy()
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_array_equal(found.compute(), expected)
    model = compiled(mlp(6))
    expected = model.evaluate(X, Y, sample_weight=Y**2, verbose=0)
    assert cluster.evaluate(model, X, Y, sample_weight=Y**2)["loss"] == pytest.approx(
        expected, 1e-4
    )


def test_a_copy_made_under_a_remat_scope_still_rematerializes(cluster):
    with keras.RematScope("full"):
        model = compiled(mlp(6))
    trained = cluster.fit(model, X, Y, epochs=2)
    assert keras_internals.rematerializes(trained.model.layers[-1])
    assert trained.history.loss[1] < trained.history.loss[0] and len(trained.predict(X)) == len(X)


def scaling_the_loss():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())


def chosen_by_a_function():
    plain, adaptive = keras.optimizers.SGD(), keras.optimizers.Adam()
    return keras.optimizers.MultiOptimizer(lambda one: plain if "bias" in one.path else adaptive)


@pytest.mark.parametrize("optimizer", [scaling_the_loss, chosen_by_a_function])
def test_the_state_of_an_optimizer_that_wraps_others_is_copied_there_and_back(optimizer):
    def values(model):
        return {name: one.numpy().tolist() for name, one in variables.state_of(model).items()}

    (model := mlp(6)).compile(optimizer(), "mse", run_eagerly=True)
    for _ in range(2):  # The optimizer is not built yet, and then it is.
        before, blueprint = values(model), Blueprint.of(model)
        blueprint.build_optimizer(copy := blueprint.instantiate(None))
        assert before.items() <= values(copy).items()
        copy.train_on_batch(X, Y)
        assert values(model) == before
        in_place.copy_into(model, copy, blueprint, None)
        assert values(model) == values(copy)
        model.train_on_batch(X, Y)
