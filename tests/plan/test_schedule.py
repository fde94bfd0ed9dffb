import math
import time

import dask
import keras
import numpy as np
import pytest

import dtf_lab
from dtf_lab.plan.schedule import Review, review
from tests.support import every_mode, learnable, sleeper, small_model


def noisy(rows, seed=0):
    frame = learnable(rows, seed)
    return frame.assign(y=frame.y ^ (np.random.default_rng(seed).random(rows) < 0.15))


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([3, 2, 1], Review(2)),
        ([1, 2, 2, 2], Review(0, 1, True)),
        ([1, 2, 2, 2, 0.5], Review(4, 1)),
        ([1, 2, 2, 2, 2, 2], Review(0, 2, True)),
        ([1, 0.9999, 0.9998, 0.9997], Review(3, 1, True)),
        ([1, math.nan], Review(0)),
    ],
)
def test_a_plateau_is_so_many_epochs_without_a_real_gain(losses, expected):
    assert review(losses, patience=3) == expected


@pytest.mark.slow
def test_auto_stops_by_itself_and_keeps_the_best_weights(cluster):
    model, held_out = small_model(optimizer=keras.optimizers.Adam(0.05)), noisy(200, seed=1)
    options = {"label": "y", "epochs": "auto", "mode": "sync", "seed": 0, "batch_size": 2}
    trained = cluster.fit(model, noisy(120), validation_data=held_out, **options)
    losses = trained.history.val_loss
    assert len(losses) < 200 and losses.iloc[-1] > losses.min() + 1e-3
    assert cluster.evaluate(trained, held_out)["loss"] == pytest.approx(losses.min(), abs=1e-5)


@pytest.mark.slow
@every_mode
def test_auto_suits_a_hundred_rows_in_every_mode(cluster, mode):
    trained = cluster.fit(dtf_lab.tabular(), learnable(100), label="y", epochs="auto", mode=mode)
    assert cluster.evaluate(trained, learnable(500, seed=1))["accuracy"] > 0.88


@pytest.mark.slow
@pytest.mark.parametrize("averages", [False, True])
def test_an_auto_fit_that_is_resumed_ends_as_an_unbroken_one(cluster, tmp_path, averages):
    class Breaks(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == len(whole.history) - 3:
                raise KeyError("broken")

    options = {"label": "y", "epochs": "auto", "mode": "sync", "seed": 0, "batch_size": 2}

    def model():
        own = small_model(optimizer=keras.optimizers.Adam(0.05))
        return dtf_lab.tabular(width=4) if averages else own

    whole = cluster.fit(model(), noisy(120), **options)
    with pytest.raises(Exception, match="broken"):
        cluster.fit(model(), noisy(120), checkpoint_dir=tmp_path, callbacks=[Breaks()], **options)
    resumed = cluster.fit(model(), noisy(120), checkpoint_dir=tmp_path, **options)
    assert resumed.history.val_loss.tolist() == pytest.approx(whole.history.val_loss.tolist())
    np.testing.assert_allclose(resumed.predict(noisy(9)), whole.predict(noisy(9)), atol=1e-5)


@pytest.mark.slow
@every_mode
def test_tabular_scores_shows_and_keeps_the_average_of_its_weights(cluster, mode, tmp_path):
    shown, held_out = [], noisy(200, seed=1)
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: shown.append(watch.model.get_weights())
    )
    options = {"label": "y", "epochs": "auto", "mode": mode, "validation_data": held_out}
    model = dtf_lab.tabular(width=8)
    with dask.config.set({"dtf.recovery.keep-checkpoints": 200}):
        trained = cluster.fit(
            model, noisy(600), checkpoint_dir=tmp_path, callbacks=[watch], **options
        )
    losses = trained.history.val_log_loss
    assert cluster.evaluate(trained, held_out)["log_loss"] == pytest.approx(losses.min(), abs=1e-5)
    kept = trained.model.get_weights()
    assert all(map(np.array_equal, kept, shown[losses.argmin()]))
    stored = sorted(tmp_path.glob("*.npz"))[:2]
    first, second = (np.load(path)["state/model/1/kernel"] for path in stored)
    np.testing.assert_allclose(shown[1][0], (first + 2 * second) / 3, atol=1e-6)


