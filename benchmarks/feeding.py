"""Feeding alone: dtf_lab, and the ways that people feed TensorFlow without it."""

from __future__ import annotations

import os
import queue
import sys
import time
from collections.abc import Iterator
from typing import Any

import dask.dataframe as dd
import pandas as pd
from distributed import Client, get_worker, secede

import dtf_lab
from benchmarks.workloads import EPOCHS, FEATURES, Measured, Task


def _drain(dataset: Any, skip: int) -> tuple[int, float]:
    """Read a dataset inside TensorFlow, as a training loop does; time all after `skip` batches."""
    import tensorflow as tf

    def read(batches: Any, limit: Any) -> Any:
        def body(rows: Any, count: Any, _: Any) -> Any:
            batch = batches.get_next_as_optional()
            size = tf.cond(batch.has_value(), lambda: tf.shape(batch.get_value()[1])[0], lambda: 0)
            return rows + size, count + 1, batch.has_value()

        return tf.while_loop(lambda _, count, more: more & (count < limit), body, (0, 0, True))[0]

    traced, batches = tf.function(read, autograph=False), iter(dataset)
    traced(batches, tf.constant(skip))
    started = time.perf_counter()
    rows = int(traced(batches, tf.constant(2**30)))
    return rows, time.perf_counter() - started


def _rate(shares: list[tuple[int, float]]) -> Measured:
    return Measured(sum(rows for rows, _ in shares) / max(seconds for _, seconds in shares))


def feed(dtf: dtf_lab.Cluster, task: Task, read: Any = dd.read_parquet) -> Measured:
    size = task.batch_size
    dtf.feed(read(task.paths), label="y", batch_size=size, shuffle=False, epochs=EPOCHS)
    first_epoch = task.total_rows // 2 // size
    return _rate(dtf.run(lambda node: _drain(node.dataset(), first_epoch)))


def queue_feed(client: Client, task: Task) -> Measured:
    """Dask puts partitions in each worker's queue; a task there slices and converts batches."""
    size, per_epoch = task.batch_size, task.files // 2

    def install(dask_worker: Any) -> None:
        dask_worker.partitions = queue.Queue(4)

    def consume() -> tuple[int, float]:
        import tensorflow as tf

        partitions, rows, started = get_worker().partitions, 0, 0.0
        secede()
        for number in range(EPOCHS * per_epoch):
            if number == per_epoch:
                rows, started = 0, time.perf_counter()
            partition = partitions.get()
            for start in range(0, len(partition), size):
                batch = partition.iloc[start : start + size]
                tf.convert_to_tensor(batch[FEATURES].to_numpy())
                rows += len(tf.convert_to_tensor(batch["y"].to_numpy()))
        return rows, time.perf_counter() - started

    def put(path: str) -> None:
        get_worker().partitions.put(pd.read_parquet(path))

    client.run(install)
    addresses = list(client.nthreads())
    consumers = [client.submit(consume, workers=[a], pure=False, priority=9) for a in addresses]
    puts = [
        client.submit(put, path, workers=[addresses[number % 2]], pure=False)
        for number, path in enumerate(task.paths * EPOCHS)
    ]
    client.gather(puts)
    return _rate(client.gather(consumers))


def reading_alone(task: Task) -> Measured:
    """Dask decodes the partitions and drops them: no feed of this dataframe can be faster."""
    # One graph for all epochs, so that no worker idles between them.
    sizes = dd.read_parquet(task.paths * (EPOCHS - 1)).map_partitions(
        lambda partition: len(partition), meta=(None, int)
    )
    started = time.perf_counter()
    return Measured(sizes.compute().sum() / (time.perf_counter() - started))


def to_dataset(task: Task) -> Measured:
    dataset = dtf_lab.to_dataset(
        dd.read_parquet(task.paths), label="y", batch_size=128, epochs=EPOCHS
    )
    return _rate([_drain(dataset, task.total_rows // 128)])


def _row_dataset(rows: Any) -> Any:
    import tensorflow as tf

    signature = tf.TensorSpec([len(FEATURES)]), tf.TensorSpec([])
    return tf.data.Dataset.from_generator(rows, output_signature=signature).batch(128)


def row_generator(task: Task) -> Measured:
    """Over 30,000 rows, since its rate does not depend on their number."""
    frame = pd.read_parquet(task.paths[0])[:30_000]

    def rows() -> Iterator[Any]:
        yield from zip(frame[FEATURES].to_numpy(), frame["y"].to_numpy(), strict=True)

    return _rate([_drain(_row_dataset(rows), 10)])


def spark_frame(task: Task) -> Any:
    from pyspark.ml.feature import VectorAssembler
    from pyspark.sql import SparkSession

    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.driver.memory", "4g")
    builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.ui.enabled", "false")
    session = builder.config("spark.ui.showConsoleProgress", "false").getOrCreate()
    session.sparkContext.setLogLevel("ERROR")
    assembler = VectorAssembler(inputCols=FEATURES, outputCol="features")
    frame = assembler.transform(session.read.parquet(*task.paths)).select("features", "y")
    frame = frame.repartition(task.files).cache()
    frame.count()
    return frame


def spark_to_dataset(frame: Any, task: Task) -> Measured:
    dataset = dtf_lab.to_dataset(frame, label="y", batch_size=128, epochs=2)
    return _rate([_drain(dataset, task.total_rows // 128)])


def spark_paging(frame: Any) -> Measured:
    """The first four pages of 10,000 rows, of which the first is not timed."""
    from pyspark.sql import Window, functions

    order = Window.orderBy(functions.monotonically_increasing_id())
    numbered = frame.withColumn("row", functions.row_number().over(order))

    def rows() -> Iterator[Any]:
        for first in range(1, 40_000, 10_000):
            page = numbered.filter(functions.col("row").between(first, first + 9_999)).toPandas()
            for vector, label in zip(page["features"], page["y"], strict=True):
                yield vector.toArray(), label

    return _rate([_drain(_row_dataset(rows), 10_000 // 128)])
