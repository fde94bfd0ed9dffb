"""Rows that were read, counted and encoded once, for any number of later calls."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtf_lab.common.errors import FeedError
from dtf_lab.data.encoding.columns import Table
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed import tasks
from dtf_lab.data.feed.keeping import KeptRows
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.splits import Holdout
from dtf_lab.data.feed.survey import Survey
from dtf_lab.data.options import DataNeeds, FeedOptions, Name
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.engines import Engine
from dtf_lab.data.sources.graphs import Graph


def _essence(encoding: Encoding) -> tuple[str, list[str]]:
    stored = replace(encoding, bounds={}).to_json()
    return json.dumps(stored), [ids.digest() for ids in encoding.vocabularies.values()]


@dataclass(eq=False)
class PreparedRows(Source):
    """`origin` is what they were made from, unless that could not be sent to this client."""

    name: str
    origin: Source | None
    partitions: int
    kept: KeptRows
    encoding: Encoding
    options: FeedOptions
    needs: DataNeeds
    recipe: tasks.Recipe
    digests: list[str]
    unused: list[Name]
    leaks: list[Name]
    pasts: list[list[Table]]
    partition_rows: dict[int, int]

    @classmethod
    def of(cls, name: str, made: Pipeline, options: FeedOptions, needs: DataNeeds) -> PreparedRows:
        survey, count = made.survey, made.source.partitions
        assert made.kept
        return cls(
            name,
            made.source,
            count,
            made.kept,
            made.learnt_encoding,
            options,
            needs,
            made.recipe,
            survey.digests,
            survey.unused,
            survey.leaks,
            [survey.past(index) for index in range(count)],
            made.partition_rows,
        )

    def raw(self) -> Source:
        if self.origin is None:
            raise FeedError(
                f"This needs the source of the prepared rows {self.name!r}, which only the client "
                "that prepared them has. Call it there, or prepare them again."
            )
        return self.origin.twin()

    def suit(self, given: Encoding | None, options: FeedOptions, holdout: Holdout) -> bool:
        """Whether a call can read them as they are. It may bring an encoding of its own."""
        if holdout.by is not None or options.transform not in (None, self.options.transform):
            return False
        return given is None or _essence(given) == _essence(self.encoding)


class _Reopened(Source):
    """The origin, which is opened only once rows have been lost."""

    def __init__(self, rows: PreparedRows, engine: Engine) -> None:
        self._rows, self._engine, self.partitions = rows, engine, rows.partitions
        self._lock, self._opened = threading.Lock(), False

    def graph(self, indices: Sequence[int]) -> tuple[Graph, list[Any]]:
        with self._lock:
            if not self._opened:
                self._source = self._rows.raw()
                self._source.open(self._engine)
                self._opened = True
        return self._source.graph(indices)

    def close(self) -> None:
        if self._opened:
            self._source.close()


class _PreparedSurvey(Survey):
    def __init__(
        self, rows: PreparedRows, options: FeedOptions, engine: Engine, holdout: Holdout
    ) -> None:
        super().__init__(_Reopened(rows, engine), options, engine, rows.encoding, holdout=holdout)
        self.encoding, self.split, self._pasts = rows.encoding, rows.recipe.split, rows.pasts
        self.digests, self.unused, self.leaks = rows.digests, rows.unused, rows.leaks
        self.partition_rows = dict(rows.partition_rows)
        self._recipe = rows.recipe

    def settle(self, recipe: tasks.Recipe, stop: threading.Event) -> Encoding:
        self._settle_split(stop)
        return self.encoding


class PreparedPipeline(Pipeline):
    def __init__(
        self,
        rows: PreparedRows,
        options: FeedOptions,
        engine: Engine,
        holdout: Holdout,
        stop: threading.Event,
    ) -> None:
        options = replace(options, transform=None)  # It has been applied.
        super().__init__(_PreparedSurvey(rows, options, engine, holdout), stop, rows.kept)
        self._rows, self._infos = rows, dict(rows.kept.infos)

    @property
    def recipe(self) -> tasks.Recipe:
        return self._rows.recipe

    def warn_of_skipped(self) -> None:
        """`prepare` has done so."""

    def stripes(self, epoch: int) -> int:
        return super().stripes(epoch + 1)

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"prepared": True}
