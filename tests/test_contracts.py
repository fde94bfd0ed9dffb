"""The private names that dtf_lab relies on. A failure here names the upgrade that broke one."""

import ast
import re

import dask
import keras
import numpy as np
import pytest
import tensorflow as tf

from dtf_lab.common import dask_internals
from dtf_lab.networks import keras_internals as inside
from dtf_lab.networks import tf_internals
from tests.support import ROOT, dask_client, numbered, partitioned


@pytest.fixture(scope="module")
def model():
    x = keras.Input((2,), name="x")
    dense = keras.layers.Dense(1, kernel_regularizer="l2", name="dense")
    made = keras.Model({"x": x}, [dense(keras.layers.Dropout(0.5)(x))])
    optimizer = keras.optimizers.Adagrad(weight_decay=0.1, clipvalue=1.0)
    optimizer.exclude_from_weight_decay([dense.bias], ["other"])
    made.compile(optimizer, "mse")
    optimizer.build(made.trainable_variables)
    return made


def test_keras_shows_a_models_structure(model):
    assert list(inside.input_structure(model)) == ["x"]
    assert keras.tree.flatten(inside.output_structure(model)) == model.outputs
    assert inside.compile_arguments(model)["loss"] == "mse"
    assert inside.children(model) == model.layers and len(inside.all_layers(model)) == 4
    assert len(inside.own_variables(model.layers[-1])) == 2 and not inside.own_variables(model)
    assert model.layers[1].seed_generator in inside.seed_generators(model)


def test_keras_lets_flags_and_paths_be_set():
    layer = keras.layers.Dense(1)
    layer.build((1, 1))
    inside.flag_trainable(layer, False)
    inside.set_path(layer.bias, "a/b")
    assert not layer.trainable and layer.bias.trainable and layer.bias.path == "a/b"


def test_keras_shows_an_optimizers_insides(model):
    optimizer, (kernel, bias) = model.optimizer, model.weights
    assert [v.path for v in inside.optimized(optimizer)] == [kernel.path, bias.path]
    places, pattern = inside.decay_exclusions(optimizer, model.weights)
    assert (places, pattern) == ([1], "other")
    assert inside.decays(optimizer, kernel) and not inside.decays(optimizer, bias)
    assert inside.clipped(optimizer, [tf.constant(5.0)])[0] == 1
    assert inside.adagrad_squares(optimizer, kernel).shape == kernel.shape
    inside.count_step(optimizer)
    assert optimizer.iterations.numpy() == 1


def test_keras_lets_a_table_be_set_and_gives_the_rate_at_any_step():
    layer = keras.layers.Embedding(9, 2)
    inside.set_table(layer, layer.add_weight((1, 2)))
    layer.built = True
    assert layer.embeddings.shape == (1, 2)
    halving = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    assert float(inside.rate_at(halving, 3)) == 0.125


def test_keras_shows_lookups_and_profiling(tmp_path):
    assert inside.learns_vocabulary(keras.layers.StringLookup())
    assert not inside.learns_vocabulary(keras.layers.StringLookup(vocabulary=["a"]))
    assert not inside.profiles(keras.callbacks.TensorBoard(tmp_path))


def test_tensorflow_runs_a_function_by_the_short_way():
    doubling = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec([None]))
    call = tf_internals.caller(doubling, "SINGLE_THREADED_EXECUTOR")
    assert call(np.ones(2, "float32"))[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "values", [np.float32([[1, 2]]), np.int64(7), np.bool_([True]), np.float64(2)]
)
def test_tensorflow_reads_and_writes_a_variable_by_the_short_way(values):
    variable = tf.Variable(np.zeros_like(values))
    before = tf_internals.read(variable)
    tf_internals.write(variable, np.asarray(values))
    assert not before.any()
    assert np.array_equal(variable.numpy(), values)
    assert np.array_equal(tf_internals.read(variable), values)
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf_internals.write(variable, np.zeros(3, values.dtype))


def test_tensorflow_optimises_a_function_without_running_it():
    total = tf.Variable(0.0)
    adding = tf.function(lambda x: total.assign_add(1) + x).get_concrete_function(tf.TensorSpec([]))
    tf_internals.optimize_graph(adding, "")
    assert tf_internals.caller(adding, "")(np.float32(0)) == [1]


def test_dask_runs_named_graphs_functions_and_pauses(caplog):
    with dask_client(1, processes=False) as client:
        graph = dask_internals.named_graph({"k": dask_internals.Task("k", abs, -1)})
        assert client.get(graph, ["k"]) == [1] and not isinstance(graph, dict)
        converted = dask_internals.convert_legacy_graph({"k": (abs, -1)})
        assert isinstance(converted["k"], dask_internals.Task)
        with dask_internals.as_current(client):
            assert dask.base.get_scheduler() == client.get
            assert dask.config.get("scheduler", None) is None
        ((address, answer),) = client.run(abs, -3).items()

        def drop(dask_scheduler):
            idle = list(dask_scheduler.rpc.available[address])
            dask_internals.drop_idle_connections(dask_scheduler.rpc, address)
            return [connection.closed() for connection in idle]

        assert set(client.run_on_scheduler(drop)) == {True} and client.run(abs, -1)

        def pause(dask_scheduler):
            dask_internals.set_paused(dask_scheduler, address, True)
            return dask_scheduler.workers[address].status.name

        assert (answer, client.run_on_scheduler(pause)) == (3, "paused")
        assert dask_internals.lives_with_a_client(client.cluster.workers[0])
        assert dask_internals.before_retirement(client.cluster.scheduler, None)
        (dashboard,) = [
            a
            for a in client.cluster.scheduler.http_application.applications
            if hasattr(a, "prefix")
        ]
        assert "status" in dask_internals.page_variables(dashboard)["pages"]
    assert "this version of Dask" not in caplog.text
    assert list(dask_internals.empty_partition(partitioned(numbered(2), [2]))) == ["id", "v"]


def test_tensorflow_shows_how_its_servers_start():
    tf.constant(0)
    assert tf_internals.is_initialized() and callable(getattr(*tf_internals.JOINS_WORKERS))
    for name in ("TFE_EnableCollectiveOps", "TFE_ContextSetServerDef"):
        assert hasattr(tf_internals.eager_library(), name) and hasattr(
            tf_internals.pywrap_tfe, name
        )


def test_private_names_of_other_libraries_stand_only_in_the_internals_files():
    files = [path for path in (ROOT / "dtf_lab").rglob("*.py") if "_internals" not in path.name]
    nodes = [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]
    ours = {"_asdict", "_exit", "_repr_mimebundle_"}  # These are public, in Python and IPython.
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    attributes = [(path, node) for path, node in nodes if isinstance(node, ast.Attribute)]
    ours |= {node.attr for _, node in attributes if ast.unparse(node.value) == "self"}
    used = [(path.name, node.attr) for path, node in attributes if node.attr not in ours]
    for path, node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and "dtf_lab" not in ast.unparse(node):
            used += [(path.name, f"{getattr(node, 'module', '')}.{one.name}") for one in node.names]
    private = re.compile(r"(^|\.)_[a-z]|tensorflow\.python|keras\.src|__internal__")
    assert [use for use in used if private.search(use[1])] == []
