import json
import os
import pickle
import signal

import dask
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import dtf_lab
from dtf_lab import ShardedEmbedding
from dtf_lab.networks.training.tables import RowPartitioner
from tests.support import (
    COUNTED,
    ROOT,
    dask_client,
    numbered,
    partitioned,
    stored,
    until,
    visit_counter,
)

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def every_table_is_large():
    with dask.config.set({"dtf.tables.local-bytes": 0}):
        yield


def counts(trained):
    return set(trained.model.layers[1].reader.all_rows().ravel().tolist())


def ratings(rows=3000):
    random = np.random.default_rng(0)
    user, film = random.integers(40, size=rows), random.integers(30, size=rows)
    return pd.DataFrame(
        {"user": [f"u{n}" for n in user], "film": film, "y": user % 3 + film % 2 * 1.0}
    )


@given(st.integers(1, 9), st.integers(1, 64))
def test_ids_with_any_stride_are_spread_evenly_and_found_again(servers, stride):
    partitioner, keys = RowPartitioner([(10**6, 4)], servers), np.arange(0, 4000 * stride, stride)
    owners, places = partitioner.locate(keys)
    assert np.bincount(owners).max() < 1.3 * len(keys) / servers
    np.testing.assert_array_equal(partitioner.keys(owners, places), keys)


def test_each_row_counts_once_in_every_mode_and_no_worker_holds_the_table(cluster, mode):
    model = visit_counter(600, table=ShardedEmbedding)
    trained = cluster.fit(model, numbered(600), mode=mode, epochs=2, batch_size=16, **COUNTED)
    assert counts(trained) == {2} and trained.model.count_params() == 1
    assert cluster.evaluate(trained, numbered(600), batch_size=1)["loss"] == -2
    assert cluster.runs[-1].name in cluster.status().unsaved


def test_a_table_that_was_pickled_is_read_in_this_process_and_in_a_dask_task(cluster):
    rows = numbered(20)
    trained = cluster.fit(visit_counter(20, table=ShardedEmbedding), rows, **COUNTED)
    assert counts(pickle.loads(pickle.dumps(trained))) == {1}
    assert set(cluster.client.compute(trained.embeddings("id")).result().vector_0) == {1}


@slow
@pytest.mark.parametrize(
    ("kind", "computed"), [("SGD", False), ("Adagrad", False), ("AdamW", True)]
)
def test_rows_are_updated_as_keras_updates_them(cluster, kind, computed):
    """Rows that are fetched ahead lag, so only ids that the model computes get several steps."""
    first = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")

    def model(table):
        keras.utils.set_random_seed(0)
        ids = keras.Input((), dtype="int64", name="id")
        vectors = table(4, 3, weights=[first])(ids + 0 if computed else ids)
        made = keras.Model({"id": ids}, keras.layers.Dense(1)(vectors))
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)
        made.compile(getattr(keras.optimizers, kind)(rate), "mse")
        return made

    rows = pd.DataFrame({"id": [0, 1, 2, 3] * (1 + 2 * computed), "v": 1.0})
    options = {"epochs": 3, "batch_size": 4, "shuffle": False, "workers": 1, "mode": "sync"}
    trained = cluster.fit(model(ShardedEmbedding), rows, **options, **COUNTED)
    trained = cluster.fit(trained, rows, **options)
    plain = model(keras.layers.Embedding)
    plain.fit({"id": rows.id.to_numpy()}, rows.v, 4, 6, shuffle=False, verbose=0)
    found = trained.embeddings("id").compute() if not computed else None
    np.testing.assert_allclose(trained.predict(rows[:4]), plain({"id": np.arange(4)}), atol=1e-4)
    assert computed or np.allclose(found.iloc[:, 1:], plain.get_weights()[0], atol=1e-4)


@slow
def test_tabular_shards_large_tables_and_the_result_is_used_as_any_other(cluster, tmp_path):
    rows, options = ratings(), {"label": "y", "hash_ids": {"user": 2**21}, "ids": "film"}
    trained = cluster.fit(dtf_lab.tabular("number"), rows, epochs="auto", time_limit=20, **options)
    assert trained.model.count_params() < 10**5
    rmse, predicted = cluster.evaluate(trained, rows)["rmse"], trained.predict(rows)
    assert rmse < 0.25 and np.sqrt(((predicted.prediction - rows.y) ** 2).mean()) == pytest.approx(
        rmse, 1e-3
    )
    pd.testing.assert_frame_equal(cluster.predict(trained, rows).compute(), predicted, atol=1e-5)
    films = cluster.client.compute(trained.embeddings("film")).result()
    assert sorted(films.film) == list(range(30)) and films.shape == (30, 17)
    with pytest.raises(ValueError, match="without its rows"):
        trained.model.save(tmp_path / "lossy.keras")
    trained.save(tmp_path / "saved")
    assert cluster.runs[-1].name not in cluster.status().unsaved
    assert sum(path.stat().st_size for path in (tmp_path / "saved").iterdir()) < 2**22
    loaded = dtf_lab.load(tmp_path / "saved")
    pd.testing.assert_frame_equal(loaded.predict(rows), predicted)
    loaded.export(tmp_path / "served")
    serve = tf.saved_model.load(str(tmp_path / "served")).signatures["serving_default"]
    served = serve(user=tf.constant(rows.user.tolist()), film=tf.constant(rows.film))
    np.testing.assert_allclose(served["prediction"], predicted, atol=1e-4)


