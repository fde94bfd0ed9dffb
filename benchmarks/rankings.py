"""`recommender` against EASE and ALS, and `recommend` against the bare product and top-k."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dtf_lab
from benchmarks import ranking_tables, training
from benchmarks.memory import peak_memory
from benchmarks.suites import Comparison, Round, Suite
from benchmarks.workloads import Measured

_MANY, _K = 100_000, 10


def _ease(met: Any, penalty: float) -> Any:
    inverse = np.linalg.inv(met.T @ met + penalty * np.eye(met.shape[1]))
    return met - met @ (inverse / np.diag(inverse))


def _als(met: Any, factors: int, penalty: float) -> Any:
    import implicit
    import scipy.sparse
    import threadpoolctl

    with threadpoolctl.threadpool_limits(1, "blas"):
        model = implicit.als.AlternatingLeastSquares(factors, penalty, alpha=3, random_state=0)
        model.fit(scipy.sparse.csr_matrix(met), show_progress=False)
    return model.user_factors @ model.item_factors.T


# Each peer gets the best of its settings on the test rows themselves.
_PEERS: dict[str, list[Callable[[Any], Any]]] = {
    "most popular": [lambda met: np.tile(met.sum(axis=0), (len(met), 1))],
    "EASE": [partial(_ease, penalty=penalty) for penalty in (10, 30, 100, 300, 1000)],
    "ALS": [partial(_als, factors=n, penalty=p) for n in (16, 64) for p in (3, 30)],
}


def _peer(score: Callable[[Any], Any], train: pd.DataFrame, test: pd.DataFrame) -> float:
    (rows, users), (columns, items) = pd.factorize(train.user), pd.factorize(train.item)
    met = np.zeros((len(users), len(items)), np.float32)
    met[rows, columns] = 1
    best = np.argsort(np.where(met > 0, np.inf, -score(met)), axis=1)[:, :_K]
    ranks = np.tile(np.arange(1, _K + 1), len(users))
    top = pd.DataFrame({"user": users.repeat(_K), "item": items[best.ravel()], "rank": ranks})
    return ranking_tables.ndcg(top, test)


def quality(folder: Path) -> Suite:
    cases = {
        f"{name}, {split}": parts
        for name, load in ranking_tables.REPORTED_ON.items()
        for split, *parts in ranking_tables.splits(load())
    }

    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            for name, (train, test) in cases.items():
                trained = dtf.fit(dtf_lab.recommender("user", "item"), train, seed=0)
                yield (
                    name,
                    Measured(ranking_tables.ndcg(trained.recommend(test, exclude=train), test)),
                )
                for peer, tries in _PEERS.items():
                    yield f"{peer}|{name}", Measured(max(_peer(one, train, test) for one in tries))

    against = {name: tuple(f"{peer}|{name}" for peer in _PEERS) for name in cases}
    return Suite(one_round, [Comparison(f"nDCG@10, {n}", n, against[n], "") for n in cases])


def _bare(users: Any, items: Any) -> float:
    import tensorflow as tf

    started = time.perf_counter()
    for start in range(0, len(users), 256):
        tf.math.top_k(
            tf.matmul(users[start : start + 256], items, transpose_b=True), _K
        ).indices.numpy()
    return time.perf_counter() - started


def speed(folder: Path) -> Suite:
    random = np.random.default_rng(0)
    pairs = pd.DataFrame(
        {n: random.permutation(np.arange(3 * _MANY) % _MANY) for n in ("user", "item")}
    )

    def one_round() -> Round:
        with training.cluster(worker=2) as dtf:
            trained = dtf.fit(dtf_lab.recommender("user", "item"), pairs, epochs=1)
            tables = [trained.model.get_layer(f"{n}_vectors").embeddings.numpy() for n in pairs]
            pid = next(iter(dtf.client.run(os.getpid).values()))
            with peak_memory(pid) as peak:
                started = time.perf_counter()
                dtf.recommend(trained, pairs, exclude=pairs).compute()
                yield "recommend", Measured(time.perf_counter() - started)
            yield "memory", Measured(peak[0] / 1e9)
        yield "the bare product and top-k", Measured(_bare(*tables))

    title = f"recommend for {_MANY:,} users among {_MANY:,} items"
    return Suite(
        one_round,
        [
            Comparison(title, "recommend", ("the bare product and top-k",), "s"),
            Comparison("the peak memory of a Dask worker with its node", "memory", unit="GB"),
        ],
    )
