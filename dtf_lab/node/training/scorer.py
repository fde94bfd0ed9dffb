"""A worker's part in `evaluate` and in validation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dtf_lab.model.building import tracing
from dtf_lab.model.building.id_reads import Read
from dtf_lab.model.training.messages import Score, ScoreResults
from dtf_lab.model.training.state import Tally
from dtf_lab.node.meter import COMPUTING
from dtf_lab.node.training import steps
from dtf_lab.node.training.batches import Batches
from dtf_lab.node.training.loops import Loop
from dtf_lab.node.work import Work
from dtf_lab.protocol.messages import handles


class Scorer:
    """Evaluates a model on this worker's share of a feed."""

    def __init__(self, work: Work, trace: tracing.Trace, reads: Sequence[Read]) -> None:
        self._reads = reads
        self._work, self._specs = work, trace.specs
        self._tallier = steps.Tallier(trace)
        self._loop: Loop | None = None

    def _step(self, *batch: Any) -> None:
        self._tallier.step(batch)

    @handles(Score)
    def score(self, feed: str) -> Tally:
        batches = Batches(self._work, feed, self._reads)
        self._loop = self._loop or Loop(self._step, self._specs, batches.size)
        self._tallier.reset()
        self._work.meter.enter(COMPUTING)
        while self._loop.advance(batches, math.inf):
            pass
        return self._tallier.tally(batches.rows)

    @handles(ScoreResults)
    def results(self, tally: Tally) -> dict[str, Any]:
        return self._tallier.results_of(tally)
