import keras
import numpy as np
import pytest
import tensorflow as tf

from dtf_lab.model.sharding import Weight
from dtf_lab.node.exchange.ps_worker import PsTrainer


def test_an_embedding_looks_up_fetched_rows_without_reading_its_whole_table():
    layer = keras.layers.Embedding(10, 2, "zeros")
    layer.build()
    served = np.arange(20, dtype="float32").reshape(10, 2)
    trainer = object.__new__(PsTrainer)
    trainer.state, trainer._dtype = layer.weights, "float32"
    trainer._rows_of = lambda table, ids: served[ids]
    call = trainer._fetching_rows(layer, Weight(0, "table", (10, 2), "float32", "table", True))
    look_up = tf.function(call).get_concrete_function(tf.TensorSpec([None], tf.int32))

    assert look_up(tf.constant([3, -1, 3])).numpy().tolist() == served[[3, -1, 3]].tolist()
    assert "ReadVariableOp" not in {op.type for op in look_up.graph.get_operations()}
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        look_up(tf.constant([10]))
