"""What is learnt of a source before it is fed: its encoding, its size and its windows' pasts."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from dask.dataframe.utils import has_known_categories
from distributed import KilledWorker
from distributed.comm import CommClosedError

from dtf_lab.common import settings
from dtf_lab.common.dask_internals import DataNode, Task, TaskRef
from dtf_lab.common.errors import DataError, DtfError, FeedError
from dtf_lab.data.encoding import codecs, infer, suspicions, windows
from dtf_lab.data.encoding.codecs.base import Question
from dtf_lab.data.encoding.columns import Table, Type, as_table, declared_kind, plain_value
from dtf_lab.data.encoding.ids import Vocabulary
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.encoding.statistics import Moments, Summary, check_vocabulary, common_type
from dtf_lab.data.feed import limits, plan, tasks
from dtf_lab.data.feed.splits import Holdout, Split
from dtf_lab.data.options import DataNeeds, FeedOptions, Name, names_in
from dtf_lab.data.sources import engines
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.graphs import Graph
from dtf_lab.data.sources.regrouped import Regrouped

_SLICE_BYTES, _SLICE_IMAGES = 2**24, 1024
_SMALL_BYTES, _JOINED_VALUES, _MOST_JOINED, _ENOUGH = 2**21, 2**20, 16, 64


@contextlib.contextmanager
def own_errors(engine: engines.Engine, indices: Sequence[int] = ()) -> Iterator[None]:
    """`indices` are the partitions that the body computes, if it knows them."""
    try:
        yield
    except DtfError:
        raise
    except (KilledWorker, CommClosedError, MemoryError) as error:
        key = getattr(error, "task", None)
        indices = [key[-1]] if isinstance(key, tuple) else indices
        raise FeedError(limits.out_of_memory(indices, engine.memory)) from error
    except Exception as error:
        message = f"A partition could not be computed: {type(error).__name__}: {error}"
        raise FeedError(message) from error


def add_task(graph: Graph, label: str, function: Callable[..., Any], *needs: Any) -> str:
    key = f"dtf-{label}-{uuid.uuid4().hex}"
    graph[key] = Task(key, function, *map(TaskRef, needs))
    return key


class Survey:
    """Pass `given` to reuse the encoding that a model was trained with.

    `also` are columns to read that the model does not use. One that `regroups` may join partitions.
    `progress` hears how many partitions of a pass are done.
    """

    def __init__(
        self,
        source: Source,
        options: FeedOptions,
        engine: engines.Engine,
        given: Encoding | None = None,
        needs: DataNeeds | None = None,
        also: Sequence[Name] = (),
        holdout: Holdout | None = None,
        regroups: bool = True,
    ) -> None:
        self._regroups = regroups
        self.progress: Callable[[str, int, int], None] = lambda doing, done, of: None
        self.source, self.engine, self.options = source, engine, options
        self._needs, self._holdout = needs or DataNeeds(), holdout or Holdout()
        self.split = Split()
        self.unused: list[Name] = []
        self.leaks: list[Name] = []
        self._aside = names_in(self._holdout.by)
        self.threads = engine.threads
        self.partition_rows: dict[int, int] = {}
        # Dask shares results by key: while these are held, the partitions are not read again.
        self.probed: dict[int, Any] = {}
        self.digests: list[str] = []
        self._given, self._tight = given, False
        self._limit = settings.count("feed.max-categories", 1)
        self._most_ids = settings.count("feed.max-ids", 1)
        self._pasts: list[list[Table]] | None = None
        self._moments: dict[Name, Any] | None = None
        self._lock = threading.Lock()
        self._blank: Encoding | None = None
        self._only_dates: list[Name] = []
        if isinstance(source.meta, pd.DataFrame) and options.transform is None:
            # Mistakes in column names show at once, and other columns are never read.
            columns = self.unused = list(as_table(source.meta))
            self._blank = given or infer.outline(options, columns, False, self._aside)
            wanted = list(dict.fromkeys([*self._blank.column_names, *also, *self._aside]))
            infer.require_columns(wanted, columns)
            if self._blank.window:  # Any date can show that the rows are out of order.
                dates = [n for n in columns if declared_kind(source.meta[n].dtype) == "date"]
                self._only_dates = [name for name in dates if name not in wanted]
            wanted += self._only_dates
            if len(wanted) < len(columns) or self._only_dates:
                self.source = source.select(wanted)

    def settle(self, recipe: tasks.Recipe, stop: threading.Event) -> Encoding:
        self._recipe = recipe
        with own_errors(self.engine):
            self.source.open(self.engine)
            self.progress("reading", 0, self.source.partitions)
            probes = self._probe(stop)
            self._tight = max(probe.nbytes for probe in probes) > self.engine.memory.task / 16
            if self._tight:
                self.probed.clear()
            self.digests = [probe.digest for probe in probes]
            self._regroup(probes)
            self._settle_split(stop)
            self.encoding = self._given or self._decide(probes, stop)
            used = self.encoding.column_names
            self.unused = [name for name in self.unused or probes[0].types if name not in used]
            if self.encoding.window and self._pasts is None:
                self._pass({}, self.encoding, stop)
        return self.encoding

    @property
    def is_given(self) -> bool:
        return self._given is not None

    @property
    def given_window(self) -> int | None:
        return self._given.window if self._given else None

    @property
    def known_moments(self) -> dict[Name, Any]:
        return self._moments or {}

    def past(self, index: int) -> list[Table]:
        return self._pasts[index] if self._pasts else []

    def moments(self, stop: threading.Event) -> dict[Name, Any]:
        """The features' moments, which take a pass of their own unless one was made anyway."""
        with self._lock, own_errors(self.engine):
            if self._moments is None:
                asked = {
                    column.name: question
                    for column in self.encoding.only("x").columns
                    if (question := column.mean_question())
                }
                self._moments = _moments_in(self._pass(asked, self.encoding, stop))
            return self._moments

    def _tasks(
        self, label: str, indices: Sequence[int], function: Callable[..., Any]
    ) -> tuple[Graph, list[str], list[Any]]:
        graph, inputs = self.source.graph(indices)
        keys = [
            self.add_reader(
                graph, label, functools.partial(function, recipe=self._recipe, index=i), key
            )
            for i, key in zip(indices, inputs, strict=True)
        ]
        return graph, keys, inputs

    def add_reader(
        self, graph: Graph, label: str, function: Callable[..., Any], partition: Any, *needs: Any
    ) -> str:
        """Where memory is tight, the task makes its partition itself, so Dask never holds one."""
        key = add_task(graph, label, function, partition, *needs)
        if self._tight and isinstance(graph.get(partition), Task):
            graph[key] = Task(key, function, graph[partition], *map(TaskRef, needs))
        return key

    def _probe(self, stop: threading.Event) -> list[tasks.Probe]:
        """Look at the first and the middle partition, and at more while those are empty."""
        count = self.source.partitions
        first = plan.probed(count)
        rest = [index for index in range(count) if index not in first]
        probes: list[tasks.Probe] = []
        probe = functools.partial(
            tasks.probe,
            ignored=self._only_dates,
            guesses=self._needs.guesses,
            label=self.options.label,
            glanced={
                name: Question(option=option, length=self.options.length_of(name))
                for name, option in self.options.kinds.items()
                if codecs.at_a_glance(option)
            },
        )
        for indices in [first, *(rest[i : i + 8] for i in range(0, len(rest), 8))]:
            graph, keys, inputs = self._tasks("probe", indices, probe)
            futures = self.engine.submit(graph, [*keys, *inputs])
            with own_errors(self.engine, indices):
                found = [engines.wait(future, stop) for future in futures[: len(keys)]]
            self.probed = dict(zip(indices, futures[len(keys) :], strict=True))
            self.partition_rows.update(zip(indices, (p.rows for p in found), strict=True))
            probes += found
            if any(one.rows for one in found):
                break
        return [one for one in probes if one.rows] or probes[:1]

    @property
    def rows(self) -> int:
        """An estimate until every partition has been seen."""
        rows = list(self.partition_rows.values())
        return round(sum(rows) * self.source.partitions / len(rows))

    def _regroup(self, probes: list[tasks.Probe]) -> None:
        values = max(probe.rows * len(probe.types) for probe in probes)
        small = max(probe.nbytes for probe in probes) < _SMALL_BYTES and self.source.repeatable
        joined = min(
            _JOINED_VALUES // max(values, 1), self.source.partitions // _ENOUGH, _MOST_JOINED
        )
        # A few bytes of a path become a whole image.
        sizes = [c.shape for c in self._given.columns if c.FORM == "image"] if self._given else []
        pixels = sum(math.prod(size[:2]) for size in sizes or (self.options.images or {}).values())
        rows = max(probe.rows for probe in probes) if pixels else 0
        slices = min(max(math.ceil(3 * pixels * rows / _SLICE_BYTES), rows // _SLICE_IMAGES), rows)
        joins = small and joined > 1 and self.options.transform is None and not pixels
        if self._regroups and (joins or slices > 1):
            rows = self.rows
            self.source = Regrouped(self.source, *((joined, 1) if joins else (1, slices)))
            self.partition_rows, self.probed = {0: math.ceil(rows / self.source.partitions)}, {}

    def _settle_split(self, stop: threading.Event) -> None:
        wanted = self._holdout
        if not (shares := wanted.shares(self.rows)):
            return
        edges = tuple(shares)
        if wanted.by is not None:
            count, found = functools.partial(tasks.count_places, by=wanted.by), None
            for start in range(0, self.source.partitions, step := 4 * self.threads):
                indices = range(start, min(start + step, self.source.partitions))
                self.progress("finding the rows to hold out", start, self.source.partitions)
                graph, keys, _ = self._tasks("split", indices, count)
                for future in self.engine.submit(graph, keys):
                    places = engines.wait(future, stop)
                    found = places + found if found else places
            assert found
            edges = found.edges(shares, wanted.by)
        # Folds share one encoding, which is therefore learnt from all the rows.
        if wanted.folds:
            self.split = Split(
                edges, by=wanted.by, late=self.split.late or not self.options.transform
            )
        else:
            self.split = Split(edges, shares[0], wanted.by, 0, late=self.split.late)
        self._recipe = replace(self._recipe, split=self.split)
        for index, rows in self.partition_rows.items():
            self.partition_rows[index] = math.ceil(rows * (1 - self.split.share))

    def _foreseen(self, name: Name, asked: Question, probes: list[tasks.Probe]) -> Summary | None:
        """What the types and the probes say of a column, if that is all there is to know."""
        for probe in probes:
            infer.require_columns([name], probe.types)
        if asked.option:
            glances = (probe.glances[name] for probe in probes if name in probe.glances)
            return next((one for one in glances if one.type.kind != "unknown"), None)
        column = self.source.meta[name] if self._blank else None
        type_ = Type("unknown" if column is None else declared_kind(column.dtype))
        if type_.kind == "unknown":
            for probe in probes:
                seen = probe.types[name]
                is_list = isinstance(seen, DataError) or seen.shape
                if is_list and (asked.length or asked.automatic):
                    return None
                if isinstance(seen, DataError):
                    raise seen
                type_ = common_type(name, type_, seen)
            if type_.kind == "unknown" or (name in probes[0].untyped and not type_.shape):
                return None
        if asked.automatic and (asked.role == "y" or type_.kind == "text"):
            return None
        if type_.kind != "text" or asked.limit is None:
            return Summary(type_)
        listed = column is not None and column.dtype == "category" and has_known_categories(column)
        if column is None or not listed or self._recipe.split:
            return None
        distinct = Counter(map(plain_value, column.cat.categories.tolist()))
        check_vocabulary(name, distinct, self._limit)
        return Summary(type_, distinct=distinct)

    def _decide(self, probes: list[tasks.Probe], stop: threading.Event) -> Encoding:
        options = self.options
        blank = self._blank or infer.outline(
            options, list(probes[0].types), probes[0].arrays, self._aside
        )
        likely = {name: kind for probe in probes for name, kind in probe.likely.items() if kind}
        asked = infer.questions(blank, options, self._limit, self._needs, likely)
        limits.require_room_for_lists(asked, probes, self.engine.memory)
        foreseen = {name: self._foreseen(name, asked[name], probes) for name in asked}
        found: dict[Name, Summary] = {}
        if None in foreseen.values() or any(q.normalize for q in asked.values()) or blank.window:
            found = self._pass(asked, blank, stop)
        summaries = {}
        for name, known in foreseen.items():
            if known is None and found[name].type.kind == "unknown" and self._blank:
                known = Summary(Type(declared_kind(self.source.meta[name].dtype)))
                known = (
                    None
                    if asked[name].option or (asked[name].automatic and asked[name].role == "y")
                    else known
                )
            summaries[name] = known or found[name]
            if known and found:
                summaries[name] = replace(
                    found[name], type=known.type, distinct=known.distinct or found[name].distinct
                )
        encoding = infer.complete(blank, summaries, asked)
        suspicions.warn_about(encoding, options, sum(self.partition_rows.values()) if found else 0)
        features = {column.name for column in encoding.only("x").columns}
        self.leaks = [name for name in probes[0].leaks if name in features]
        suspicions.warn_of_leaks(self.leaks)
        return encoding.with_moments(_moments_in(summaries)) if found else encoding

    def _pass(
        self, asked: Mapping[Name, Question], encoding: Encoding, stop: threading.Event
    ) -> dict[Name, Summary]:
        """The one pass over the data: statistics, ids, and the rows that windows reach back to."""
        totals = dict.fromkeys(asked, Summary())
        survey = functools.partial(tasks.survey, questions=asked, encoding=encoding.bare())
        count, step = self.source.partitions, max(self.threads, 2)
        waiting = deque(range(i, min(i + step, count)) for i in range(0, count, step))
        running: deque[tuple[range, Any, Any]] = deque()
        tails, steps = [], Counter[tuple[Name, bool]]()
        ids_key = f"dtf-ids-{uuid.uuid4().hex}"
        ids: Any = None
        while waiting or running:
            while waiting and len(running) < 2:
                indices = waiting.popleft()
                graph, keys, _ = self._tasks("survey", indices, survey)
                graph[ids_key] = self.engine.entry(ids_key, ids) if ids else DataNode(ids_key, {})
                merge = functools.partial(tasks.gather_ids, limit=self._most_ids, last=not waiting)
                ids_key = add_task(graph, "ids", merge, ids_key, *keys)
                gathered = add_task(graph, "gather", tasks.without_ids, *keys)
                future, ids = self.engine.submit(graph, [gathered, ids_key])
                running.append((indices, future, ids))
            indices, future, merging = running.popleft()
            self.progress("counting", indices[0], count)
            with own_errors(self.engine, indices):
                findings = engines.wait(future, stop)
            for index, found in zip(indices, findings, strict=True):
                self.partition_rows[index] = found.rows
                tails.append(found.tail)
                steps += found.steps
                for name, summary in found.summaries.items():
                    totals[name] = totals[name].merge(
                        summary, name, asked[name].length, asked[name].limit
                    )
            engines.wait_until_done(merging, stop)
        if self._pasts is None:
            suspicions.warn_of_disorder(steps + windows.steps_between(tails, encoding), encoding)
            self._pasts = windows.pasts(tails, encoding)
        for name, gathered_ids in engines.wait(ids, stop).items():
            if gathered_ids.merged is not None:
                totals[name] = replace(totals[name], vocabulary=Vocabulary(gathered_ids.merged))
        return totals


def _moments_in(summaries: Mapping[Name, Summary]) -> dict[Name, Moments]:
    return {name: summary.moments for name, summary in summaries.items() if not summary.uneven}
