"""The functions that run on Dask for each partition."""

from __future__ import annotations

import hashlib
import inspect
import random
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dtf_lab.data.blocks import Block
from dtf_lab.data.columns import Type, Values, as_table, row_count, type_of
from dtf_lab.data.encoder import encode
from dtf_lab.data.encoding import Encoding
from dtf_lab.data.options import Name
from dtf_lab.data.schema import require_columns
from dtf_lab.data.statistics import Moments, Summary
from dtf_lab.protocol.errors import DataError

Table = dict[Name, Values]

_GLOBAL_RANDOM = threading.Lock()
_TRANSFORM, _SHUFFLE = 1, 2


@dataclass(frozen=True)
class Recipe:
    """What is done to every partition. `repeatable` says that the user gave the seed."""

    transform: Callable[..., Any] | None = None
    seed: int = 0
    repeatable: bool = False
    shuffle: bool = False

    def apply(self, partition: Any, epoch: int, index: int) -> Any:
        if self.transform is None:
            return partition
        # The same partition may serve again next epoch, and transforms often write in place.
        partition = _copy(partition)
        seed = np.random.SeedSequence([self.seed, _TRANSFORM, epoch, index])
        if _takes_rng(self.transform):
            return self.transform(partition, rng=np.random.default_rng(seed))
        if not self.repeatable:
            return self.transform(partition)
        # The global generators are shared by all threads, so seeded transforms take turns.
        with _GLOBAL_RANDOM:
            before = random.getstate(), np.random.get_state()
            number = int(seed.generate_state(1)[0])
            random.seed(number)
            np.random.seed(number)
            try:
                return self.transform(partition)
            finally:
                random.setstate(before[0])
                np.random.set_state(before[1])


def _copy(partition: Any) -> Any:
    return tuple(map(_copy, partition)) if isinstance(partition, tuple) else partition.copy()


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:
        return False


def _rows(values: Values, cut: slice) -> Values:
    return values.iloc[cut].copy() if isinstance(values, pd.Series) else values[cut].copy()


@dataclass(frozen=True)
class Probe:
    """A look at one partition: enough to settle most columns' types and to size the groups."""

    rows: int
    arrays: bool
    types: dict[Name, Type | DataError]
    untyped: frozenset[Name]
    digest: str


def _digest(table: Table) -> str:
    """A hash of some rows, spread over the partition, that tells one data set from another."""
    rows = row_count(table)
    digest = hashlib.sha256(str(rows).encode())
    for values in table.values():
        sample = _rows(values, slice(None, None, rows // 32 + 1))
        is_numeric = isinstance(sample, np.ndarray) and sample.dtype != object
        digest.update(sample.tobytes() if is_numeric else repr(sample.tolist()).encode())
    return digest.hexdigest()


def probe(partition: Any, recipe: Recipe, index: int) -> Probe:
    digest = _digest(as_table(partition))
    partition = recipe.apply(partition, 0, index)
    table = as_table(partition)
    types: dict[Name, Type | DataError] = {}
    for name, values in table.items():
        try:
            types[name] = type_of(name, values)
        except DataError as error:
            types[name] = error  # It only matters if the column is used.
    untyped = frozenset(name for name, values in table.items() if values.dtype == object)
    return Probe(row_count(table), not isinstance(partition, pd.DataFrame), types, untyped, digest)


@dataclass(frozen=True)
class Survey:
    """One partition's share of the pass over the data."""

    rows: int
    summaries: dict[Name, Summary]
    tail: Table


def survey(
    partition: Any,
    recipe: Recipe,
    index: int,
    limits: Mapping[Name, int | None],
    tail_columns: list[Name],
    tail_rows: int,
) -> Survey:
    table = as_table(recipe.apply(partition, 0, index))
    if not row_count(table):
        return Survey(0, {}, {})
    require_columns([*limits, *tail_columns], table)
    summaries = {name: Summary.of(name, table[name], limit) for name, limit in limits.items()}
    last = slice(-tail_rows, None)
    tail = {name: _rows(table[name], last) for name in tail_columns} if tail_rows else {}
    return Survey(row_count(table), summaries, tail)


@dataclass(frozen=True)
class Encoded:
    block: Block
    moments: dict[Name, Moments]

    def __sizeof__(self) -> int:
        return self.block.nbytes


def to_block(table: Table, encoding: Encoding, past: list[Table]) -> Encoded:
    """Encode a partition, after the `past` rows that its first sliding windows reach back to."""
    lead = (encoding.window or 1) - 1
    if not row_count(table):
        return Encoded(Block({"x": np.empty(0)}, lead), {})
    arrays, moments = encode(encoding, table)
    if past:
        earlier = [encode(encoding, tail)[0] for tail in past]
        for key, array in arrays.items():
            before = np.concatenate([tail[key] for tail in earlier])[-lead:]
            arrays[key] = np.concatenate([before, array])
    return Encoded(Block(arrays, lead), moments)


def make_block(
    partition: Any, recipe: Recipe, encoding: Encoding, epoch: int, index: int, past: list[Table]
) -> Encoded:
    encoded = to_block(as_table(recipe.apply(partition, epoch, index)), encoding, past)
    if recipe.shuffle and not encoded.block.lead:
        block = encoded.block.shuffled([recipe.seed, _SHUFFLE, epoch, index])
        return Encoded(block, encoded.moments)
    return encoded


@dataclass(frozen=True)
class BlockInfo:
    rows: int
    nbytes: int
    moments: dict[Name, Moments]


def describe(encoded: Encoded) -> BlockInfo:
    return BlockInfo(encoded.block.rows, encoded.block.nbytes, encoded.moments)


def gather(*results: Any) -> list[Any]:
    return list(results)
