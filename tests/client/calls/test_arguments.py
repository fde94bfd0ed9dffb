import inspect

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from dtf_lab import Cluster
from dtf_lab.client.calls import arguments
from dtf_lab.client.jobs.progress import EpochLines
from dtf_lab.data.sources.kinds import as_source
from dtf_lab.protocol.runs import RunFacts, RunStatus
from dtf_lab.protocol.status import JobStatus

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")


def by_position(function):
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]


def two_heads(loss, **compiled):
    given = keras.Input((3,))
    heads = [keras.layers.Dense(2, name=name)(given) for name in "ba"]
    model = keras.Model(given, heads)
    model.compile(keras.optimizers.SGD(0.0), loss, **compiled)
    return model


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
def test_the_positional_arguments_are_those_of_keras(call):
    assert by_position(getattr(Cluster, call))[3:] == by_position(getattr(keras.Model, call))[2:]


def test_only_the_options_that_were_passed_count_as_given():
    given = arguments.of_fit(X, (np.int64(8), 2, True), {"shuffle": "batch"}, None)
    assert given == {"batch_size": 8, "epochs": 2, "verbose": 1, "shuffle": False}
    with pytest.raises(TypeError, match="multiple values for argument 'batch_size'"):
        arguments.of_fit(X, (8,), {"batch_size": 8}, None)


@pytest.mark.parametrize(
    ("in_order", "expected"),
    [
        ((8, 0, 2), {"batch_size": 8, "verbose": 0, "steps": 2}),
        ((None, 0), {"verbose": 0}),
        (("a",), {"keep": "a"}),
        ((7,), {"keep": 7}),
        ((["a"], False), {"keep": ["a"], "transform": False}),
        ((None, len), {"transform": len}),
        ((None, None, True), {"as_array": True}),
    ],
)
def test_predict_tells_columns_to_keep_from_a_batch_size(in_order, expected):
    found = arguments.of_predict(pd.DataFrame(columns=["a", 7]), in_order, {})
    assert found == arguments.PredictArguments(**expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: tf.ragged.constant([[1], [2, 3]]), "ragged tensor. Pad"),
        (lambda: [[1], [2, 3]], "ragged list. Pad"),
        (lambda: tf.sparse.from_dense(X), "sparse array .* dense"),
    ],
)
def test_ragged_and_sparse_arrays_are_refused_by_name(data, message):
    with pytest.raises(ValueError, match=message):
        as_source((data(), X))


def test_epochs_that_the_scheduler_has_thinned_out_are_printed_too(capsys):
    history = [{"loss": 1.0}, {"loss": 2.0}, {"loss": 3.0}]
    status = RunStatus(JobStatus("id", "fit", epochs=3), RunFacts(), {1: history[0], 3: history[2]})
    with EpochLines(lambda: status, lambda: history, 4) as lines:
        lines.update()
    expected = [f"Epoch {4 + n}/7 - 0s - loss: {n}.0000" for n in (1, 2, 3)]
    assert capsys.readouterr().out.splitlines() == expected


def test_a_fit_by_position_prints_its_epochs_and_leaves_its_labels_uncut(cluster, capsys):
    model, y = two_heads(["mse", None]), X[:, :2]
    expected = model.evaluate(X, y, verbose=0)
    trained = cluster.fit(model, X, y, 8, 5, 2, None, None, None, None, workers=1)
    assert list(trained.history["loss"]) == pytest.approx([expected] * 5, rel=1e-4)
    titles = [line.split(" - ")[0] for line in capsys.readouterr().out.splitlines()]
    assert titles == [f"Epoch {n}/5" for n in range(1, 6)]


@pytest.mark.parametrize("heads", [1, 2])
def test_evaluate_lists_its_results_in_the_order_of_keras(cluster, heads):
    model, y = two_heads(["mse", "mae"], metrics=[["mse", "mae"], ["mae"]]), [X[:, :2], X[:, 1:]]
    if heads == 1:
        model, y = keras.Model(model.input, model.outputs[0]), y[0]
        model.compile("sgd", "huber", metrics=["mse", "mae"])
    given = X, y, 1, 0, np.abs(X[:, 0]), None, None, False
    before_keras = cluster.evaluate(model, *given)
    expected = pytest.approx(model.evaluate(*given), rel=1e-4)
    assert before_keras == expected and cluster.evaluate(model, *given) == expected
