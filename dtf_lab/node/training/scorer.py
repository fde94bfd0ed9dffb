"""A worker's part in `evaluate` and in validation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dtf_lab.data import blocks
from dtf_lab.data.blocks import Tensors
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import Name
from dtf_lab.networks import tensors
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.sharded_embedding import raising_lookup_errors, sharded_layers
from dtf_lab.networks.state import Patch, Scored, Tally
from dtf_lab.networks.tracing import tracing
from dtf_lab.networks.tracing.id_reads import IdRead
from dtf_lab.networks.training.messages import Permute, Score, ScoreResults
from dtf_lab.node.job_context import COMPUTING, JobContext
from dtf_lab.node.tables.lookups import ShardedLookups
from dtf_lab.node.training import calls, steps
from dtf_lab.node.training.batches import Batches, batches_of
from dtf_lab.node.training.loops import StepLoop
from dtf_lab.protocol.messages import handles, receives

_PERMUTATIONS = 5
_PERMUTED_ROWS, _PERMUTED_BYTES = 10_000, 128 * 2**20


def _places(encoding: Encoding, name: Name) -> Iterator[tuple[int, slice]]:
    """Yield the index of each tensor that holds a column, and its slice of the last axis."""
    for number, field in enumerate(encoding.role("x")):
        start = 0
        for column in field.columns:
            if column.name == name:
                alone = len(field.columns) == 1
                yield number, slice(None) if alone else slice(start, start + column.width)
            start += column.width


def _shuffled(encoding: Encoding, rows: Tensors, name: Name) -> Iterator[Tensors]:
    """Yield the rows several times, each time with one raw column in another order."""
    changed, places = list(rows), list(_places(encoding, name))
    for number, _ in places:
        changed[number] = rows[number].copy()
    for repeat in range(_PERMUTATIONS):
        order = np.random.default_rng(repeat).permutation(len(rows[0]))
        for number, own in places:
            changed[number][..., own] = rows[number][..., own][order]
        yield changed


class Scorer:
    """Evaluates a model on this worker's share of a feed."""

    def __init__(
        self,
        context: JobContext,
        trace: tracing.Trace,
        reads: Sequence[IdRead],
        lookups: ShardedLookups | None = None,
        keeps_writes: bool = False,
        reports_seeds: bool = False,
    ) -> None:
        """Unless it `keeps_writes`, as to a stateful layer, each step's writes are undone."""
        self._keeps_writes = keeps_writes
        seeds = variables.seed_states(trace.model).values() if reports_seeds else ()
        written = {*map(id, [*seeds, *(trace.written if keeps_writes else ())])}
        every = variables.state_of(trace.model) if written else {}
        self._written = {name: one for name, one in every.items() if id(one) in written}
        self._reads, self._lookups = reads, lookups
        self._context, self._specs = context, trace.specs
        self._tracker = steps.MetricTracker(trace)
        self._sharded = sharded_layers(trace.model)
        self._loop: StepLoop | None = None
        self._batches: Batches | None = None  # Those of a pass that has not ended.

    def _step(self, *batch: Any) -> None:
        if self._keeps_writes:
            self._tracker.run(batch)
        else:
            self._tracker.step(batch)

    @receives(Score)
    def score(self, asked: Score) -> Scored:
        context, made, most = self._context, 0, asked.steps or math.inf
        batches = self._batches or batches_of(context, asked.feed, self._reads, self._lookups)
        self._loop = self._loop or StepLoop(self._step, self._specs, batches.size)
        batches.begin_round()
        self._tracker.begin(asked.tally if asked.first == context.spec.name else None)
        context.meter.enter(COMPUTING)
        with raising_lookup_errors(self._sharded):
            while made < most and (more := self._loop.advance(batches, most - made)):
                made += more
        self._batches = batches if made >= most else None
        tally = self._tracker.tally(batches.rows, batches.last)
        changes = [Patch(name, 0, tensors.current(one)) for name, one in self._written.items()]
        return Scored(batches.progress(looks_ahead=False), tally, made, made < most, changes)

    @handles(Permute)
    def permute(self, feed: str) -> tuple[int, dict[Name, list[float]]]:
        """Return the rows used, and for each column how the loss rises when it is shuffled."""
        batches = batches_of(self._context, feed, self._reads)
        encoding, runs = self._context.stream(feed).layout.encoding, []
        most = min(_PERMUTED_ROWS, _PERMUTED_BYTES // encoding.row_bytes)
        while batches.rows <= most and (run := batches.read()):
            runs.append(run)
        if not runs:
            return 0, {}
        rows = [np.concatenate(own) for own in zip(*runs, strict=True)]
        step = calls.Call(self._step, self._specs)
        self._context.meter.enter(COMPUTING)

        def loss(run: Tensors) -> float:
            self._tracker.begin(None)
            for batch in blocks.batches([run], batches.size):
                self._context.check()
                with raising_lookup_errors(self._sharded):
                    step(*batch)
            return float(
                self._tracker.results_of(self._tracker.tally(batches.rows, (0, 1)))["loss"]
            )

        baseline, names = loss(rows), dict.fromkeys(c.name for c in encoding.only("x").columns)
        return batches.rows, {
            name: [loss(one) - baseline for one in _shuffled(encoding, rows, name)]
            for name in names
        }

    @handles(ScoreResults)
    def results(self, tally: Tally) -> dict[str, Any]:
        return self._tracker.results_of(tally)
