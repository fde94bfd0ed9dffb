"""The batches that plain Keras reads."""

import warnings

import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator


def without_autotuning(data):
    """Freeing an iterator can wait a minute for the autotuning thread, which changes no batch."""
    if not isinstance(data, tf.data.Dataset):
        return data
    options = tf.data.Options()
    options.autotune.enabled = False
    return data.with_options(options)


def keras_batches(data, *, epochs, steps_per_epoch, shuffle, before_epoch):
    """Return each epoch's batches as flat lists of arrays. This is `fit` with no model."""
    x, y, weights = (*data, None, None)[:3] if isinstance(data, tuple) else (data, None, None)
    iterator = TFEpochIterator(
        x=x,
        y=y,
        sample_weight=weights,
        steps_per_epoch=steps_per_epoch,
        shuffle=shuffle,
        distribute_strategy=tf.distribute.get_strategy(),
    )
    iterator.reset()
    read = []
    for epoch in range(epochs):
        before_epoch(epoch)
        read.append(batches := [])
        with warnings.catch_warnings(action="ignore"), iterator.catch_stop_iteration():
            for _, _, source in iterator:
                batches.append([leaf.numpy() for leaf in tf.nest.flatten(next(source))])
    return read
