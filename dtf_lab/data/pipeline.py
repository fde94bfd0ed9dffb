"""The one path from any source to blocks: settle the encoding, then compute groups on demand."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import secrets
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from dask.dataframe.utils import has_known_categories

from dtf_lab.data import engines, plan, schema, tasks
from dtf_lab.data.columns import Type, as_table, declared_kind, plain_value, row_count
from dtf_lab.data.encoder import MeanNeeded
from dtf_lab.data.encoding import Encoding
from dtf_lab.data.options import FeedOptions, Name
from dtf_lab.data.source import Source
from dtf_lab.data.statistics import Moments, Summary, check_vocabulary, common_type
from dtf_lab.protocol import settings
from dtf_lab.protocol.dask_internals import Task, TaskRef
from dtf_lab.protocol.errors import DataError, DtfError, FeedError

_GROUPS, _MIX = 3, 4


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


class Pipeline:
    """Pass `encoding` to reuse the one that a model was trained with."""

    def __init__(
        self,
        source: Source,
        options: FeedOptions,
        engine: engines.Engine,
        stop: threading.Event,
        encoding: Encoding | None = None,
    ) -> None:
        self.options = options
        self.seed = secrets.randbits(32) if options.seed is None else options.seed
        self.group_size = 1
        self.partition_rows: dict[int, int] = {}
        self.source = source
        self.stop = stop
        self._engine, self._threads = engine, engine.threads
        self._given = encoding
        self._limit = settings.count("feed.max-categories", 1)
        self._tails: list[tasks.Table] = []
        self._moments: dict[Name, Moments] = {}
        self._counted: set[int] = set()
        self._probed: dict[int, Any] = {}
        self._groups: weakref.WeakSet[Group] = weakref.WeakSet()
        self._surveyed = False
        self._surveying = threading.Lock()
        # Validation data has its gaps filled with the training data's means, not its own.
        self.fill_gaps_from = self
        self._found_means: dict[Name, Any] | None = None
        self._partition_bytes = 0.0
        self._blank: Encoding | None = None
        if isinstance(source.meta, pd.DataFrame) and options.transform is None:
            # Mistakes in column names show at once, and other columns are never read.
            columns = list(as_table(source.meta))
            self._blank = encoding or schema.outline(options, columns, arrays=False)
            schema.require_columns(self._blank.column_names, columns)
            if len(self._blank.column_names) < len(columns):
                self.source = source.select(self._blank.column_names)

    @property
    def recipe(self) -> tasks.Recipe:
        options = self.options
        return tasks.Recipe(options.transform, self.seed, options.seed is not None, options.shuffle)

    def prepare(self, group_bytes: int) -> None:
        """Settle the encoding, and size the groups to about `group_bytes` each."""
        with self._own_errors():
            self.source.open(self._engine)
            probes = self._probes = self._probe()
            self.encoding = self._given or self._decide(probes)
            if self.encoding.window and not self._surveyed:
                self._survey({}, self.encoding)
        stored = sum(
            1 if column.kind == "text" else column.width
            for field in self.encoding.fields
            for column in field.columns
        )
        self._partition_bytes = 4.0 * stored * max(self.partition_rows.values())
        self.group_size = plan.group_size(self._partition_bytes, group_bytes, self.options.shuffle)

    def forget(self) -> None:
        """Let go of all that Dask holds for this feed. It may lie on a Dask worker that is mute."""
        for group in list(self._groups):
            group.blocks, group.described = [], None
        self._probed.clear()

    def close(self) -> None:
        # A notebook keeps the last traceback, and with it every future that its frames held.
        self.forget()
        self.source.close()

    @contextlib.contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except DtfError:
            raise
        except Exception as error:
            message = f"A partition could not be computed: {type(error).__name__}: {error}"
            raise FeedError(message) from error

    def _tasks(
        self, label: str, indices: Sequence[int], function: Callable[[int], Callable[[Any], Any]]
    ) -> tuple[dict[Any, Any], list[str], list[Any]]:
        graph, inputs = self.source.graph(indices)
        keys = [f"dtf-{label}-{uuid.uuid4().hex}" for _ in indices]
        for key, index, partition in zip(keys, indices, inputs, strict=True):
            graph[key] = Task(key, function(index), TaskRef(partition))
        return graph, keys, inputs

    def _probe(self) -> list[tasks.Probe]:
        """Look at the first and the middle partition, and at more while those are empty."""
        count = self.source.partitions
        first = sorted({0, count // 2})
        rest = [index for index in range(count) if index not in first]
        probes: list[tasks.Probe] = []
        for indices in [first, *(rest[i : i + 8] for i in range(0, len(rest), 8))]:
            graph, keys, inputs = self._tasks(
                "probe",
                indices,
                lambda i: functools.partial(tasks.probe, recipe=self.recipe, index=i),
            )
            futures = self._engine.submit(graph, [*keys, *inputs])
            found = [engines.wait(future, self.stop) for future in futures[: len(keys)]]
            # Dask shares results by key: while these are held, the partitions are not read again.
            self._probed = dict(zip(indices, futures[len(keys) :], strict=True))
            self.partition_rows.update(zip(indices, (p.rows for p in found), strict=True))
            probes += found
            if any(probe.rows for probe in found):
                break
        return [probe for probe in probes if probe.rows] or probes[:1]

    def _decide(self, probes: list[tasks.Probe]) -> Encoding:
        blank = self._blank or schema.outline(self.options, list(probes[0].types), probes[0].arrays)
        meta = as_table(self.source.meta) if self._blank else {}
        worded = {c.name for f in blank.fields if schema.needs_vocabulary(f) for c in f.columns}
        summaries: dict[Name, Summary] = {}
        unsettled: set[Name] = set()
        for name in blank.column_names:
            type_ = Type(declared_kind(meta[name].dtype) if name in meta else "unknown")
            if type_.kind == "unknown":
                for probe in probes:
                    schema.require_columns([name], probe.types)
                    if isinstance(seen := probe.types[name], DataError):
                        raise seen
                    type_ = common_type(name, type_, seen)
                if type_.kind == "unknown" or (name in probes[0].untyped and not type_.shape):
                    unsettled.add(name)
            summaries[name] = Summary(type_)
            if type_.kind == "text" and name in worded:
                column = meta.get(name)
                if (
                    column is not None
                    and column.dtype == "category"
                    and has_known_categories(column)
                ):
                    distinct = frozenset(map(plain_value, column.cat.categories.tolist()))
                    check_vocabulary(name, distinct, self._limit)
                    summaries[name] = Summary(type_, distinct=distinct)
                else:
                    unsettled.add(name)
        if unsettled or self.options.normalize or blank.window:
            limits = {name: self._limit if name in worded else None for name in summaries}
            for name, found in self._survey(limits, blank).items():
                known = summaries[name]
                if name in unsettled and found.type.kind != "unknown":
                    known = found
                summaries[name] = replace(known, moments=found.moments)
        encoding = schema.complete(blank, summaries, self.options.normalize)
        return encoding.with_means(_means(summaries)) if self._surveyed else encoding

    def _survey(self, limits: dict[Name, int | None], encoding: Encoding) -> dict[Name, Summary]:
        """The one pass over the data: statistics, and the rows that windows reach back to."""
        totals = dict.fromkeys(limits, Summary())
        lead = (encoding.window or 1) - 1
        survey = functools.partial(
            tasks.survey,
            recipe=self.recipe,
            limits=limits,
            tail_columns=encoding.column_names,
            tail_rows=lead,
        )
        count, step = self.source.partitions, max(self._threads, 2)
        waiting = deque(range(i, min(i + step, count)) for i in range(0, count, step))
        running: deque[tuple[range, Any]] = deque()
        tails = []
        while waiting or running:
            while waiting and len(running) < 2:
                indices = waiting.popleft()
                graph, keys, _ = self._tasks(
                    "survey", indices, lambda i: functools.partial(survey, index=i)
                )
                running.append((indices, self._engine.submit(graph, [_gathered(graph, keys)])[0]))
            indices, future = running.popleft()
            for index, found in zip(indices, engines.wait(future, self.stop), strict=True):
                self.partition_rows[index] = found.rows
                tails.append(found.tail)
                for name, summary in found.summaries.items():
                    totals[name] = totals[name].merge(summary, name, limits[name])
        self._tails, self._surveyed = tails, True
        return totals

    def past(self, index: int) -> list[tasks.Table]:
        """The tails of the partitions before `index`, as far back as a window reaches."""
        wanted = (self.encoding.window or 1) - 1
        found: list[tasks.Table] = []
        while wanted > 0 and index > 0:
            index -= 1
            if tail := self._tails[index]:
                found.insert(0, tail)
                wanted -= row_count(tail)
        return found

    @property
    def group_bytes(self) -> int:
        """The expected size of a group."""
        return math.ceil(self._partition_bytes * min(self.group_size, self.source.partitions))

    @property
    def lookahead(self) -> int:
        """How many groups must be under way to keep Dask's threads busy."""
        return math.ceil(self._threads * 2 / self.group_size) + 1

    @property
    def epoch_rows(self) -> int:
        """Rows per epoch: an estimate until every partition has been seen."""
        rows = list(self.partition_rows.values())
        return round(sum(rows) * self.source.partitions / len(rows))

    @property
    def learnt_encoding(self) -> Encoding:
        """The encoding, with the means met while feeding, for gaps in data that comes later."""
        return self.encoding.with_means({name: m.mean for name, m in list(self._moments.items())})

    def plan(self, epoch: int) -> list[list[int]]:
        seed = [self.seed, _GROUPS, epoch] if self.options.shuffle else None
        return plan.groups(self.source.partitions, self.group_size, seed)

    def mix_seed(self, group: Group, slot: int) -> tuple[int, ...] | None:
        return (self.seed, _MIX, group.epoch, group.number, slot) if self.options.shuffle else None

    def start(self, epoch: int, number: int, indices: list[int]) -> Group:
        encoding = self.encoding
        make = functools.partial(
            tasks.make_block, recipe=self.recipe, encoding=encoding, epoch=epoch
        )
        with self._own_errors():
            graph, keys, _ = self._tasks(
                "block", indices, lambda i: functools.partial(make, index=i, past=self.past(i))
            )
            infos = [key.replace("block", "describe") for key in keys]
            for info, key in zip(infos, keys, strict=True):
                graph[info] = Task(info, tasks.describe, TaskRef(key))
            *blocks, described = self._engine.submit(graph, [*keys, _gathered(graph, infos)])
        self._groups.add(group := Group(epoch, number, indices, keys, blocks, described, encoding))
        return group

    def means(self) -> dict[Name, Any]:
        with self._surveying, self._own_errors():
            if self._found_means is None:
                fields = self.encoding.role("x")
                names = [c.name for f in fields for c in f.columns if c.kind != "text"]
                self._found_means = _means(self._survey(dict.fromkeys(names), self.encoding))
            return self._found_means

    def fingerprint(self) -> dict[str, Any]:
        """What must stay the same for a position in the data to keep its meaning."""
        columns = [
            [field.key, c.name, c.kind, c.shape, c.vocabulary, c.scale is not None]
            for field in self.encoding.fields
            for c in field.columns
        ]
        return {
            "columns": hashlib.sha256(json.dumps(columns).encode()).hexdigest(),
            "window": self.encoding.window,
            "partitions": self.source.partitions,
            "rows": [probe.digest for probe in self._probes],
            "shuffle": self.options.shuffle,
            "seed": self.seed,
        }

    def finish(self, group: Group) -> tuple[Group, list[tasks.BlockInfo]]:
        """Wait for a group. The first gap in the data sets off the pass that finds the means."""
        try:
            with self._own_errors():
                infos: list[tasks.BlockInfo] = engines.wait(group.described, self.stop)
        except MeanNeeded:
            if group.encoding is self.encoding:
                self.encoding = self.encoding.with_means(self.fill_gaps_from.means())
            return self.finish(self.start(group.epoch, group.number, group.indices))
        for index, info in zip(group.indices, infos, strict=True):
            self._probed.pop(index, None)
            self.partition_rows[index] = info.rows
            if index not in self._counted:
                self._counted.add(index)
                for name, moments in info.moments.items():
                    self._moments[name] = self._moments.get(name, Moments()) + moments
        mean_bytes = sum(info.nbytes for info in infos) / len(infos)
        self._partition_bytes = max(mean_bytes, (self._partition_bytes + mean_bytes) / 2)
        return group, infos


def _gathered(graph: dict[Any, Any], keys: list[str]) -> str:
    key = f"dtf-gather-{uuid.uuid4().hex}"
    graph[key] = Task(key, tasks.gather, *map(TaskRef, keys))
    return key


def _means(summaries: dict[Name, Summary]) -> dict[Name, Any]:
    return {name: s.moments.mean for name, s in summaries.items() if s.type.kind != "text"}
