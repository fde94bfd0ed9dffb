"""Small Keras programs, as their users write them. Each returns a model and its `fit` arguments."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

PROGRAMS = {}
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(256, 6)).astype("float32")
Y = X[:, 0] - 2 * X[:, 1]
CLASSES = (X[:, 0] > 0).astype("int32")
IMAGES = (RANDOM.random((256, 8, 8, 1)) * 0.5 + 0.5 * CLASSES[:, None, None, None]).astype("f4")
TOKENS = RANDOM.integers(1, 12, (256, 5)).astype("int32")
SENTENCES = np.array([f"a {('dull', 'fine')[c]} film" for c in CLASSES], object)
slices = tf.data.Dataset.from_tensor_slices


def program(exact=True):
    """One that is not `exact` draws random numbers, which differ from process to process."""

    def note(function):
        PROGRAMS[function.__name__] = function, exact
        return function

    return note


def compiled(model, loss="mse", rate=0.01, **options):
    model.compile(keras.optimizers.Adam(rate), loss, **options)
    return model


def mlp(*shape, out=1, activation=None):
    hidden = [layers.Flatten(), layers.Dense(16, "relu"), layers.Dense(out, activation)]
    return keras.Sequential([keras.Input(shape), *hidden])


def convnet():
    first = [keras.Input((8, 8, 1)), layers.Conv2D(4, 3, activation="relu")]
    return keras.Sequential([*first, layers.Flatten(), layers.Dense(1, "sigmoid")])


@program()
def weighted_arrays():
    options = {"sample_weight": 1 + CLASSES, "validation_data": (X, Y), "validation_freq": 2}
    return compiled(mlp(6)), (X, Y), {"batch_size": 16, **options}


@program()
def class_weights_and_a_schedule():
    schedule = keras.optimizers.schedules.CosineDecay(0.02, 100)
    model = compiled(mlp(6, activation="sigmoid"), "binary_crossentropy", schedule)
    return model, (slices((X, CLASSES)).batch(16),), {"class_weight": {0: 1.0, 1: 3.0}}


@program(exact=False)
def convolutions_with_mixup():
    def mix(one, other):
        share = tf.random.uniform((), 0.8, 1)
        return tuple(share * a + (1 - share) * b for a, b in zip(one, other, strict=True))

    halves = (slices((IMAGES, CLASSES.astype("f4"))).shuffle(256).batch(16) for _ in range(2))
    return compiled(convnet(), "binary_crossentropy"), (tf.data.Dataset.zip(*halves).map(mix),), {}


@program(exact=False)
def augmentation_layers_in_the_pipeline():
    flip = layers.RandomFlip()
    data = slices((IMAGES, CLASSES)).shuffle(99).batch(16).map(lambda x, y: (flip(x), y))
    return compiled(convnet(), "binary_crossentropy"), (data.prefetch(tf.data.AUTOTUNE),), {}


@program()
def segmentation():
    image = keras.Input((None, None, 1))
    down = layers.MaxPooling2D()(skip := layers.Conv2D(4, 3, padding="same")(image))
    mask = layers.Conv2D(2, 1)(layers.concatenate([layers.UpSampling2D()(down), skip]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    data = (IMAGES, (IMAGES[..., 0] > 0.5).astype("uint8"))
    return compiled(keras.Model(image, mask), loss, 0.03), data, {"batch_size": 16}


class Vae(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.seeds, self.tracker = keras.random.SeedGenerator(1), keras.metrics.Mean("loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, spread = ops.split(self.encoder(data), 2, -1)
            z = mean + ops.exp(spread / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)
            error = ops.sum((self.decoder(z) - data) ** 2, 1)
            loss = ops.mean(error - 0.05 * ops.sum(1 + spread - mean**2 - ops.exp(spread), 1))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


@program(exact=False)
def variational_autoencoder():
    return compiled(Vae(mlp(6, out=8), mlp(4, out=6)), None), (X,), {"batch_size": 16}


class Wgan(keras.Model):
    def __init__(self, critic, generator):
        super().__init__()
        self.critic, self.generator = critic, generator

    def compile(self, for_critic, for_generator):
        super().compile()
        self.for_critic, self.for_generator = for_critic, for_generator

    def train_step(self, real):
        noise = tf.random.normal((tf.shape(real)[0], 2))
        for _ in range(2):
            with tf.GradientTape() as tape:
                between = (real + (fake := self.generator(noise))) / 2
                with tf.GradientTape() as inner:
                    inner.watch(between)
                    judged = self.critic(between)
                penalty = (tf.norm(inner.gradient(judged, between) + 1e-6, axis=1) - 1) ** 2
                loss = ops.mean(self.critic(fake) - self.critic(real)) + ops.mean(penalty)
            weights = self.critic.trainable_weights
            self.for_critic.apply(tape.gradient(loss, weights), weights)
        with tf.GradientTape() as tape:
            loss = -ops.mean(self.critic(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.for_generator.apply(tape.gradient(loss, weights), weights)
        return {"gap": ops.abs(ops.mean(fake) - ops.mean(real))}


@program(exact=False)
def gan_with_a_gradient_penalty():
    model = Wgan(mlp(6), mlp(2, out=6))
    model.compile(keras.optimizers.Adam(0.01, 0.5), keras.optimizers.Adam(0.005, 0.5))
    return model, (slices(X + 3).batch(16, drop_remainder=True),), {}


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def compile(self, optimizer, alpha):
        super().compile(optimizer)
        self.alpha = alpha

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        target = self.alpha * y[:, None] + (1 - self.alpha) * self.teacher(x)
        return ops.mean((y_pred - target) ** 2)

    def call(self, x):
        return self.student(x)

    def fit(self, *args, **kwargs):
        print("Distilling.")
        return super().fit(*args, **kwargs)


@program()
def distillation():
    (teacher := mlp(6)).trainable = False
    (model := Distiller(mlp(6), teacher)).compile(keras.optimizers.Adam(0.01), 0.7)
    return model, (X, Y), {"batch_size": 16}


@program()
def siamese_pair():
    tower, pair = mlp(6, out=3), [keras.Input((6,)), keras.Input((6,))]
    distance = layers.Lambda(lambda two: ops.sum((two[0] - two[1]) ** 2, 1), ())
    model = keras.Model(pair, distance([tower(one) for one in pair]))
    return compiled(model), ([X, X[::-1]], (Y - Y[::-1]) ** 2 / 9), {"batch_size": 16}


class Towers(keras.Model):
    def __init__(self):
        super().__init__()
        self.users, self.items = layers.Embedding(12, 4), layers.Embedding(12, 4)

    def call(self, ids):
        return self.users(ids["user"]) @ ops.transpose(self.items(ids["item"]))

    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        own = ops.arange(ops.shape(y_pred)[0])
        return ops.mean(keras.losses.sparse_categorical_crossentropy(own, y_pred, True))


@program()
def two_towers():
    model, ids = Towers(), {"user": TOKENS[:, 0], "item": 12 - TOKENS[:, 0]}
    model(ids)
    return compiled(model, None, 0.05), (ids,), {"batch_size": 16}


@program()
def sequence_to_sequence():
    source, so_far = (keras.Input((None,), dtype="int32", name=name) for name in "ab")
    _, state = layers.GRU(8, return_state=True)(layers.Embedding(12, 8)(source))
    decoded = layers.GRU(8, return_sequences=True)(layers.Embedding(12, 8)(so_far), state)
    model = keras.Model({"a": source, "b": so_far}, layers.Dense(12, "softmax")(decoded))
    data = slices(({"b": TOKENS, "a": TOKENS[:, ::-1]}, TOKENS % 3)).batch(16)
    return compiled(model, "sparse_categorical_crossentropy"), (data,), {}


def uneven_rows():
    for row in TOKENS:
        yield row[: 1 + row[1] % 5], row[0] % 2


def reader_of_tokens():
    embedded = [keras.Input((None,), dtype="int32"), layers.Embedding(12, 4, mask_zero=True)]
    model = keras.Sequential([*embedded, layers.GRU(4), layers.Dense(1, "sigmoid")])
    specs = tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.int32)
    data = tf.data.Dataset.from_generator(uneven_rows, output_signature=specs)
    return compiled(model, "binary_crossentropy", 0.03), data


@program()
def padded_text_from_a_generator():
    model, data = reader_of_tokens()
    return model, (data.padded_batch(16),), {}


@program()
def bucketed_text():
    model, data = reader_of_tokens()
    return model, (data.bucket_by_sequence_length(lambda x, _: tf.size(x), [3], [16, 16]),), {}


@program()
def masked_text():
    tokens = keras.Input((5,), dtype="int32")
    hidden = layers.Embedding(12, 8)(tokens)
    hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(2, 4)(hidden, hidden))
    model = keras.Model(tokens, layers.Dense(12, "softmax")(hidden))
    alike, masked = np.repeat(TOKENS[:, :1], 5, 1), np.arange(5) == TOKENS[:, 1:2] % 5
    data = slices((alike * ~masked, alike, masked.astype("f4"))).batch(16)
    return compiled(model, "sparse_categorical_crossentropy"), (data,), {}


@program()
def text_vectorized_in_the_pipeline():
    (words := layers.TextVectorization(output_mode="multi_hot")).adapt(SENTENCES)
    model = compiled(mlp(words.vocabulary_size(), activation="sigmoid"), "binary_crossentropy")
    data = slices((SENTENCES, CLASSES)).batch(16).map(lambda text, y: (words(text), y)).cache()
    return model, (data,), {}


@program()
def forecast():
    series = np.sin(np.arange(270, dtype="f4") / 4)[:, None]
    data = keras.utils.timeseries_dataset_from_array(series, series[8:], 8, batch_size=16)
    model = keras.Sequential([keras.Input((8, 1)), layers.LSTM(8), layers.Dense(1)])
    return compiled(model), (data,), {"validation_data": data.take(2)}


@program()
def low_rank_adapters():
    model = mlp(6, out=2)
    for dense in model.layers[1:]:
        dense.enable_lora(2)
    return compiled(model), (X, np.stack([Y, -Y], 1)), {"batch_size": 16}


@program()
def two_outputs():
    hidden = layers.Dense(16, "relu")(rows := keras.Input((6,)))
    outputs = {"amount": layers.Dense(1)(hidden), "sign": layers.Dense(1, "sigmoid")(hidden)}
    model = compiled(keras.Model(rows, outputs), {"amount": "mse", "sign": "binary_crossentropy"})
    return model, (), {"x": X, "y": {"amount": Y, "sign": CLASSES}, "batch_size": 16}


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return X[16 * index :][:16], Y[16 * index :][:16]


@program()
def py_dataset():
    return compiled(mlp(6)), (Batches(),), {"validation_data": Batches(), "validation_steps": 3}


@program()
def endless_python_pipeline():
    def scaled(x, y):
        x = tf.numpy_function(lambda row: np.tanh(row), [x], tf.float32)
        return tf.ensure_shape(x, [6]), y

    data = slices((X, Y)).repeat().map(scaled).batch(16)
    return compiled(mlp(6)), (data,), {"steps_per_epoch": 11, "initial_epoch": 1}
