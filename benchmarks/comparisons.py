"""What is compared with what. One round of a suite measures each contender once."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import dtf_lab
from benchmarks import (
    baselines,
    boosting,
    clicks,
    coordination,
    cores,
    delayed,
    feeding,
    forecasts,
    headline,
    images,
    objectives,
    overlap,
    pipelines,
    race,
    rankings,
    rows,
    searching,
    second_day,
    tables,
    training,
)
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured, Task, write_files


def _task(folder: Path, files: int = 16) -> Task:
    write_files(folder, files)
    return Task(folder, files=files)


_KINDS = {
    "mirrored": ("sync", {"worker": 2}, "tf_keras"),
    "ps": ("ps", {"ps": 1, "worker": 2}, "tf_keras"),
}


def _fits(kind: str, targets: list[Task]) -> Suite:
    title, jobs, rival = _KINDS[kind]

    tuned = baselines.tune(kind, targets)

    def label(task: Task) -> str:
        return f"{rival} ({tuned[task]})|{task!r}"

    def one_round() -> Round:
        with training.cluster(**jobs) as dtf:
            found = [(repr(task), training.fit_on(dtf, task)) for task in targets]
        yield from found
        for (task, _), measured in baselines.run(kind, list(tuned.items())).items():
            yield label(task), measured

    return Suite(
        one_round,
        [
            Comparison(
                f"`fit`, {title}, {task.model}, batch {task.batch_size}", repr(task), (label(task),)
            )
            for task in targets
        ],
    )


def _dense(kind: str, folder: Path) -> Suite:
    task = _task(folder)
    return _fits(kind, [task, replace(task, batch_size=4096)])


def _others(kind: str, folder: Path) -> Suite:
    task = _task(folder, 1)
    models = [replace(task, model="conv", rows=51_200), replace(task, model="large", rows=2048)]
    return _fits(kind, models)


def _feeds(folder: Path) -> Suite:
    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            for size in (128, 4096):
                task = replace(_task(folder), batch_size=size)
                yield f"feed {size}", feeding.feed(dtf, task)
                yield f"queue.Queue, {size}", feeding.queue_feed(dtf.client, task)
            yield "read", feeding.feed(dtf, task, dtf_lab.read)
            yield "reading", feeding.reading_alone(task)

    return Suite(
        one_round,
        [
            Comparison("Feed alone, batch 128", "feed 128", ("queue.Queue, 128",)),
            Comparison("Feed alone, batch 4096", "feed 4096", ("queue.Queue, 4096",)),
            Comparison("The same from `dtf_lab.read`", "read", ("queue.Queue, 4096",)),
            Comparison("`dd.read_parquet` with no feed at all", "reading", ("queue.Queue, 4096",)),
        ],
    )


def _dataset(folder: Path) -> Suite:
    def one_round() -> Round:
        yield "ours", feeding.to_dataset(_task(folder))
        yield "row generator", feeding.row_generator(_task(folder))

    title = "`to_dataset`, batch 128"
    return Suite(one_round, [Comparison(title, "ours", ("row generator",))])


def _spark(folder: Path) -> Suite:
    task = _task(folder)
    frame = feeding.spark_frame(task)

    def one_round() -> Round:
        yield "spark", feeding.spark_to_dataset(frame, task)
        yield "paging", feeding.spark_paging(frame)

    return Suite(one_round, [Comparison("Spark into `to_dataset`", "spark", ("paging",))])


def _seconds(action: Callable[[], object]) -> Measured:
    started = time.perf_counter()
    action()
    return Measured(time.perf_counter() - started)


def _starts(folder: Path) -> Suite:
    def one_round() -> Round:
        command = [sys.executable, "-c", "import tensorflow, keras"]
        yield "import", _seconds(lambda: subprocess.run(command, check=True, capture_output=True))
        with training.dask_client() as client:
            yield "start", _seconds(lambda: dtf_lab.start(client, ps=2, worker=4))
            with dtf_lab.connect(client) as dtf:
                yield "restart", _seconds(dtf.restart)

    return Suite(
        one_round,
        [
            Comparison("`start(ps=2, worker=4)`", "start", ("import",), "s"),
            Comparison("`restart`", "restart", ("import",), "s"),
        ],
    )


def _dashboard(folder: Path) -> Suite:
    def one_round() -> Round:
        task = replace(_task(folder), batch_size=4096)
        with training.cluster(worker=2) as dtf:
            yield "closed", training.fit_on(dtf, task, epochs=training.WATCHED_EPOCHS)
            yield "remote", training.fit_watched(dtf, task, browser=False)
            yield "local", training.fit_watched(dtf, task, browser=True)

    return Suite(
        one_round,
        [
            Comparison("Dashboard open, served only", "remote", ("closed",)),
            Comparison("Dashboard open in Chromium on the same cores", "local", ("closed",)),
        ],
    )


def _scale(folder: Path) -> Suite:
    def one_round() -> Round:
        for name, files in (("2M rows", 16), ("20M rows", 160)):
            seconds, memory = training.time_and_memory(
                replace(_task(folder, files), batch_size=4096)
            )
            yield from [(name, seconds), (f"{name}, PSS", memory)]

    return Suite(
        one_round,
        [
            Comparison("Ten times the rows: time", "20M rows", ("2M rows",), "s"),
            Comparison("Ten times the rows: memory", "20M rows, PSS", ("2M rows, PSS",), "MiB"),
        ],
    )


def _embeddings(folder: Path) -> Suite:
    cases = [("sync", "SGD"), ("local", "SGD"), ("ps", "SGD"), ("ps", "Adagrad")]

    def one_round() -> Round:
        with training.cluster(ps=2, worker=2) as dtf:
            for mode, name in cases:
                yield f"10k rows|{mode}{name}", training.embedding_step(dtf, 10_000, name, mode)
                yield f"1M rows|{mode}{name}", training.embedding_step(dtf, 1_000_000, name, mode)

    return Suite(
        one_round,
        [
            Comparison(
                f"A {m} step, 1M × 16 embedding, {n}",
                f"1M rows|{m}{n}",
                (f"10k rows|{m}{n}",),
                "ms",
            )
            for m, n in cases
        ],
    )


def _growing(folder: Path) -> Suite:
    dense = _task(folder)
    cases = {f"{mode}, 2 to 3 workers": (dense, mode, 2) for mode in ("sync", "local", "ps")}
    cases["sync, 1 to 2 workers"] = dense, "sync", 1
    cases["sync, 2 to 3, 96 MiB of state"] = Task(folder, "deep", rows=8000), "sync", 2

    def one_round() -> Round:
        for what, case in cases.items():
            for name, measured in training.growth(*case).items():
                yield f"{name}|{what}", measured

    comparisons = []
    for what in cases:
        comparisons += [
            Comparison(f"Longest pause: {what}", f"pause|{what}", (f"steady|{what}",), "s"),
            Comparison(f"Until the new worker trains: {what}", f"joined|{what}", unit="s"),
        ]
    return Suite(one_round, comparisons)


def _tls(folder: Path) -> Suite:
    cases = [(mode, size) for mode in ("sync", "local") for size in (256,)]

    def one_round() -> Round:
        secured = {"security": True, "protocol": "tls://"}
        for name, options in (("without TLS", {}), ("with TLS", secured)):
            with training.dask_client(**options) as client, dtf_lab.start(client, worker=2) as dtf:
                for mode, size in cases:
                    yield (
                        f"{name}|{mode}",
                        training.fit_on(dtf, replace(_task(folder), batch_size=size), mode),
                    )

    return Suite(
        one_round,
        [
            Comparison(f"`fit`, {m}, batch {s}, with TLS", f"with TLS|{m}", (f"without TLS|{m}",))
            for m, s in cases
        ],
    )


def _predict(folder: Path) -> Suite:
    def one_round() -> Round:
        yield from zip(
            ("predict", "Keras 3, in memory"), training.predict(_task(folder)), strict=True
        )

    return Suite(one_round, [Comparison("`predict`", "predict", ("Keras 3, in memory",))])


def _scheduler(folder: Path) -> Suite:
    def one_round() -> Round:
        yield "64", training.scheduler_cost()

    return Suite(one_round, [Comparison("Scheduler, 64 nodes reporting", "64", unit="% of a core")])


def _delay(folder: Path) -> Suite:
    def one_round() -> Round:
        if os.geteuid() or not shutil.which("wirefilter"):
            print("The delay suite needs root, vde-switch and vde-wirefilter.", file=sys.stderr)
            return
        _task(folder)
        for name, slow in (("no delay", False), ("delayed", True)):
            for case, measured in delayed.run(folder, slow).items():
                yield f"{case}, {name}", measured

    return Suite(
        one_round,
        [
            Comparison(f"`fit`, {case}, 1 ms each way", f"{case}, delayed", (f"{case}, no delay",))
            for case in delayed.CASES
        ],
    )


SUITES: dict[str, Callable[[Path], Suite]] = {
    "pipelines": pipelines.suite,
    "second-day": second_day.suite,
    "headline": headline.suite,
    "race": race.suite,
    "cores": cores.suite,
    "large-table": rows.large,
    "starts": rows.starts,
    "straggler": rows.straggler,
    "coordination": coordination.suite,
    "clicks": clicks.speed,
    "clicks-memory": clicks.memory,
    "clicks-quality": clicks.quality,
    "images": images.folder_of_files,
    "pretrained": images.pretrained,
    "rankings": rankings.quality,
    "recommend": rankings.speed,
    "forecasts": forecasts.suite,
    "objectives": objectives.suite,
    "quality": tables.quality,
    "ids": tables.ids,
    "id-memory": tables.id_memory,
    "small-fit": boosting.small_fit,
    "table-times": boosting.times,
    "search": searching.search,
    "trials": searching.trials,
    "growth": _growing,
    "tls": _tls,
    "sync": partial(_dense, "mirrored"),
    "ps": partial(_dense, "ps"),
    "feed": _feeds,
    "dataset": _dataset,
    "start": _starts,
    "dashboard": _dashboard,
    "scale": _scale,
    "embedding": _embeddings,
    "models-sync": partial(_others, "mirrored"),
    "models-ps": partial(_others, "ps"),
    "predict": _predict,
    "scheduler": _scheduler,
    "delay": _delay,
    "overlap": overlap.suite,
    "spark": _spark,
}
