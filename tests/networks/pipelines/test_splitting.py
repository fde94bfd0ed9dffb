"""Which maps are left to the workers. `tests/compare` checks that the batches stay the same."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from dtf_lab.networks.pipelines import deferred_maps
from dtf_lab.networks.pipelines.splitting import split
from tests import pictures

D = tf.data.Dataset
LEVEL, CALLS, SCALE = tf.Variable(1.0), [], 3


def costly(number):
    row = tf.cast(number, tf.float32)[None, None]
    return tf.matmul(row, [[1.0]])[0]


def rows():
    return D.range(24)


def finished(dataset, salt=0):
    head, maps = split(dataset, may_be_steered=False)
    assert maps
    apply = deferred_maps.compiled(maps, [salt])
    return [apply(tf.nest.flatten(batch)) for batch in head.as_numpy_iterator()]


@pytest.mark.parametrize(
    "make",
    [
        lambda: rows().map(costly).shuffle(9, seed=1).batch(4).prefetch(1),
        lambda: rows().map(costly).repeat(2).skip(3).take(30).batch(4).map(lambda x: x - x[0]),
        lambda: D.zip(rows().map(costly), rows().map(lambda n: (n, -n))).batch(5),
    ],
    ids=["shuffled", "mapped after the batch", "zipped"],
)
def test_costly_maps_leave_the_driver_and_the_batches_stay(make):
    ours, theirs = make(), make()
    for _ in range(2):  # The second pass goes on with the shuffle's own seeds.
        expected = [tf.nest.flatten(batch) for batch in theirs.as_numpy_iterator()]
        np.testing.assert_equal(finished(ours), expected)


@pytest.mark.parametrize(
    "last",
    [
        lambda data: data.map(lambda x: x * LEVEL),
        lambda data: data.map(lambda x: tf.numpy_function(CALLS.index, [x], tf.int64)),
        lambda data: data.map(keras.layers.IntegerLookup(vocabulary=[1, 2])),
        lambda data: data.filter(lambda x: x[0] > 3),
        lambda data: data.cache(),
    ],
    ids=["variable", "Python", "table", "filter", "cache"],
)
def test_a_step_that_is_on_no_list_keeps_all_before_it_in_the_driver(last):
    dataset = last(rows().map(costly)).batch(4)
    assert split(dataset) == (dataset, ())


def in_python(function, kind=tf.numpy_function):
    return rows().map(lambda n: tf.ensure_shape(kind(function, [n], tf.int64), ())).batch(24)


def scaled(number):
    return np.int64(number) * SCALE


@pytest.mark.parametrize("kind", [tf.numpy_function, tf.py_function])
def test_a_python_function_of_libraries_and_constants_moves_unless_a_callback_may_set_those(kind):
    np.testing.assert_equal(finished(in_python(scaled, kind)), [[np.arange(24) * SCALE]])
    assert not split(in_python(scaled, kind), may_be_steered=True).maps
    assert split(in_python(lambda n: np.int64(n), kind), may_be_steered=True).maps


def rebinding(number):
    global SCALE
    SCALE = number
    return number


@pytest.mark.parametrize(
    "function",
    [
        lambda n: CALLS.append(n) or n,
        lambda n: [len(CALLS) for _ in "a"][0],  # noqa: RUF015 (the name is in inner code)
        lambda n: np.random.randint(9),
        lambda n: print(n) or n,
        lambda n: rebinding(n),
        lambda n, counter=itertools.count(): next(counter),  # noqa: B008
        lambda n: pictures.class_folders and n,
    ],
    ids=["list", "inner code", "random", "print", "global", "default", "own module"],
)
def test_a_python_function_that_touches_its_process_stays_in_it(function):
    assert not split(in_python(function), may_be_steered=False).maps


def test_a_folder_of_images_is_dealt_as_file_names(tmp_path):
    def images():
        return keras.utils.image_dataset_from_directory(folder, image_size=(4, 4), seed=1)

    folder = pictures.class_folders(tmp_path, 9)
    assert tf.nest.flatten(split(images()).head.element_spec)[0].dtype == tf.string
    np.testing.assert_equal(finished(images()), [*map(list, images().as_numpy_iterator())])


@pytest.mark.parametrize("kind", ["op", "layer"])
def test_each_worker_draws_its_own_numbers_and_equal_seeds_stay_paired(kind):
    def noise():
        if kind == "op":
            return lambda x: x + tf.random.normal([1], seed=5)
        layer = keras.layers.GaussianNoise(1.0, seed=5)
        return lambda x: layer(x, training=True)

    views = (D.from_tensors(0).repeat(7).map(costly).map(noise()) for _ in range(2))
    dataset = D.zip(*views).batch(4)
    draws = [np.concatenate(finished(dataset, salt), axis=1) for salt in (0, 1)]
    for images, masks in draws:
        np.testing.assert_array_equal(images, masks)
    assert len(np.unique(draws)) == 14