@slow
def test_early_stopping_puts_the_tables_back_too(cluster):
    stopping = keras.callbacks.EarlyStopping(
        "loss", mode="max", patience=2, restore_best_weights=True
    )
    model = visit_counter(60, table=ShardedEmbedding)
    trained = cluster.fit(model, numbered(60), epochs=9, callbacks=[stopping], **COUNTED)
    assert len(trained.history) == 3 and counts(trained) == {1}


@slow
def test_tables_train_under_mixed_float16_as_in_keras(cluster):
    def model(table):
        ids = keras.Input((), dtype="int64", name="id")
        layer = table(9, 1, embeddings_initializer="ones", dtype="mixed_float16")
        made = keras.Model({"id": ids}, layer(ids))
        made.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5), 2.0**17), "mse")
        return made

    rows = pd.DataFrame({"id": range(9), "v": 2.0})
    options = {"epochs": 4, "batch_size": 1, "shuffle": False, "workers": 1}
    trained = cluster.fit(model(ShardedEmbedding), rows, **options, **COUNTED)
    (plain := model(keras.layers.Embedding)).fit(
        {"id": rows.id.to_numpy()}, rows.v, 1, 4, shuffle=False, verbose=0
    )
    np.testing.assert_allclose(trained.model.layers[1].get_weights(), plain.get_weights(), 1e-2)


def test_what_the_ps_nodes_cannot_hold_or_do_is_refused(cluster):
    with pytest.raises(ValueError, match=r"take 7\.28 TiB.*It takes \d+ such nodes"):
        cluster.fit(visit_counter(10**12, table=ShardedEmbedding), numbered(9), **COUNTED)
    (model := visit_counter(9, table=ShardedEmbedding)).compile("rmsprop", "mse")
    with pytest.raises(ValueError, match="cannot train under this RMSprop"):
        cluster.fit(model, numbered(9), **COUNTED)
    with pytest.raises(ValueError, match="Only dtf_lab's fit can train"):
        model.fit({"id": np.arange(9)}, np.ones(9), verbose=0)


@slow
def test_tables_outlive_losses_and_changes_of_size_and_resume_on_other_ps_nodes(tmp_path):
    data = partitioned(numbered(3000), [300] * 10)
    model = visit_counter(3000, 0.01, ShardedEmbedding)
    options = {"batch_size": 16, "mode": "sync", "wait": False, **COUNTED}
    often = dask.config.set({"dtf.recovery.checkpoint-interval": "150ms"})
    with often, dask_client(3) as client, dtf_lab.start(client, ps=2, worker=2) as dtf:

        def ps(number):
            return next(node for node in dtf.status().nodes if node.name == f"ps/{number}")

        def trains_on():
            rows = dtf.status().workers[0].rows
            until(lambda: dtf.status().workers[0].rows > rows + 400 or run.done(), 60)

        run = dtf.fit(model, data, epochs=8, **options)
        until(lambda: ps(0).lookups_per_second and "lookups" in repr(dtf.status()), 60)
        os.kill(ps(1).pid, signal.SIGKILL)
        trains_on()
        os.kill(client.run(os.getpid)[ps(0).dask_worker], signal.SIGKILL)
        until(lambda: dtf.status().job.restarts >= 2)
        trains_on()
        dtf.scale(ps=3)
        unsaved = run.result(120)
        assert counts(unsaved) == {8} and stored(dtf)[1] > 0

        model = visit_counter(3000, 0.01, ShardedEmbedding)
        run = dtf.fit(model, data, epochs=2, checkpoint_dir=tmp_path, **options)
        until(lambda: len(run.history) and dtf.status().job.rows > 800, 60)
        run.cancel()
        assert min(path.stat().st_size for path in tmp_path.glob("rows-*")) < 3000 * 12 / 6
        dtf.scale(ps=1)
        resumed = dtf.fit(model, data, epochs=3, checkpoint_dir=tmp_path, **options).result(60)
        dtf.scale(ps=0)
        whole = dtf.fit(resumed, data, **options).result(60)
        assert set(whole.model.get_weights()[0].ravel()) == {4}
    assert counts(resumed) == {3} and counts(unsaved) == {8}


@slow
def test_sharded_tables_resume_from_s3_and_are_saved_there(cluster, s3):
    model, data = visit_counter(600, table=ShardedEmbedding), numbered(600)
    options = {"checkpoint_dir": "s3://lab/sharded/checkpoints", "storage_options": s3, **COUNTED}
    cluster.fit(model, data, **options)
    with pytest.warns(UserWarning, match="Resuming.* after 1 of 3"):
        trained = cluster.fit(model, data, epochs=3, **options)
    trained.save("s3://lab/sharded/model", s3)
    loaded = dtf_lab.load("s3://lab/sharded/model", s3, {"Total": type(model.loss)})
    assert counts(loaded) == {3}


def test_format_4_with_hashed_ids_and_a_sharded_table_opens_whole():
    loaded = dtf_lab.load(sample := ROOT / "tests/samples/model-4")
    expected = json.loads(sample.with_name("model-4-predictions.json").read_text())
    rows = pd.concat([ratings(8), ratings(4).assign(user="never seen")])
    np.testing.assert_allclose(loaded.predict(rows).prediction, expected, rtol=1e-4)
