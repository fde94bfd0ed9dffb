"""keras-hub's classifiers, with its own `fit` and `predict` as the reference."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import dtf_lab
from tests.pictures import class_folders
from tests.support import assert_same_weights, copy_of

pytestmark = pytest.mark.slow
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a"]


def text_classifier():
    from keras_hub import models

    keras.utils.set_random_seed(0)
    backbone = models.DistilBertBackbone(len(WORDS), 1, 2, 8, 16, dropout=0, max_sequence_length=8)
    tokens = models.DistilBertTextClassifierPreprocessor(models.DistilBertTokenizer(WORDS), 8)
    model = models.DistilBertTextClassifier(backbone, 2, tokens, dropout=0)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    return model


def serve(trained, folder, **columns):
    trained.export(folder)
    function = tf.saved_model.load(str(folder)).signatures["serving_default"]
    return function(**{name: tf.constant(values) for name, values in columns.items()})["prediction"]


@pytest.mark.parametrize("as_object", [True, False])
def test_a_text_classifier_learns_from_raw_text_what_its_own_fit_does(cluster, tmp_path, as_object):
    rows = pd.DataFrame(
        {"review": ["a good film", "bad", "good", "a bad film"] * 3, "y": [1, 0] * 6}
    )
    texts, plain = rows.review.tolist(), text_classifier()
    options = {"label": "y", "epochs": 3, "mode": "sync"}
    trained = cluster.fit(text_classifier() if as_object else text_classifier, rows, **options)
    plain.fit(texts, rows.y.to_numpy(), batch_size=12, epochs=3, verbose=0)
    assert_same_weights(trained.model, plain, 1e-4)
    if not as_object:
        return
    expected = plain.predict(texts, verbose=0)
    trained.save(tmp_path / "saved")
    loaded = dtf_lab.load(tmp_path / "saved")
    for ours, theirs in zip(
        loaded.model.optimizer.variables, plain.optimizer.variables, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    served = serve(loaded, tmp_path / "served", review=texts)
    for found in (loaded.predict(rows), cluster.predict(loaded, rows).compute(), served):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    loss = plain.evaluate(texts, rows.y.to_numpy(), verbose=0)[0]
    assert cluster.evaluate(loaded, rows)["loss"] == pytest.approx(loss, abs=1e-3)


def test_a_head_on_a_frozen_resnet_is_keras_own_and_its_checkpoints_are_small(cluster, tmp_path):
    import keras_hub

    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=2
    )
    model.backbone.trainable, model.preprocessor.image_size = False, (48, 48)
    model.compile(keras.optimizers.SGD(0.05))
    rows = dtf_lab.read(class_folders(tmp_path / "pictures", 6)).compute()
    options = {"label": "label", "images": {"path": (32, 32)}, "mode": "sync", "workers": 2}
    options["checkpoint_dir"] = tmp_path / "run"
    cluster.fit(copy_of(model), rows, epochs=1, **options)
    with pytest.warns(UserWarning, match="Resuming"):
        trained = cluster.fit(copy_of(model), rows, epochs=2, **options)
    assert max(path.stat().st_size for path in (tmp_path / "run").iterdir()) < 2**19
    sized = [Image.open(path).convert("RGB").resize((32, 32), Image.BILINEAR) for path in rows.path]
    pixels = np.array(sized, "float32")
    model.fit(pixels, (rows.label == "upright").to_numpy(int), batch_size=12, epochs=2, verbose=0)
    expected = model.predict(pixels, verbose=0)
    np.testing.assert_allclose(trained.predict(rows), expected, atol=1e-3)
    contents = [(tmp_path / path).read_bytes() for path in rows.path]
    np.testing.assert_allclose(
        serve(trained, tmp_path / "served", path=contents), expected, atol=0.05
    )


def test_the_extra_is_enough_for_a_pretrained_distilbert(cluster):
    import keras_hub

    model = keras_hub.models.TextClassifier.from_preset(
        "hf://distilbert/distilbert-base-uncased", num_classes=2
    )
    model.backbone.trainable, model.preprocessor.sequence_length = False, 16
    model.compile(keras.optimizers.Adam(0.002))
    texts = ["a wonderful film, I loved it", "dull, long and badly acted"]
    rows = pd.DataFrame({"review": texts * 32, "y": [1, 0] * 32})
    trained = cluster.fit(model, rows, label="y", batch_size=4, epochs=3, mode="sync")
    found = np.asarray(trained.predict(rows[:2]))
    np.testing.assert_allclose(found, trained.model.predict(texts, verbose=0), atol=1e-4)
    assert found.argmax(1).tolist() == [1, 0]


def test_lora_trains_as_in_keras(cluster):
    from keras_hub import models

    backbone = models.GPT2Backbone(9, 1, 2, 8, 8, dropout=0, max_sequence_length=4)
    model = models.GPT2CausalLM(backbone, preprocessor=None)
    backbone.enable_lora(2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1.0), loss, jit_compile=False)
    tokens = np.random.default_rng(0).integers(9, size=(16, 4), dtype="int32")
    x = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    options = {"batch_size": 8, "shuffle": False}
    trained = cluster.fit(copy_of(model), x, tokens % 3, workers=1, **options)
    model.fit(x, tokens % 3, verbose=0, **options)
    assert_same_weights(trained.model, model, 1e-4)
