"""The one path from any source to blocks: settle the encoding, then compute groups on demand."""

from __future__ import annotations

import copy
import hashlib
import json
import math
import secrets
import threading
import uuid
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dtf_lab.common.dask_internals import DataNode
from dtf_lab.common.errors import JobCancelled
from dtf_lab.common.logs import warn
from dtf_lab.data.encoding import drift
from dtf_lab.data.encoding.codecs.numbers import MeanNeeded
from dtf_lab.data.encoding.labels import LabelStatistics
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.encoding.statistics import Moments
from dtf_lab.data.feed import limits, plan, tasks
from dtf_lab.data.feed.cache import Cache
from dtf_lab.data.feed.plan import Position
from dtf_lab.data.feed.splits import Split
from dtf_lab.data.feed.survey import Survey, add_task, own_errors
from dtf_lab.data.options import Name, names_in
from dtf_lab.data.sources import engines
from dtf_lab.data.sources.graphs import Graph

_GROUPS, _MIX = 3, 4

Step = tuple[int, int, list[int] | None]  # Epoch, group and its partitions; None ends the epoch.
Stock = dict[Hashable, Any]  # The futures of encoded partitions, by their keys in the cache.


@dataclass(eq=False)
class Group:
    """Partitions being encoded. Their blocks live as long as `blocks` is held."""

    epoch: int
    number: int
    indices: list[int]
    keys: list[str]
    blocks: list[Any]
    described: Any
    encoding: Encoding
    caching: bool


