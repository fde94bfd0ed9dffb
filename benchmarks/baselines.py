"""`tf_keras` under TensorFlow's strategies, from memory. Each role is a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import click_model
from benchmarks.hosts import free_port
from benchmarks.workloads import Measured, Stopwatch, Task, make_model

WORKERS, CLICK_TABLE_ROWS = 2, 1_000_000
_TRIAL_STEPS = 200
_ROLES = {
    "mirrored": {"worker": WORKERS},
    "ps": {"chief": 1, "ps": 1, "worker": WORKERS},
    "clicks": {"chief": 1, "ps": 2, "worker": WORKERS},
}


@dataclass(frozen=True)
class Tuning:
    steps_per_execution: int
    threads: int  # Per op; 0 is TensorFlow's default, which is all cores.

    def __str__(self) -> str:
        threads = "1 thread" if self.threads else "all threads"
        return f"{self.steps_per_execution} per execution, {threads}"


def tune(kind: str, tasks: list[Task]) -> dict[Task, Tuning]:
    """The fastest tuning for each task. It is kept beside the data for later runs."""
    kept = {t: t.folder / f"tuning-{kind}-{t.model}-{t.batch_size}.json" for t in tasks}
    for task, best in _try_all(kind, [task for task in tasks if not kept[task].exists()]).items():
        kept[task].write_text(json.dumps(vars(best)))
    return {task: Tuning(**json.loads(path.read_text())) for task, path in kept.items()}


def _try_all(kind: str, tasks: list[Task]) -> dict[Task, Tuning]:
    tunings = [Tuning(steps, threads) for steps in (1, 50) for threads in (1, 0)]
    trials = {
        task: replace(task, rows=min(task.total_rows, _TRIAL_STEPS * WORKERS * task.batch_size))
        for task in tasks
    }
    found = run(kind, [(trial, tuning) for trial in trials.values() for tuning in tunings])
    for (trial, tuning), measured in found.items():
        note = f"{kind}, {trial.model}, batch {trial.batch_size}, {tuning}"
        print(f"Trial: {note}: {measured.value:,.0f} rows/s", file=sys.stderr)
    return {
        task: max((found[trial, tuning].value, n, tuning) for n, tuning in enumerate(tunings))[2]
        for task, trial in trials.items()
    }


def run(kind: str, orders: list[tuple[Task, Tuning]]) -> dict[tuple[Task, Tuning], Measured]:
    found: dict[tuple[Task, Tuning], Measured] = {}
    for threads in sorted({tuning.threads for _, tuning in orders}):
        alike = [order for order in orders if order[1].threads == threads]
        fits = [(task, tuning.steps_per_execution) for task, tuning in alike]
        found.update(zip(alike, _launch(kind, fits, threads), strict=True))
    return found


def _launch(kind: str, fits: list[tuple[Task, int]], threads: int) -> list[Measured]:
    cluster = {
        job: [f"127.0.0.1:{free_port()}" for _ in range(n)] for job, n in _ROLES[kind].items()
    }
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        order = Path(scratch, "order")
        order.write_bytes(pickle.dumps((kind, fits, threads)))
        processes = []
        for job, addresses in cluster.items():
            for index in range(len(addresses)):
                config = {"cluster": cluster, "task": {"type": job, "index": index}}
                environment = os.environ | {"TF_CONFIG": json.dumps(config)}
                command = [sys.executable, "-m", __name__, str(order)]
                log = stack.enter_context(open(Path(scratch, f"{job}{index}.log"), "w"))
                processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
                stack.callback(processes[-1].wait)
                stack.callback(processes[-1].kill)
        processes[0].wait(1800)
        if not (result := order.with_name("result")).exists():
            raise RuntimeError(
                "".join(log.read_text()[-2000:] for log in Path(scratch).glob("*.log"))
            )
        return list(pickle.loads(result.read_bytes()))


def _batches(tf: Any, x: Any, y: Any, size: int) -> Any:
    """Slices of the whole arrays: several times faster than batching single rows."""
    return (
        tf.data.Dataset.from_tensors((x, y)).rebatch(size, drop_remainder=True).repeat().prefetch(8)
    )


def _fit(kind: str, task: Task, steps_per_execution: int, strategy: Any, index: int) -> Measured:
    import tensorflow as tf
    import tf_keras as keras

    x: Any
    x, y = (
        click_model.arrays(task.total_rows, CLICK_TABLE_ROWS) if kind == "clicks" else task.arrays()
    )
    size = task.batch_size
    rows_per_step = size * WORKERS if kind == "mirrored" else size
    steps = len(y) // rows_per_step
    if kind == "mirrored":
        own = x[index::WORKERS], y[index::WORKERS]
        data = strategy.distribute_datasets_from_function(lambda _: _batches(tf, *own, size))
    else:
        data = keras.utils.experimental.DatasetCreator(lambda _: _batches(tf, x, y, size))
    if kind != "mirrored" and steps < WORKERS * steps_per_execution:
        steps_per_execution = steps // WORKERS  # Or else one worker would get the whole epoch.
    watch = Stopwatch(keras)
    with strategy.scope():
        options: dict[str, Any] = {"steps_per_execution": min(steps_per_execution, steps)}
        if kind == "clicks":
            adagrad = keras.optimizers.legacy.Adagrad(0.05)
            model = click_model.model(
                keras, keras.layers.Embedding, CLICK_TABLE_ROWS, adagrad, **options
            )
        else:
            model = make_model(keras, task.model, **options)
    model.fit(
        data, epochs=task.epochs, steps_per_epoch=steps, verbose=0, callbacks=[watch.callback]
    )
    return watch.measured(steps * rows_per_step)


def _play_role(order: Path) -> None:
    import tensorflow as tf

    kind, fits, threads = pickle.loads(order.read_bytes())
    place = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    if kind != "mirrored" and place.task_type != "chief":
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=threads)
        tf.distribute.Server(
            place.cluster_spec(), place.task_type, place.task_id, config=config
        ).join()
    by_size = tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=2)
    strategy = {
        "mirrored": tf.distribute.MultiWorkerMirroredStrategy,
        "ps": lambda: tf.distribute.ParameterServerStrategy(place),
        "clicks": lambda: tf.distribute.ParameterServerStrategy(place, by_size),
    }[kind]()
    measured = [_fit(kind, task, steps, strategy, place.task_id) for task, steps in fits]
    if place.task_id == 0:
        order.with_name("result").write_bytes(pickle.dumps(measured))
        os._exit(0)


if __name__ == "__main__":
    _play_role(Path(sys.argv[1]))
