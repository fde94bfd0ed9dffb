import threading

import keras
import numpy as np
import pandas as pd
import pytest

from dtf_lab.driver.fit.callbacks.watching import watches_batches
from tests.support import learnable, partitioned, small_model

callbacks = keras.callbacks


def xy(frame):
    return frame[list("abc")].to_numpy(), frame.y.to_numpy()


@pytest.mark.slow
def test_validation_equals_a_one_process_evaluation(cluster, mode):
    held_out = learnable(501, seed=1)
    model = small_model(keras.layers.BatchNormalization(), metrics=["accuracy", "auc", "precision"])
    validation = partitioned(held_out, [1, 0, 500])
    trained = cluster.fit(model, learnable(), label="y", validation_data=validation, mode=mode)
    expected = trained.model.evaluate(*xy(held_out), return_dict=True, verbose=0)
    assert cluster.evaluate(trained, held_out) == pytest.approx(expected, abs=1e-5)
    validated = {name: trained.history[f"val_{name}"].loc[1] for name in expected}
    assert validated == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_early_stopping_restores_the_best_weights(cluster, mode):
    contrary = learnable(300, seed=1).assign(y=lambda frame: 1 - frame.y)
    stopper = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model = small_model(optimizer=keras.optimizers.Adam(0.02))
    options = {"validation_data": contrary, "callbacks": [stopper], "batch_size": 32}
    trained = cluster.fit(model, learnable(), label="y", epochs=50, mode=mode, **options)
    assert len(trained.history) == 3 and stopper.stopped_epoch == 2
    loss = trained.model.evaluate(*xy(contrary), verbose=0)
    assert loss == pytest.approx(trained.history.val_loss.loc[1], abs=1e-5)


@pytest.mark.slow
def test_a_changed_learning_rate_reaches_the_nodes(cluster, mode):
    weights = []
    listed = [
        callbacks.LearningRateScheduler(lambda epoch: [0.1, 0.0, 0.1][epoch]),
        callbacks.LambdaCallback(
            on_epoch_end=lambda *_: weights.append(listed[0].model.get_weights()[0].tolist())
        ),
    ]
    trained = cluster.fit(
        small_model(), learnable(), label="y", epochs=3, callbacks=listed, mode=mode
    )
    assert weights[0] == weights[1] != weights[2]
    assert trained.history.learning_rate.tolist() == pytest.approx([0.1, 0, 0.1])


def test_files_are_written_once(cluster, tmp_path):
    listed = [
        callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.TensorBoard(tmp_path / "board"),
    ]
    options = {"label": "y", "epochs": 3, "validation_data": learnable(50), "callbacks": listed}
    trained = cluster.fit(small_model(), learnable(), **options)
    assert pd.read_csv(tmp_path / "log.csv").loss.tolist() == pytest.approx(trained.history.loss)
    saved = keras.saving.load_model(tmp_path / "3.keras")
    assert (saved.get_weights()[0] == trained.model.get_weights()[0]).all()
    assert trained.history.learning_rate.tolist() == pytest.approx([1e-3, 1e-3, 5e-4])
    assert len(list(tmp_path.glob("board/*/events.*"))) == 2


def test_batch_hooks_are_called_in_order_and_can_stop_training(cluster):
    calls = []

    class Recorder(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            calls.append(f"epoch {epoch}")

        def on_train_batch_begin(self, batch, logs=None):
            calls.append(f"begin {batch}")

        def on_train_batch_end(self, batch, logs=None):
            assert np.isfinite(logs["loss"])
            calls.append(f"end {batch}")
            self.model.stop_training = len(calls) > 6

    options = {"label": "y", "epochs": 5, "batch_size": 30, "mode": "sync"}
    trained = cluster.fit(small_model(), learnable(60), callbacks=[Recorder()], **options)
    one_epoch = ["begin 0", "end 0", "begin 1", "end 1"]
    assert calls == ["epoch 0", *one_epoch, "epoch 1", *one_epoch[:2]]
    assert int(trained.model.optimizer.iterations.numpy()) == 3


@pytest.mark.slow
def test_callbacks_that_do_nothing_for_a_batch_do_not_stop_the_workers():
    from mlflow.keras import MlflowCallback

    class Printing(callbacks.TerminateOnNaN):
        def on_batch_end(self, batch, logs=None):
            print(batch)

    assert not any(map(watches_batches, [callbacks.TerminateOnNaN(), MlflowCallback()]))
    assert all(map(watches_batches, [Printing(), MlflowCallback(False, log_every_n_steps=2)]))


def test_a_callback_that_raises_ends_the_job(cluster):
    failing = callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cluster.fit(small_model(), learnable(), label="y", callbacks=[failing])
    assert cluster.status().job.state == "failed"


def test_callbacks_run_in_the_callers_thread_and_an_interrupt_there_keeps_the_model(cluster):
    threads = set()

    def note(epoch, logs):
        threads.add(threading.current_thread())
        if epoch:
            raise KeyboardInterrupt

    noting = [callbacks.LambdaCallback(on_epoch_end=note)]
    with pytest.raises(KeyboardInterrupt):
        cluster.fit(small_model(), learnable(), label="y", epochs=9, callbacks=noting)
    assert threads == {threading.current_thread()}
    assert cluster.runs[-1].state == "cancelled" and len(cluster.runs[-1].trained.history) == 2
