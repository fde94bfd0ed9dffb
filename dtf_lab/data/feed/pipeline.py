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
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dtf_lab.common.dask_internals import DataNode
from dtf_lab.common.logs import warn
from dtf_lab.data.encoding import drift
from dtf_lab.data.encoding.codecs.numbers import MeanNeeded
from dtf_lab.data.encoding.labels import LabelStatistics
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.encoding.statistics import Moments
from dtf_lab.data.feed import limits, plan, tasks
from dtf_lab.data.feed.keeping import Keep, KeptRows
from dtf_lab.data.feed.plan import Numbers
from dtf_lab.data.feed.splits import Split
from dtf_lab.data.feed.survey import Survey, add_task, own_errors
from dtf_lab.data.options import Name, names_in
from dtf_lab.data.sources import engines
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.graphs import Graph

_GROUPS, _MIX, _STRIPES = 3, 4, 5
_MOST_HELD_BYTES = 512 * 2**20


def held_bytes(engine: engines.Engine) -> int:
    """How much may wait on Dask to be used again, outside the stores."""
    return min(_MOST_HELD_BYTES, engine.memory.task // 5)


@dataclass(eq=False)
class Group:
    """Partitions being encoded. Their blocks live as long as `blocks` is held.

    With `homes`, the Dask workers of the slots, the blocks go into the stores instead.
    """

    epoch: int
    indices: list[int]
    keys: list[str]
    blocks: list[Any]
    described: Any
    encoding: Encoding
    homes: Sequence[str]


class Pipeline:
    """`encoding` has no vocabularies, so that it can travel with every task and every feed.

    `striped` is False only for a fit that keeps to the order of an older checkpoint.
    """

    def __init__(self, survey: Survey, stop: threading.Event, kept: KeptRows | None = None) -> None:
        self.options = options = survey.options
        self.seed = secrets.randbits(32) if options.seed is None else options.seed
        self.group_size = 1
        self.fixed_shares, self.striped = options.transform is None, True
        self.stop, self.kept = stop, kept
        # Validation data has its gaps filled with the training data's means, not its own.
        self.fill_gaps_from = self.survey = survey
        self.split = survey.split
        self._infos: dict[int, tasks.BlockInfo] = {}  # Each partition as it was first met.
        self._shipped: Graph = {}
        # A transform's results, which the forks share as far as `shared_bytes` allows.
        self._drawn: dict[tuple[int, ...], Group] = {}
        self.shared_bytes, self._drawing = 0, threading.Lock()
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet()
        self._partition_bytes, self._steady = 0.0, options.transform is None

    @property
    def source(self) -> Source:
        return self.survey.source

    @property
    def recipe(self) -> tasks.Recipe:
        options = self.options
        windows = (options.window or self.survey.given_window or 1) > 1
        facts = self.seed, options.seed is not None, options.shuffle, self.split
        return tasks.Recipe(
            options.transform,
            *facts,
            windows,
            self.fixed_shares,
            self.survey.is_given,
            options.opening,
        )

    def prepare(self, group_bytes: int) -> None:
        """Settle the encoding, and size the groups to about `group_bytes` each."""
        engine = self.survey.engine
        if self.kept or self.options.epochs > 1:
            self.source.hold(engine, held_bytes(engine))
        self.encoding = self.survey.settle(self.recipe, self.stop).bare()
        self.split, self.partition_rows = self.survey.split, self.survey.partition_rows
        self._shared_recipe = self.recipe
        self._size_groups(group_bytes)
        batch_rows = min(self.options.batch_size, self.epoch_rows + 1 - (self.encoding.window or 1))
        limits.require_room_for_batch(self.encoding, batch_rows, engine.memory)

    def _size_groups(self, group_bytes: int) -> None:
        stored = sum(column.stored_bytes for column in self.encoding.columns)
        self._partition_bytes = float(stored) * max(self.partition_rows.values())
        self.group_size = plan.group_size(self._partition_bytes, group_bytes, self.options.shuffle)

    def fork(self) -> Self:
        """The same rows for another fit, which shares all that is computed."""
        twin = copy.copy(self)
        twin._groups = weakref.WeakSet()
        return twin

    def _with_split(self, split: Split, scale: float) -> Self:
        other = self.fork()
        other.split, other._drawn = split, {}
        if not split.late:
            other._infos, other.kept = {}, self.kept and KeptRows(self.kept.memory)
        other.partition_rows = {i: round(rows * scale) for i, rows in self.partition_rows.items()}
        return other

    def for_fold(self, fold: int) -> Self:
        split = self.split.for_fold(fold)
        other = self._with_split(split, 1 - split.share)
        other.seed += fold
        return other

    def held_out(self, group_bytes: int) -> Self:
        """The rows that this pipeline sets aside."""
        split = replace(self.split, held_out=True)
        other = self._with_split(split, split.share / (1 - split.share))
        other.options = replace(self.options, shuffle=False)
        if not split.late:
            other._size_groups(group_bytes)
        return other

    @property
    def all_rows(self) -> int:
        """With those that are held out."""
        return round(self.epoch_rows / (1 - self.split.share))

    @property
    def label(self) -> LabelStatistics:
        return sum((info.label for info in self._infos.copy().values()), LabelStatistics())

    def forget(self) -> None:
        """Let go of all that Dask holds for this feed. It may lie on a Dask worker that is mute."""
        self.release()
        for held in (self.survey.probed, self._shipped, self.kept.coming if self.kept else {}):
            held.clear()
        self._drawn.clear()
        self.source.forget()

    def release(self) -> None:
        # A notebook keeps the last traceback, and with it every future that its frames held.
        for group in list(self._groups):
            group.blocks, group.described = [], None

    def close(self) -> None:
        self.warn_of_skipped()
        self.forget()
        self.source.close()

    @property
    def group_bytes(self) -> int:
        """The expected size of a group."""
        return math.ceil(self._partition_bytes * min(self.group_size, self.source.partitions))

    @property
    def lookahead(self) -> int:
        """How many groups must be under way to keep Dask's threads busy."""
        return math.ceil(self.survey.threads * 2 / self.group_size) + 1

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
        encoding = self.encoding.with_moments(self.survey.known_moments)
        encoding = encoding.with_moments(totals)
        return replace(encoding, vocabularies=self.survey.encoding.vocabularies)

    def stripes(self, epoch: int) -> int:
        """Stripes need all rows at hand, which the first epoch sees to."""
        if not (epoch and self.striped and self.options.shuffle and self.kept) or self.kept.full:
            return 1
        return plan.stripes(self.source.partitions, self.group_size)

    def plan(self, epoch: int, stripes: int = 1) -> list[list[int]]:
        """The sets of partitions that are mixed. Each gives one group for each stripe."""
        seed = [self.seed, _GROUPS, epoch] if self.options.shuffle else None
        count = self.source.partitions
        at_hand = plan.probed(count) if self.fixed_shares and not epoch else []
        return plan.groups(count, self.group_size * stripes, seed, at_hand)

    def stripe_offsets(self, epoch: int, stripes: int) -> Numbers:
        """By partition. They give a row new company in each epoch."""
        random = np.random.default_rng([self.seed, _STRIPES, epoch])
        return random.integers(stripes, size=self.source.partitions)

    def mix_seed(self, epoch: int, group: int, slot: int) -> tuple[int, ...] | None:
        return (self.seed, _MIX, epoch, group, slot) if self.options.shuffle else None

    def _vocabularies(self) -> Graph:
        """One graph entry for all vocabularies. They are sent to Dask once."""
        key = f"dtf-vocabularies-{uuid.uuid4().hex}"
        vocabularies = self.survey.encoding.vocabularies
        graph = {key: DataNode(key, dict(vocabularies))}
        if vocabularies and not self._shipped:
            self._shipped.update(self.survey.engine.keep(graph, [key]))
        return dict(self._shipped) or graph

    def start(self, epoch: int, indices: list[int], homes: Sequence[str] = ()) -> Group:
        # Under a late split, folds and held-out rows all read the same blocks.
        recipe = self._shared_recipe if self.split.late else self.recipe
        scored = recipe.split.held_out or recipe.split.late or recipe.trained
        encoding, keys, described = self.encoding, [], []
        with own_errors(self.survey.engine):
            graph, inputs = self.source.graph(indices)
            graph.update(vocabularies := self._vocabularies())
            for index, partition in zip(indices, inputs, strict=True):
                make: Callable[..., Any] = partial(
                    tasks.make_block,
                    recipe=recipe,
                    encoding=encoding,
                    epoch=0 if self.kept else epoch,
                    index=index,
                    past=self.survey.past(index),
                )
                if homes and (kept := self.kept):
                    lost = kept.lost.get(index, [])
                    make = Keep(make, index, scored, kept.id, kept.memory, homes, lost)
                key = self.survey.add_reader(graph, "encode", make, partition, *vocabularies)
                if not homes:
                    keys.append(key)
                    key = add_task(graph, "describe", partial(tasks.describe, scored=scored), key)
                described.append(key)
            gathered = add_task(graph, "gather", tasks.gather, *described)
            future, *blocks = self.survey.engine.submit(graph, [gathered, *keys])
        group = Group(epoch, indices, keys, blocks, future, encoding, homes)
        self._groups.update([] if homes else [group])  # Other fits may be waiting for stored rows.
        return group

    def draw(self, epoch: int, indices: list[int]) -> Group:
        """Start a group that no store will hold, unless another fit has started the same."""
        with self._drawing:
            if group := self._drawn.get(key := (epoch, *indices)):
                return group
            group = self.start(epoch, indices)
            if (len(self._drawn) + 1) * self.group_bytes <= self.shared_bytes:
                self._groups.discard(self._drawn.setdefault(key, group))
            return group

    def _note(self, index: int, info: tasks.BlockInfo) -> None:
        if (rows := self._infos.setdefault(index, info).rows) != info.rows and self._steady:
            self._steady = False
            warn(
                f"Partition {index} had {rows:,} rows, and now has {info.rows:,}. If its source is "
                "being rewritten, old and new rows are mixed. Persist the data, or feed a copy."
            )

    def warn_of_skipped(self) -> None:
        if skipped := [
            one for _, info in sorted(self._infos.copy().items()) for one in info.skipped
        ]:
            warn(tasks.skipped_warning(skipped))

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
        vocabularies = self.survey.encoding.vocabularies
        optional = {
            "ids": [vocabulary.digest() for vocabulary in vocabularies.values()],
            "calendar": [c.name for c in self.encoding.columns if c.OPTION == "calendar"],
            "hashed": [c.size for c in self.encoding.columns if c.OPTION == "hash_ids"],
            "window_by": names_in(self.encoding.window_by),
            "validation_split": self.split.share,
            "validation_by": names_in(self.split.by),
            "robust": [c.name for c in self.encoding.columns if c.to_json().get("robust")],
        }
        return {
            "columns": hashlib.sha256(json.dumps(columns).encode()).hexdigest(),
            "window": self.encoding.window,
            "partitions": self.source.partitions,
            "rows": self.survey.digests,
            "shuffle": self.options.shuffle,
            "seed": self.seed,
        } | {name: value for name, value in optional.items() if value}

    def finish(self, group: Group) -> tuple[Group, list[tasks.BlockInfo]]:
        """Wait for a group. The first gap in the data sets off the pass that finds the means."""
        try:
            with own_errors(self.survey.engine, group.indices):
                infos: list[tasks.BlockInfo] = engines.wait(group.described, self.stop)
        except MeanNeeded:
            if group.encoding == self.encoding:
                self.encoding = self.encoding.with_moments(self.fill_gaps_from.moments(self.stop))
            return self.finish(self.start(group.epoch, group.indices, group.homes))
        for index, info in zip(group.indices, infos, strict=True):
            self.survey.probed.pop(index, None)
            self.partition_rows[index] = round(info.rows * self.split.read_share)
            self._note(index, info)
        mean_bytes = sum(info.nbytes for info in infos) / len(infos)
        self._partition_bytes = max(mean_bytes, (self._partition_bytes + mean_bytes) / 2)
        return group, infos