def test_a_time_limit_ends_a_fit_within_an_epoch_and_validates_it(cluster):
    options = {"label": "y", "batch_size": 1, "validation_data": learnable(3), "mode": "sync"}
    trained = cluster.fit(small_model(sleeper(0.05)), learnable(60_000), time_limit="2s", **options)
    assert len(trained.history) == 1 and np.isfinite(trained.history.val_loss).all()
    assert 0 < trained.model.optimizer.iterations.numpy() < 100


@pytest.mark.slow
def test_a_fit_whose_time_runs_out_between_two_epochs_validates_all_the_same(cluster):
    late = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: epoch or time.sleep(3))
    options = {"label": "y", "validation_split": 0.2, "validation_freq": 500, "callbacks": [late]}
    trained = cluster.fit(small_model(), learnable(), epochs=999, time_limit=3, **options)
    assert trained.history.val_loss.notna().iloc[-1]


@pytest.mark.slow
def test_the_rate_of_tabular_falls_to_fit_a_time_limit(cluster):
    options = {"label": "y", "epochs": 100_000, "mode": "sync", "time_limit": 10}
    trained = cluster.fit(dtf_lab.tabular(learning_rate=0.01), learnable(3000), **options)
    assert len(trained.history) < 100_000 and trained.model.optimizer.learning_rate < 0.001


@pytest.mark.slow
def test_a_time_limit_ends_a_search_with_the_trials_it_had(cluster):
    options = {"label": "y", "epochs": 100_000, "validation_split": 0.2, "time_limit": 6}

    def model(trial):  # At this rate one epoch beats a coin's 0.693, however slow the machine.
        return small_model(optimizer=keras.optimizers.Adam(0.1))

    found = cluster.search(model, learnable(200), trials=1000, seed=0, **options)
    assert len(found.study.trials) < 1000 and found.best.history.val_loss.iloc[-1] < 0.6


@pytest.mark.slow
def test_tabular_trains_until_it_stops_improving_unless_it_is_given_epochs(cluster):
    # It needs a seed, since a rare draw leaves all four units of a layer dead from the start.
    trained = cluster.fit(dtf_lab.tabular(width=4), learnable(300), label="y", workers=1, seed=0)
    assert len(trained.history) > 8 and trained.history.val_accuracy.max() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [4, "auto"])
def test_a_callback_that_sets_the_rate_of_tabular_is_obeyed(cluster, epochs):
    class Halts(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.optimizer.learning_rate = 0.0

    usual = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.0 if epoch else rate)
    callbacks = [Halts() if epochs == "auto" else usual]
    options = {"label": "y", "epochs": epochs, "validation_split": 0.2, "workers": 1}
    trained = cluster.fit(dtf_lab.tabular(width=4), learnable(300), callbacks=callbacks, **options)
    assert len(trained.history) >= 4 and np.ptp(trained.history.val_loss) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda one: setattr(one, "learning_rate", 0.0), dtf_lab.DtfError, "tabular lowers"),
        (lambda one: one.learning_rate.assign(0.0), dtf_lab.DtfError, "tabular lowers"),
        (lambda one: len(one), TypeError, "has no len"),
    ],
)
def test_a_callback_that_cannot_set_the_rate_of_tabular_is_told_why(cluster, change, kind, words):
    own = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: change(own.model.optimizer))
    options = {"label": "y", "epochs": 2, "workers": 1, "callbacks": [own]}
    with pytest.raises(kind, match=words):
        cluster.fit(dtf_lab.tabular(width=4), learnable(100), **options)


@pytest.mark.slow
def test_a_trial_is_judged_by_its_last_weights_whatever_validation_freq_is(cluster):
    held_out = learnable(50, seed=1)
    options = {"label": "y", "epochs": 3, "validation_data": held_out, "validation_freq": 2}
    found = cluster.search(lambda trial: small_model(), learnable(100), trials=1, **options)
    assert found.best.history.val_loss.isna().tolist() == [True, False, False]
    assert found.study.best_value == pytest.approx(cluster.evaluate(found.best, held_out)["loss"])
