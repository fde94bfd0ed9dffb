"""Layers, losses, metrics and training steps of the kind that users write themselves."""

import keras
import tensorflow as tf
from keras import ops


class Penalized(keras.Layer):
    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return x


class Twice(keras.Layer):
    """Calls one layer twice."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def build(self, shape):
        self.layer.build(shape)

    def call(self, x):
        return self.layer(self.layer(x))


class MonteCarloDropout(keras.layers.Dropout):
    def call(self, x):
        return super().call(x, training=True)


def in_batch_loss(y_true, y_pred):
    """Every other row of the batch is a negative example."""
    scores = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(scores, axis=-1) - ops.sum(y_pred * y_true, axis=-1)


def spread(y_true, y_pred):
    """A metric of the batch as a whole."""
    return ops.max(y_pred) - ops.min(y_pred)


class Highest(keras.Metric):
    """A metric whose state does not add up."""

    def __init__(self, name="highest"):
        super().__init__(name=name)
        self.value = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(ops.abs(y_pred))))

    def result(self):
        return self.value + 0  # Keras would log the variable itself, which validation then changes.


class Totals(keras.Metric):
    """A metric with a dict of results."""

    def __init__(self, name="totals"):
        super().__init__(name=name)
        self.rows, self.total = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.rows.assign_add(ops.cast(ops.shape(y_pred)[0], "float32"))
        self.total.assign_add(ops.sum(ops.square(y_pred)))

    def result(self):
        return {"rows": self.rows + 0, "energy": self.total / ops.maximum(self.rows, 1)}


class OwnLoss:
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        extra = ops.mean(ops.square(keras.tree.flatten(y_pred)[0]))
        return super().compute_loss(x, y, y_pred, sample_weight, training) + 0.1 * extra


class OwnStep:
    """The training step of Keras's guide."""

    def gradients(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compute_loss(x, y, predicted, weights)
            scaled = self.optimizer.scale_loss(loss)
        rows = tf.shape(keras.tree.flatten(x)[0])[0]
        next(one for one in self.metrics if one.name == "loss").update_state(loss, rows)
        logs = self.compute_metrics(x, y, predicted, weights)
        return tape.gradient(scaled, self.trainable_weights), logs

    def train_step(self, data):
        gradients, logs = self.gradients(data)
        self.optimizer.apply(gradients, self.trainable_weights)
        return logs


class RenamedMetric:
    """Returns a tracker's result under another name than the tracker's."""

    def prepare(self):
        self.counter = keras.metrics.Sum(name="counter")

    def train_step(self, data):
        logs = super().train_step(data)
        self.counter.update_state(tf.ones(tf.shape(keras.tree.flatten(data)[0])[:1]))
        return {"loss": logs["loss"], "seen": self.counter.result()}


class TwoOptimizers(OwnStep):
    """Updates the last weight, and then the others from a second pass, as a GAN does."""

    def prepare(self):
        self.second = keras.optimizers.SGD(0.02, momentum=0.5)

    def train_step(self, data):
        self.second.apply(self.gradients(data)[0][-1:], self.trainable_weights[-1:])
        gradients, logs = self.gradients(data)
        self.optimizer.apply(gradients[:-1], self.trainable_weights[:-1])
        return logs


STEPS = {
    "compute_loss": OwnLoss,
    "train_step": OwnStep,
    "renamed metric": RenamedMetric,
    "two optimizers": TwoOptimizers,
}