class Pipeline:
    """`encoding` has no vocabularies, so that it can travel with every task and every feed."""

    def __init__(self, survey: Survey, stop: threading.Event, cache: Cache | None = None) -> None:
        self.options = options = survey.options
        self.seed = secrets.randbits(32) if options.seed is None else options.seed
        self.group_size = 1
        self.fixed_shares = options.transform is None
        self.source, self.stop = survey.source, stop
        self.partition_rows = survey.partition_rows
        # Validation data has its gaps filled with the training data's means, not its own.
        self.fill_gaps_from = self._survey = survey
        self._split = Split()
        self._cache = cache or Cache()
        self._part = uuid.uuid4().hex  # Tells this pipeline's blocks from others in the cache.
        self._infos: dict[int, tasks.BlockInfo] = {}  # Each partition as it was first met.
        self._shipped: Graph = {}
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet()
        self._stock: Stock = {}
        self._partition_bytes, self._steady = 0.0, options.transform is None

    @property
    def recipe(self) -> tasks.Recipe:
        options = self.options
        windows = (options.window or self._survey.given_window or 1) > 1
        facts = self.seed, options.seed is not None, options.shuffle, self._split
        return tasks.Recipe(
            options.transform, *facts, windows, self.fixed_shares, self._survey.is_given
        )

    def prepare(self, group_bytes: int) -> None:
        """Settle the encoding, and size the groups to about `group_bytes` each."""
        self.source.hold(self._survey.engine, self._cache.most_bytes)
        self.encoding = self._survey.settle(self.recipe, self.stop).bare()
        self._split = self._survey.split
        self._size_groups(group_bytes)
        batch_rows = min(self.options.batch_size, self.epoch_rows + 1 - (self.encoding.window or 1))
        limits.require_room_for_batch(self.encoding, batch_rows, self._survey.engine.memory)

    def _size_groups(self, group_bytes: int) -> None:
        stored = sum(1 if column.ONE_HOT else column.width for column in self.encoding.columns)
        self._partition_bytes = 4.0 * stored * max(self.partition_rows.values())
        self.group_size = plan.group_size(self._partition_bytes, group_bytes, self.options.shuffle)

    def fork(self) -> Pipeline:
        """The same rows for another fit, which shares all that is computed."""
        twin = copy.copy(self)
        twin._groups, twin._stock = weakref.WeakSet(), {}
        return twin

    def _with_split(self, split: Split, scale: float) -> Pipeline:
        other = self.fork()
        other._split, other._infos = split, {}
        other._part = self._part if split.late else uuid.uuid4().hex
        other.partition_rows = {i: round(rows * scale) for i, rows in self.partition_rows.items()}
        return other

    def for_fold(self, fold: int) -> Pipeline:
        split = self._split.for_fold(fold, late=self.options.transform is None)
        other = self._with_split(split, 1 - split.share)
        other.seed += fold
        return other

    def held_out(self, group_bytes: int) -> Pipeline:
        """The rows that this pipeline sets aside."""
        split = replace(self._split, held_out=True)
        other = self._with_split(split, split.share / (1 - split.share))
        other.options = replace(self.options, shuffle=False)
        other._size_groups(group_bytes)
        return other

    @property
    def all_rows(self) -> int:
        """With those that are held out."""
        return round(self.epoch_rows / (1 - self._split.share))

    @property
    def label(self) -> LabelStatistics:
        return sum((info.label for info in self._infos.copy().values()), LabelStatistics())

    def forget(self) -> None:
        """Let go of all that Dask holds for this feed. It may lie on a Dask worker that is mute."""
        self.release()
        for held in (self._survey.probed, self._cache, self._shipped):
            held.clear()
        self.source.forget()

    def release(self) -> None:
        # A notebook keeps the last traceback, and with it every future that its frames held.
        for group in list(self._groups):
            group.blocks, group.described = [], None
        self._stock.clear()

    def close(self) -> None:
        self.forget()
        self.source.close()

    @property
    def group_bytes(self) -> int:
        """The expected size of a group."""
        return math.ceil(self._partition_bytes * min(self.group_size, self.source.partitions))

    @property
    def lookahead(self) -> int:
        """How many groups must be under way to keep Dask's threads busy."""
        return math.ceil(self._survey.threads * 2 / self.group_size) + 1

    @property
    def epoch_rows(self) -> int:
        """Rows per epoch: an estimate until every partition has been seen."""
        rows = list(self.partition_rows.values())
        return round(sum(rows) * self.source.partitions / len(rows))

    @property
    def learnt_encoding(self) -> Encoding:
        """The whole encoding, with the means met while feeding, for gaps in later data."""
        totals: dict[Name, Moments] = {}
        for _, info in sorted(self._infos.copy().items()):
            for name, moments in info.moments.items():
                totals[name] = totals.get(name, Moments()) + moments
        encoding = self.encoding.with_moments(self._survey.known_moments)
        encoding = encoding.with_moments(totals)
        return replace(encoding, vocabularies=self._survey.encoding.vocabularies)

    def plan(self, epoch: int) -> list[list[int]]:
        seed = [self.seed, _GROUPS, epoch] if self.options.shuffle else None
        count = self.source.partitions
        at_hand = plan.probed(count) if self.fixed_shares and not epoch else []
        return plan.groups(count, self.group_size, seed, at_hand)

    def steps(self, start: Position, epochs: int) -> Iterator[Step]:
        """All that is still to be fed."""
        begun = start.begun()
        for epoch in range(start.epoch, epochs):
            for number, indices in enumerate(self.plan(epoch)):
                if epoch > start.epoch or not plan.is_finished(begun.get(number, [])):
                    yield epoch, number, indices
            yield epoch, 0, None

    def mix_seed(self, epoch: int, group: int, slot: int) -> tuple[int, ...] | None:
        return (self.seed, _MIX, epoch, group, slot) if self.options.shuffle else None

    def _vocabularies(self) -> Graph:
        """One graph entry for all vocabularies. They are sent to Dask once."""
        key, vocabularies = (
            f"dtf-vocabularies-{uuid.uuid4().hex}",
            self._survey.encoding.vocabularies,
        )
        graph = {key: DataNode(key, dict(vocabularies))}
        if vocabularies and not self._shipped:
            self._shipped.update(self._survey.engine.keep(graph, [key]))
        return dict(self._shipped) or graph

    def _cache_key(self, epoch: int, index: int) -> tuple[str, int, int]:
        return self._part, epoch if self.options.transform else 0, index

    def _encode(self, epoch: int, indices: list[int]) -> tuple[Graph, dict[int, Any]]:
        """A graph that reads and encodes these partitions, and the key of each in it."""
        if not indices:
            return {}, {}
        graph, inputs = self.source.graph(indices)
        graph.update(vocabularies := self._vocabularies())
        make = partial(tasks.make_block, recipe=self.recipe, encoding=self.encoding, epoch=epoch)
        keys = {}
        for index, partition in zip(indices, inputs, strict=True):
            own = partial(make, index=index, past=self._survey.past(index))
            keys[index] = self._survey.add_reader(graph, "encode", own, partition, *vocabularies)
        return graph, keys

    def read_ahead(
        self, epoch: int, indices: list[int], stock: Stock, stop: threading.Event
    ) -> None:
        """Add to the `stock` those of these partitions that are not at hand."""
        keys = {index: self._cache_key(epoch, index) for index in indices}
        missing = [i for i, key in keys.items() if key not in stock and not self._cache.get(key)]
        with self._cache.lock:
            graph, encoded = self._encode(epoch, missing)
            futures = self._survey.engine.submit(graph, [*encoded.values()]) if missing else []
        for index, future in zip(missing, futures, strict=True):
            # Dask's own wait, once it has timed out, holds the future until a garbage collection.
            while not future.done():
                if stop.wait(0.02):
                    raise JobCancelled("The job was cancelled.")
            if future.status == "finished":
                stock[keys[index]] = future

    def keep_stock(self, stock: Stock, steps: Iterator[Step]) -> None:
        """Hold what these steps can use of the `stock`."""
        keys = {self._cache_key(epoch, i) for epoch, _, indices in steps for i in indices or ()}
        self._stock = {key: future for key, future in (self._stock | stock).items() if key in keys}

    def drop_stock(self, epoch: int, indices: list[int]) -> None:
        for index in indices:
            self._stock.pop(self._cache_key(epoch, index), None)

    def _at_hand(self, epoch: int, index: int) -> Any:
        key = self._cache_key(epoch, index)
        return self._stock.get(key) or self._cache.get(key)

    def start(self, epoch: int, number: int, indices: list[int], caching: bool = True) -> Group:
        encoding, recipe, cache = self.encoding, self.recipe, self._cache
        caching = (
            (caching or cache.shared)
            and self.source.repeatable
            and (recipe.transform is None or cache.shared)
        )
        caching &= cache.takes(self._partition_bytes)
        with own_errors(self._survey.engine), cache.lock:
            found = {index: future for index in indices if (future := self._at_hand(epoch, index))}
            missing = [index for index in indices if index not in found]
            graph, encoded = self._encode(epoch, missing)
            graph.update({future.key: future for future in found.values()})
            encoded.update({index: future.key for index, future in found.items()})
            ordering = partial(tasks.for_epoch, recipe=recipe, epoch=epoch)
            keys = [
                add_task(graph, "block", partial(ordering, index=i), encoded[i]) for i in indices
            ]
            if recipe.fixed_shares and not (caching or found or recipe.split.late):
                # Under a second key, Dask would count and spill each block twice.
                keys = [encoded[index] for index in indices]
            describe = partial(tasks.describe, scored=recipe.split.held_out or recipe.trained)
            wanted = [add_task(graph, "describe", describe, key) for key in keys]
            wanted = [add_task(graph, "gather", tasks.gather, *wanted), *keys]
            wanted += [encoded[index] for index in missing if caching]
            described, *futures = self._survey.engine.submit(graph, wanted)
            for index, future in zip(missing, futures[len(keys) :], strict=False):
                cache.put(self._cache_key(epoch, index), future, self._partition_bytes)
        blocks = futures[: len(keys)]
        group = Group(epoch, number, indices, keys, blocks, described, encoding, caching)
        self._groups.add(group)
        return group

    @property
    def _encoded_share(self) -> float:
        """The share of an encoded block that this pipeline feeds."""
        split = self._split
        return 1.0 if not split.late else split.share if split.held_out else 1 - split.share

    def _note(self, index: int, info: tasks.BlockInfo) -> None:
        if (rows := self._infos.setdefault(index, info).rows) != info.rows and self._steady:
            self._steady = False
            warn(
                f"Partition {index} had {rows:,} rows, and now has {info.rows:,}. If its source is "
                "being rewritten, old and new rows are mixed. Persist the data, or feed a copy."
            )

    def warn_of_drift(self) -> None:
        if text := drift.warning(info.drifts for info in self._infos.copy().values()):
            warn(text)

    def fingerprint(self) -> dict[str, Any]:
        """What must stay the same for a position in the data to keep its meaning."""
        columns = [
            [field.key, c["name"], c["kind"], c["shape"], c["vocabulary"], c["scale"] is not None]
            for field in self.encoding.fields
            for c in (column.to_json() for column in field.columns)
        ]
        vocabularies = self._survey.encoding.vocabularies
        optional = {
            "ids": [vocabulary.digest() for vocabulary in vocabularies.values()],
            "calendar": [c.name for c in self.encoding.columns if c.OPTION == "calendar"],
            "window_by": names_in(self.encoding.window_by),
            "validation_split": self._split.share,
            "validation_by": names_in(self._split.by),
            "robust": [c.name for c in self.encoding.columns if c.to_json().get("robust")],
        }
        return {
            "columns": hashlib.sha256(json.dumps(columns).encode()).hexdigest(),
            "window": self.encoding.window,
            "partitions": self.source.partitions,
            "rows": self._survey.digests,
            "shuffle": self.options.shuffle,
            "seed": self.seed,
        } | {name: value for name, value in optional.items() if value}

    def finish(self, group: Group) -> tuple[Group, list[tasks.BlockInfo]]:
        """Wait for a group. The first gap in the data sets off the pass that finds the means."""
        keys = [self._cache_key(group.epoch, index) for index in group.indices]
        try:
            with own_errors(self._survey.engine, group.indices):
                infos: list[tasks.BlockInfo] = engines.wait(group.described, self.stop)
        except MeanNeeded:
            if group.encoding is self.encoding:
                self.encoding = self.encoding.with_moments(self.fill_gaps_from.moments(self.stop))
            for key in keys:
                self._cache.drop(key)
            return self.finish(self.start(group.epoch, group.number, group.indices, group.caching))
        for index, key, info in zip(group.indices, keys, infos, strict=True):
            self._survey.probed.pop(index, None)
            self.partition_rows[index] = info.rows
            self._note(index, info)
            if (future := self._cache.get(key)) is not None:
                self._cache.put(key, future, info.nbytes / self._encoded_share)
        mean_bytes = sum(info.nbytes for info in infos) / len(infos)
        self._partition_bytes = max(mean_bytes, (self._partition_bytes + mean_bytes) / 2)
        return group, infos
