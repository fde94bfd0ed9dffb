"""The number of workers changes how fast a model learns, and never what."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.support import assert_same_weights, until

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(100, 4)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
TOKENS = RANDOM.integers(1, 9, (100, 4)) * (np.arange(4) < RANDOM.integers(1, 5, (100, 1)))
OPTIONS = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}


def dense(*middle, loss="mse", **options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(4, "tanh"), *middle, layers.Dense(1)])
    rate = keras.optimizers.schedules.CosineDecay(0.02, 14)
    model.compile(keras.optimizers.SGD(rate, 0.9), loss, **options)
    return model


def masked():
    table = layers.Embedding(9, 1, mask_zero=True)
    model = keras.Sequential([keras.Input((4,), dtype="int64"), table])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model


def centred(y_true, y_pred):
    return ops.square(y_pred - ops.mean(y_pred) - y_true)


def worst(y_true, y_pred):
    return ops.max(ops.abs(y_true - y_pred))


class Counts(keras.Layer):
    def build(self, shape):
        self.steps = self.add_weight((), "zeros", "int32", trainable=False, name="steps")

    def call(self, x):
        self.steps.assign_add(1)
        return x * (1 + ops.cast(self.steps, "float32") / 20)


def both(cluster, make, data, **ours):
    """Fit under Keras and on the cluster, and require the same weights and logs."""
    keras.utils.set_random_seed(0)
    expected = (plain := make()).fit(*data, **OPTIONS).history
    keras.utils.set_random_seed(0)
    trained = cluster.fit(model := make(), *data, **OPTIONS, **ours)
    assert_same_weights(model, plain, 1e-4)
    assert model.history.history == {n: pytest.approx(v, 1e-4) for n, v in expected.items()}
    return trained.run["plan"]


@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda: dense(loss=keras.losses.MeanSquaredError("sum")), (X, Y / 9)),
        (masked, (TOKENS, X[..., None])),
    ],
    ids=["summed", "masked"],
)
def test_three_workers_divide_a_loss_that_is_no_mean_over_the_rows(cluster, make, data):
    assert both(cluster, make, data, workers=3) == "sync mode on 3 workers."


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: dense(loss=centred), "not the sum of those for its rows"),
        pytest.param(lambda: dense(Counts()), "writes .*steps", marks=pytest.mark.slow),
    ],
    ids=["in-batch loss", "step counter"],
)
def test_a_step_that_cannot_be_divided_is_noticed(cluster, make, words):
    with pytest.warns(UserWarning, match=f"sync mode on 1 worker.*{words}"):
        both(cluster, make, (X, Y), mode="sync")


@pytest.mark.slow
def test_an_in_batch_loss_gets_whole_batches_on_the_workers_that_are_named(cluster):
    trained = cluster.fit(dense(loss=centred), X, Y, workers=2, **OPTIONS)
    assert trained.run["plan"].startswith("local mode on 2 workers: the step's batch cannot be")


@pytest.mark.slow
def test_dropout_is_no_obstacle_and_a_metric_of_whole_batches_is_named(cluster):
    with pytest.warns(UserWarning, match="sync mode on 2 workers: 'worst' comes out otherwise"):
        cluster.fit(dense(layers.Dropout(0.5), metrics=[worst]), X, Y, workers=2, **OPTIONS)


def test_a_small_step_takes_one_worker_and_draws_what_keras_draws(cluster):
    plan = both(cluster, lambda: dense(layers.Dropout(0.5), metrics=[worst]), (X, Y))
    assert plan.startswith("sync mode on 1 worker: sharing so small a step")


@pytest.mark.slow
def test_a_seeded_shuffle_is_the_same_on_any_number_of_workers(cluster):
    table, models = pd.DataFrame(np.hstack([X, Y]), columns=list("abcdy")), []
    for workers in (1, 3):
        keras.utils.set_random_seed(0)
        cluster.fit(model := dense(), table, label="y", epochs=2, workers=workers)
        models.append(model)
    assert int(models[1].optimizer.iterations) == 8
    assert_same_weights(*models)


@pytest.mark.slow
def test_a_schedule_stands_where_local_mode_has_brought_it(cluster):
    cluster.fit(model := dense(), X, Y, mode="local", workers=2, **OPTIONS | {"batch_size": 10})
    assert int(model.optimizer.iterations) == 20


@pytest.mark.slow
def test_costly_maps_run_on_every_worker_and_once_for_each_row(cluster):
    def noted(x, y):
        with tf.control_dependencies([tf.print("mapped", x[0])]):
            return tf.matmul(x[None], tf.eye(4))[0], y

    def counts():
        return [cluster.logs(f"worker/{n}").count("mapped") for n in range(3)]

    data, before = tf.data.Dataset.from_tensor_slices((X, Y)).map(noted).batch(16), counts()
    keras.utils.set_random_seed(0)
    (plain := dense()).fit(X, Y, **OPTIONS | {"epochs": 1})
    keras.utils.set_random_seed(0)
    cluster.fit(model := dense(), data)
    assert_same_weights(model, plain)
    until(lambda: np.subtract(counts(), before).tolist() == [36, 32, 32])


def two_heads(optimizer, second_loss):
    hidden = layers.Dense(4, "tanh")(given := keras.Input((4,)))
    model = keras.Model(given, [layers.Dense(1, name=name)(hidden) for name in "ab"])
    model.compile(optimizer, ["mse", second_loss])
    return model


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_multi_optimizer_trains_a_model_with_an_output_that_has_no_loss(cluster):
    def make():
        rule = keras.optimizers.OptimizerMap(
            keras.optimizers.SGD(0.05), {".*bias": keras.optimizers.Adam()}
        )
        return two_heads(keras.optimizers.MultiOptimizer(rule), None)

    both(cluster, make, (X, [Y, Y]), workers=2)


def test_each_outputs_loss_is_the_mean_over_all_rows(cluster):
    model = two_heads("sgd", "mae")
    scores = cluster.evaluate(model, X, [Y, Y], batch_size=33)
    assert scores["b_loss"] == pytest.approx(np.abs(model(X)[1] - Y).mean(), 1e-5)


def test_a_second_fit_goes_on_with_what_a_wrapped_optimizer_does_not_list(cluster):
    def fitted_twice(fit):
        keras.utils.set_random_seed(0)
        model = dense()
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05)), "mse")
        for _ in range(2):
            fit(model, X[:32], Y[:32], **OPTIONS)
        return model

    assert_same_weights(fitted_twice(cluster.fit), fitted_twice(keras.Model.fit), 1e-4)


def test_nan_in_arrays_reaches_a_model_that_deals_with_it(cluster):
    def where_known(y_true, y_pred):
        return ops.square(ops.where(ops.isnan(y_true), y_pred, y_true) - y_pred)

    def make():
        fill = layers.Lambda(lambda x: ops.where(ops.isnan(x), 5.0, x))
        model = keras.Sequential([keras.Input((4,)), fill, layers.Dense(1)])
        model.compile("sgd", where_known)
        return model

    both(cluster, make, (np.where(X > 1, np.nan, X), np.where(Y > 1, np.nan, Y)), workers=2)


def test_a_rate_that_a_callback_has_lowered_is_no_new_setting_for_the_checkpoint(cluster, tmp_path):
    (model := dense()).compile(keras.optimizers.SGD(0.1), "mse")
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    options = OPTIONS | {"callbacks": [halve], "checkpoint_dir": tmp_path}
    first = cluster.fit(model, X, Y, **options)
    with pytest.warns(UserWarning, match="nothing is trained now"):
        cluster.fit(model, X, Y, **options)
    assert_same_weights(model, first.model)
    assert model.optimizer.learning_rate.numpy() == pytest.approx(0.025)


class Clips(keras.Sequential):
    """Goes on after its update, as the critic of a Wasserstein GAN does."""

    def train_step(self, data):
        logs = super().train_step(data)
        for weight in self.trainable_weights:
            weight.assign(ops.clip(weight, -0.1, 0.1))
        return logs


class CountsUpdates(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data) | {
            "updates": ops.cast(self.optimizer.iterations, "float32")
        }


@pytest.mark.parametrize("kind", [Clips, CountsUpdates])
def test_what_follows_the_update_in_a_step_sees_its_effect(cluster, kind):
    def make():
        (model := kind([keras.Input((4,)), layers.Dense(1)])).compile("sgd", "mse")
        return model

    assert "after its update" in both(cluster, make, (X, Y))


def root_of_mean(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


def over_known(y_true, y_pred):
    known = ops.cast(y_true != 99, "float32")  # No label of the first batch is unknown.
    return ops.sum(known * ops.square(y_true - y_pred)) / ops.sum(known)


@pytest.mark.parametrize("loss", [root_of_mean, over_known])
@pytest.mark.filterwarnings("ignore:The fit uses")
def test_a_loss_that_pools_its_rows_is_noticed_though_the_first_batch_hides_it(cluster, loss):
    labels = np.where((np.arange(100)[:, None] > 50) & (Y > 0) & (loss is over_known), 99, Y + 50)
    plan = both(cluster, lambda: dense(loss=loss), (X, labels), mode="sync")
    assert "not the sum of those for its rows" in plan


def test_a_loss_that_takes_its_own_mean_is_divided(cluster):
    def make():
        return dense(loss=lambda y_true, y_pred: 3 * tf.reduce_mean(tf.square(y_true - y_pred)))

    assert "sync mode on 2 workers" in both(cluster, make, (X, Y), workers=2)


def test_metric_objects_hold_what_they_would_under_keras(cluster):
    def seen(fit, evaluate):
        keras.utils.set_random_seed(0)
        model, found = dense(metrics=[error := keras.metrics.RootMeanSquaredError()]), []
        watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: found.append(error.result()))
        fit(model, X, Y, **OPTIONS)
        found.append(error.result())
        fit(model, X, Y, **OPTIONS, validation_split=0.2, callbacks=[watch])
        evaluate(model, X[:40], Y[:40], verbose=0)
        return [*map(float, [*found, error.result()])]

    expected = seen(keras.Model.fit, keras.Model.evaluate)
    assert seen(cluster.fit, cluster.evaluate) == pytest.approx(expected, 1e-4)


def test_dropout_that_stays_on_draws_anew_in_each_evaluation(cluster):
    given = keras.Input((4,))
    (model := keras.Model(given, layers.Dropout(0.5)(given, training=True))).compile("sgd", "mse")
    assert len({cluster.evaluate(model, X, X[::-1])["loss"] for _ in range(3)}) == 3


def test_other_arrays_may_have_any_shape_and_type_that_the_model_takes(cluster):
    def make():
        stack = [keras.Input((None, 1)), layers.GlobalAveragePooling1D(), layers.Dense(1)]
        (model := keras.Sequential(stack)).compile("sgd", "mse")
        return model

    held, scores = (X[:, :3, None], Y[:, 0]), []
    for fit, evaluate in (cluster.fit, cluster.evaluate), (keras.Model.fit, keras.Model.evaluate):
        keras.utils.set_random_seed(0)
        fit(model := make(), TOKENS[..., None], Y, validation_data=held, **OPTIONS)
        loss = evaluate(model, X[:, :2, None], Y[:, 0], verbose=0, return_dict=True)["loss"]
        scores.append([*model.history.history["val_loss"], loss])
    assert scores[0] == pytest.approx(scores[1], 1e-4)
