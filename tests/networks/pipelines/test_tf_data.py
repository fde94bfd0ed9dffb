import gc
import threading
import weakref

import keras
import pytest
import tensorflow as tf

from dtf_lab import DtfError
from dtf_lab.common import pickling
from dtf_lab.networks.pipelines import data_internals
from dtf_lab.networks.pipelines.tf_data import DatasetPipeline

D = tf.data.Dataset


def batches(stream):
    return (batch[0].tolist() for batch in stream.epoch() if batch)


@pytest.mark.parametrize("as_garbage", [False, True])
def test_an_iterator_that_is_slow_to_free_holds_up_no_other_work(monkeypatch, as_garbage):
    """TensorFlow's own delay is a rare race, so here the real iterator is made to wait."""
    begun, allowed, freed = (threading.Event() for _ in range(3))
    element_reader = data_internals.element_reader

    def slow_to_free(iterator, cancellation):
        weakref.finalize(iterator, lambda: (begun.set(), allowed.wait(20), freed.set()))
        return element_reader(iterator, cancellation)

    monkeypatch.setattr(data_internals, "element_reader", slow_to_free)
    holder = [batches(DatasetPipeline(D.range(6).repeat().batch(2)).open_stream(None, False))]
    assert next(holder[0]) == [0, 1]
    if as_garbage:
        holder.append(holder)
    del holder
    gc.collect()
    assert begun.wait(20) and not freed.is_set()
    allowed.set()
    assert freed.wait(20)


def test_a_pass_that_is_left_unfinished_frees_its_cache_file_for_the_next(tmp_path):
    cached = D.range(600).batch(2).cache(str(tmp_path / "rows"))
    stream = DatasetPipeline(cached).open_stream(1, False)
    for _ in range(5):
        stream.restart()
        assert list(batches(stream)) == [[0, 1]]


@pytest.mark.parametrize("steps", [None, 3])
def test_epochs_that_are_skipped_leave_the_stream_where_reading_them_would(steps):
    read, skipped = (
        DatasetPipeline(D.range(10).shuffle(10, seed=1).batch(2)).open_stream(steps, False)
        for _ in range(2)
    )
    for _ in range(3):
        list(batches(read))
        skipped.skip_epoch(1, reads=bool(steps))
    assert list(batches(skipped)) == list(batches(read))


def test_a_dataset_travels_to_a_detached_fit_with_its_python_functions():
    dataset = D.range(6).map(lambda n: tf.numpy_function(lambda k: -k, [n], tf.int64))
    dataset = dataset.map(lambda n: tf.ensure_shape(n, ())).cache().shuffle(6, seed=1).batch(6)
    arrived = pickling.unpack(pickling.pack(DatasetPipeline(dataset)))
    assert list(batches(arrived.open_stream(None, False))) == [next(iter(dataset)).numpy().tolist()]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: D.range(9), "Call batch"),
        (lambda: D.range(9).map(tf.range).ragged_batch(2), "RaggedTensor. Make it dense"),
        (lambda: D.range(9).shuffle(9, None, False).take(5).batch(2), "detached.*seed="),
    ],
)
def test_a_dataset_that_cannot_serve_is_refused_with_the_remedy(make, words):
    keras.utils.clear_session()
    tf.random.set_seed(None)
    with pytest.raises(DtfError, match=words):
        pickling.pack(DatasetPipeline(make()))
