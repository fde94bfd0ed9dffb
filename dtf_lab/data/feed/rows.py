"""One source under one encoding. Every job reads it through a view, and it encodes on demand."""

from __future__ import annotations

import math
import secrets
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dtf_lab.common.dask_internals import DataNode
from dtf_lab.common.errors import DataError
from dtf_lab.common.logs import warn
from dtf_lab.data.encoding import drift
from dtf_lab.data.encoding.codecs.numbers import MeanNeeded
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.encoding.statistics import Moments
from dtf_lab.data.feed import kept_rows, tasks
from dtf_lab.data.feed.kept_rows import KeptRows, Target
from dtf_lab.data.feed.passes import Passes, Progress, add_task, ignore_progress, own_errors
from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.feed.splits import Split
from dtf_lab.data.feed.survey import EncodingRequest, Survey, Surveyor
from dtf_lab.data.options import FeedOptions, Name
from dtf_lab.data.sources import engines
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Graph

_MOST_HELD_BYTES = 512 * 2**20
_EPOCHS_UNDER_WAY = 3


def held_bytes(engine: engines.Engine) -> int:
    """Return how many bytes Dask may hold for later use, beside the rows that are kept."""
    return min(_MOST_HELD_BYTES, engine.memory.task // 5)


def new_order(options: FeedOptions, usual_seed: int | None = None) -> RowOrder:
    seed = next(one for one in (options.seed, usual_seed, secrets.randbits(32)) if one is not None)
    return RowOrder(seed, fixed_shares=options.transform is None)


@dataclass(eq=False)
class Group:
    """Partitions that Dask is encoding."""

    recipe: tasks.Recipe
    epoch: int
    indices: list[int]
    target: Target | None  # Without one, the encoded blocks live as long as `blocks` is held.
    encoding: Encoding
    described: Any  # The future of each block's `BlockInfo`.
    blocks: list[Any]


class Rows:
    """A source with its encoding. Kept blocks serve every epoch and split; others are encoded anew.

    `encoding` has no vocabularies, so that it can travel with every task and every feed.
    """

    def __init__(
        self,
        source: Source,
        engine: engines.Engine,
        recipe: tasks.Recipe,
        survey: Survey,
        kept: KeptRows | None,
    ) -> None:
        self.source, self.engine, self.survey, self.kept = source, engine, survey, kept
        self.recipe, self.encoding = recipe, survey.encoding.bare()
        self.id = kept.id if kept else uuid.uuid4().hex
        self.threads = engine.threads
        self.probed: dict[int, Any] = {}
        self.checks_source = True
        # Validation data has its gaps filled with the training data's means, not its own.
        self.fill_gaps_from: Rows | None = None
        # The results of a transform that several fits share, as far as `shared_bytes` allows.
        self.shared: dict[tuple[Any, ...], Group] = {}
        self.shared_bytes, self.sharing = 0, threading.Lock()
        self.checksums: dict[int, dict[int, int]] = {0: {}}  # By epoch, and then by partition.
        self._infos = {recipe.split: dict(kept.infos) if kept else {}}
        self.checksums[0] |= {i: one.checksum for i, one in self._infos[recipe.split].items()}
        stored = sum(column.stored_bytes for column in self.encoding.columns)
        self.block_bytes = float(stored) * max(survey.counts.values())
        self._passes = Passes(source, engine, replace(recipe, on_read=False), survey.low_memory)
        self._moments: dict[Name, Moments] = {}
        self._counting = threading.Lock()
        # Folds and trials read from threads of their own, and what they need is sent to Dask once.
        self._sending, self._shipped = threading.Lock(), Graph()

    @classmethod
    def open(
        cls,
        source: Source,
        options: FeedOptions,
        engine: engines.Engine,
        stop: threading.Event,
        *,
        request: EncodingRequest,
        order: RowOrder,
        keeps: bool = False,
        progress: Progress = ignore_progress,
    ) -> Rows:
        """Survey a source to settle its encoding. If `keeps` is set, its blocks will be stored."""
        window = options.window or (request.given and request.given.window) or 1
        recipe = tasks.Recipe(
            options.travelling,
            order.seed,
            repeatable=options.seed is not None,
            shuffle=options.shuffle,
            windows=window > 1,
            fixed_shares=order.fixed_shares,
            trained=request.given is not None,
            opening=options.opening,
        )
        surveyor = Surveyor(source, options, request)
        try:
            if keeps or options.epochs > 1:
                surveyor.source.hold(engine, held_bytes(engine))
            survey = surveyor.run(engine, recipe, stop, progress)
        except BaseException:
            surveyor.probed.clear()
            surveyor.source.close()
            raise
        on_read = keeps and bool(survey.split.edges or request.holdout.any_later)
        recipe = replace(recipe, split=survey.split, on_read=on_read, readings=survey.readings)
        rows = cls(surveyor.source, engine, recipe, survey, KeptRows() if keeps else None)
        rows.probed = surveyor.probed
        return rows

    def recipe_for(self, split: Split) -> tasks.Recipe:
        return self.recipe if self.recipe.on_read else replace(self.recipe, split=split)

    def infos(self, split: Split) -> dict[int, tasks.BlockInfo]:
        """Return the first description of each block that serves this split."""
        return self._infos.setdefault(self.recipe_for(split).split, {}).copy()

    def _all_infos(self) -> Iterator[tasks.BlockInfo]:
        for infos in list(self._infos.values()):
            yield from (info for _, info in sorted(infos.copy().items()))

    def learnt_encoding(self, split: Split) -> Encoding:
        """Return the whole encoding, with the means met while feeding, to fill later gaps."""
        totals: dict[Name, Moments] = {}
        for _, info in sorted(self.infos(split).items()):
            for name, moments in info.moments.items():
                totals[name] = totals.get(name, Moments()) + moments
        encoding = self.encoding.with_moments(totals)
        return replace(encoding, vocabularies=self.survey.encoding.vocabularies)

    def moments(self, stop: threading.Event) -> dict[Name, Moments]:
        """Return the features' moments, which take a pass of their own."""
        with self._counting, own_errors(self.engine):
            if not self._moments:
                asked = {
                    column.name: question
                    for column in self.encoding.only("x").columns
                    if (question := column.mean_request())
                }
                self._moments = self._passes.count(asked, self.encoding, stop).moments
                self.encoding = self.encoding.with_moments(self._moments)
            return self._moments

    def _vocabularies(self) -> Graph:
        """Return one graph entry for all vocabularies, which are sent to Dask once."""
        key = f"dtf-vocabularies-{uuid.uuid4().hex}"
        vocabularies = self.survey.encoding.vocabularies
        graph = {key: DataNode(key, dict(vocabularies))}
        if vocabularies and not self._shipped:
            self._shipped.update(self.engine.keep(graph, [key]))
        return dict(self._shipped) or graph

    def start(
        self, recipe: tasks.Recipe, epoch: int, indices: list[int], target: Target | None
    ) -> Group:
        encoding, epoch = self.encoding, 0 if self.kept else epoch
        blocks, described = [], []
        with own_errors(self.engine):
            with self._sending:
                graph, inputs = self.source.graph(indices)
                graph.update(vocabularies := self._vocabularies())
            for index, partition in zip(indices, inputs, strict=True):
                make: Callable[..., Any] = partial(
                    tasks.make_block,
                    recipe=recipe,
                    encoding=encoding,
                    epoch=epoch,
                    index=index,
                    past=self.survey.past(index),
                )
                if target:
                    make = partial(kept_rows.deposit, make, recipe, index, target.of(index))
                key = self._passes.add_reader(graph, "encode", make, partition, *vocabularies)
                if not target:
                    blocks.append(key)
                    key = add_task(graph, "describe", partial(tasks.describe, recipe=recipe), key)
                described.append(key)
            gathered = add_task(graph, "gather", tasks.gather, *described)
            future, *futures = self.engine.submit(graph, [gathered, *blocks])
        return Group(recipe, epoch, indices, target, encoding, future, futures)

    def finish(self, group: Group, stop: threading.Event) -> tuple[Group, list[tasks.BlockInfo]]:
        """Wait for a group. The first gap in the data sets off the pass that finds the means."""
        try:
            with own_errors(self.engine, group.indices):
                infos: list[tasks.BlockInfo] = engines.wait(group.described, stop)
        except MeanNeeded:
            if group.encoding == self.encoding:
                means = (self.fill_gaps_from or self).moments(stop)
                self.encoding = self.encoding.with_moments(means)
            again = self.start(group.recipe, group.epoch, group.indices, group.target)
            return self.finish(again, stop)
        for index, info in zip(group.indices, infos, strict=True):
            self.probed.pop(index, None)
            if self.checks_source:
                self._require_unchanged(group, index, info.checksum)
            self._infos.setdefault(group.recipe.split, {}).setdefault(index, info)
        mean_bytes = sum(info.nbytes for info in infos) / len(infos)
        self.block_bytes = max(mean_bytes, (self.block_bytes + mean_bytes) / 2)
        return group, infos

    def _require_unchanged(self, group: Group, index: int, checksum: int) -> None:
        """Refuse a partition that has changed: within an epoch, if a transform reads it anew."""
        epoch = group.epoch if group.recipe.transform else 0
        if epoch > _EPOCHS_UNDER_WAY:
            self.checksums.pop(epoch - _EPOCHS_UNDER_WAY, None)
        if self.checksums.setdefault(epoch, {}).setdefault(index, checksum) != checksum:
            raise DataError(
                f"Partition {index} had to be read again, and its rows or their order have "
                "changed, so old and new rows would be mixed. Write it to Parquet, and feed that."
            )

    def lookahead(self, group_size: int) -> int:
        """Return how many groups must be under way to keep Dask's threads busy."""
        return math.ceil(self.threads * 2 / group_size) + 1

    def warn_of_drift(self) -> None:
        if text := drift.warning(info.drifts for info in self._all_infos()):
            warn(text)

    def warn_of_skipped(self) -> None:
        if skipped := list(dict.fromkeys(one for i in self._all_infos() for one in i.skipped)):
            warn(tasks.skipped_warning(skipped))

    def forget(self) -> None:
        """Release all that Dask holds for these rows, which may lie on an unresponsive worker."""
        for held in (self.probed, self._shipped, self.shared):
            held.clear()
        if self.kept:
            self.kept.coming.clear()
        self.source.forget()

    def close(self) -> None:
        self.warn_of_skipped()
        self.forget()
        self.source.close()
