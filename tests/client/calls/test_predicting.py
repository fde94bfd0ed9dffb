import dask.array as da
import dask.dataframe as dd
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from dtf_lab import TrainedModel
from dtf_lab.client.calls.scoring import network_encoding
from dtf_lab.client.models.trained import history_frame
from dtf_lab.data.options import FeedOptions
from dtf_lab.data.sources.dask_collections import aligned_arrays
from dtf_lab.data.sources.in_memory import MemorySource
from tests.support import partitioned

X = np.random.default_rng(0).normal(size=(100, 3)).astype("float32")


def applying(function, shape=(3,), dtype="float32"):
    class Applied(keras.Layer):
        def call(self, x):
            return function(x)

    given = keras.Input(shape, dtype=dtype)
    return keras.Model(given, Applied(autocast=False)(given))


def as_trained(cluster, model, data, **options):
    encoding = network_encoding(cluster._link, model, data, FeedOptions.parse(options))
    return TrainedModel(model, encoding, history_frame([]))


def assert_as_keras(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, atol=1e-5)


def test_a_pair_of_arrays_is_the_inputs_of_a_subclassed_model(cluster):
    class Difference(keras.Model):
        def call(self, pair):
            return pair[0] - pair[1]

    assert_as_keras(cluster.predict(Difference(), x=[3 * X, X], as_array=True), 2 * X)
    trained = as_trained(cluster, Difference(), ((X, X),))
    assert_as_keras(trained.predict((3 * X, X)), 2 * X)
    assert_as_keras(trained.predict(((3 * X, X), X)), 2 * X)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_outputs_that_depend_on_the_batch_meet_the_batches_of_keras(cluster, batch_size):
    model = applying(lambda x: x - tf.reduce_mean(x, 0))
    found = cluster.predict(model, da.from_array(X, (45, 3)), batch_size, 0)
    assert_as_keras(found.compute(), model.predict(X, batch_size, 0))


def test_arrays_in_memory_are_cut_between_batches():
    lengths = MemorySource(np.zeros((50_001, 1000), "int8")).in_batches(32).lengths()
    assert sum(lengths) == 50_001 and len(lengths) > 1 and not any(n % 32 for n in lengths[:-1])


def test_dropout_that_stays_on_draws_anew_in_each_call_and_partition(cluster):
    given = keras.Input((50,))
    model = keras.Model(given, keras.layers.Dropout(0.5)(given, training=True))
    first, second = (cluster.predict(model, da.ones((96, 50), chunks=(32, 50))) for _ in range(2))
    rows = np.concatenate([first.compute(), second.compute()])
    assert len(np.unique(rows, axis=0)) == len(rows)
    assert_as_keras(first.compute(), rows[:96])


def test_datasets_generators_steps_and_callbacks_work_as_in_keras(cluster):
    model, ends = applying(lambda x: {"twice": 2 * x}), []
    endless = tf.data.Dataset.from_tensor_slices(X).batch(10).repeat()
    found = cluster.predict(model, endless, steps=3).compute()
    assert list(found) == ["twice_0", "twice_1", "twice_2"]
    assert_as_keras(found, 2 * X[:30])
    with pytest.raises(ValueError, match="never ends"):
        cluster.predict(model, endless)
    batches = ((part,) for part in np.split(X, 4))
    assert_as_keras(cluster.predict(model, batches, as_array=True)["twice"].compute(), 2 * X)
    watch = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda at, logs: ends.append(at))
    table = pd.DataFrame(X, columns=list("abc")).assign(id=range(100)).set_axis(range(5, 105))
    found = cluster.predict(model, partitioned(table, [7, 93]), 8, 0, 2, [watch], keep="id")
    assert found.compute().id.to_dict() == table.id[:16].to_dict() and ends == [0, 1]


def test_a_layer_with_state_meets_its_batches_in_order(cluster):
    class Counting(keras.Layer):
        def build(self):
            self.count = self.add_weight(shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.count.assign_add(1.0)
            return 0 * x + self.count

    model = keras.Sequential([keras.Input((3,)), Counting()])
    found = cluster.predict(model, da.from_array(X, (40, 3)), as_array=True).compute()
    assert found[:, 0].tolist() == (np.arange(100) // 32 + 1).tolist()


def test_outputs_may_vary_in_shape(cluster):
    model = applying(lambda x: x[:, : tf.shape(x)[0] // 16 + 1])
    assert_as_keras(cluster.predict(model, X[:64], as_array=True), X[:64])
    lengths = cluster.predict(model, X).compute().prediction.map(len)
    assert lengths.tolist() == [3] * 96 + [1] * 4


def test_whole_numbers_stay_exact_beside_rows_that_have_no_window(cluster):
    def last(x):
        number = tf.cast(x[:, -1, 0], "int64")
        return {"large": number + 2**60, "odd": number % 2 == 1}

    table = pd.DataFrame({"a": np.arange(6.0)})
    trained = as_trained(cluster, applying(last, (3, 1)), table, window=3)
    large = pd.array([None, None, *range(2**60 + 2, 2**60 + 6)], "Int64")
    odd = pd.array([None, None, False, True, False, True], "boolean")
    lazy = cluster.predict(trained, partitioned(table, [1, 5]))
    in_order = cluster.predict(trained, table, steps=1)
    assert lazy.dtypes.tolist() == ["Int64", "boolean"]
    for found in (lazy.compute(), in_order.compute(), trained.predict(table)):
        pd.testing.assert_frame_equal(found, pd.DataFrame({"large": large, "odd": odd}))
    masked = cluster.predict(trained, table, as_array=True)["large"].compute()
    assert masked.tolist() == [None, None, *large[2:]]


def test_large_ids_reach_a_sequential_model_unrounded(cluster):
    layers = [keras.Input((1,), dtype="int64"), keras.layers.Flatten(autocast=False)]
    ids = np.array([[2**60 + 1]])
    assert cluster.predict(keras.Sequential(layers), ids, as_array=True).compute() == ids


def test_dask_collections_that_are_cut_at_different_rows_are_paired_by_row(cluster):
    table = pd.DataFrame({"a": range(100)})
    x, y = aligned_arrays(
        [dd.from_pandas(table, chunksize=25), dd.from_pandas(table.a, chunksize=27)]
    )
    assert x.chunks[0] == y.chunks[0] and (x[:, 0] == y).all().compute()


def test_nan_in_an_array_reaches_a_model_that_no_fit_has_seen(cluster):
    gapped = np.where(X > 1, np.nan, X)
    assert_as_keras(cluster.predict(applying(tf.identity), gapped, as_array=True), gapped)
