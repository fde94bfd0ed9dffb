import socket

import numpy as np
import pytest

import dtf_lab
from dtf_lab.data.sources import spark_receiver
from tests.support import dask_client, read_labels, small_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def vectors(spark):
    from pyspark.ml.linalg import Vectors

    def vector(n):
        return Vectors.dense(n, 0, 1) if n % 2 else Vectors.sparse(3, {0: n, 2: 1})

    rows = [(n, vector(n), n % 2) for n in range(200)]
    return spark.createDataFrame(rows, ["id", "features", "y"]).repartition(5)


def assert_whole(dataset):
    rows = sorted((int(y), x.tolist()) for x, y in dataset.unbatch().as_numpy_iterator())
    assert rows == [(n, [n, 0, 1]) for n in range(200)]


def test_dense_and_sparse_vectors_stream_into_a_dataset_again_and_again(vectors):
    dataset = dtf_lab.to_dataset(vectors, label="id", features=["features"])
    assert_whole(dataset)
    assert_whole(dataset)


def test_spark_feeds_fits_and_predicts_on_the_cluster(cluster, vectors):
    cluster.feed(vectors.filter("id < 3"), label="id", epochs=2)
    assert sorted(np.concatenate(cluster.run(read_labels))) == [0, 0, 1, 1, 2, 2]
    trained = cluster.fit(small_model(), vectors, label="y", features=["features"])
    assert np.isfinite(cluster.evaluate(trained, vectors)["loss"])
    scores = cluster.client.compute(cluster.predict(trained, vectors), sync=True)
    assert scores.index.tolist() == list(range(200))


def test_under_tls_the_rows_take_dasks_connections_and_no_port_opens(vectors, monkeypatch):
    monkeypatch.delattr(spark_receiver, "open_inbox")
    monkeypatch.setattr("dtf_lab.data.sources.spark.LOOPBACK", "elsewhere")  # As between hosts.
    with dask_client(1, security=True, protocol="tls://", set_as_default=True):
        options = {"label": "id", "features": ["features"]}
        assert_whole(dtf_lab.to_dataset(vectors, **options))
        assert len(list(dtf_lab.to_dataset(vectors.filter("id = 7"), **options))) == 1


def test_spark_computes_partitions_only_as_they_are_wanted(spark):
    computed = spark.sparkContext.accumulator(0)

    def count(batches):
        computed.add(1)
        yield from batches

    frame = spark.range(4000, numPartitions=40).mapInArrow(count, "id long")
    next(iter(dtf_lab.to_dataset(frame, shuffle=False, batch_size=10)))
    assert 0 < computed.value < 10


def test_parquet_with_spark_vectors_reads_without_spark(vectors, tmp_path):
    vectors.write.partitionBy("y").parquet(str(tmp_path / "out"))
    frame = dtf_lab.read(tmp_path / "out")
    assert frame.y.sum().compute() == 100
    assert_whole(dtf_lab.to_dataset(frame, label="id", features=["features"]))


def test_the_inbox_hangs_up_on_a_wrong_token():
    port = spark_receiver.open_inbox("127.0.0.1", b"k" * 32, None)
    with socket.create_connection(("127.0.0.1", port), 5) as stranger:
        stranger.sendall(b"x" * 32)
        assert stranger.recv(1) == b""
    spark_receiver.close_inbox(b"k" * 32)
