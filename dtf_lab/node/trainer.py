"""A worker's part in `fit` and `evaluate`, whatever the mode."""

from __future__ import annotations

import hashlib
import random
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from dtf_lab.data.blocks import Tensors, batches
from dtf_lab.model import tensors, tracing
from dtf_lab.model.state import FitPlan, Opened, Patch, Round, RoundResult, Tally, Values
from dtf_lab.node import steps
from dtf_lab.node.meter import COMPUTING
from dtf_lab.node.work import Work

_REPORT_SECONDS = 0.5


class Scorer:
    """Evaluates a model on this worker's share of a feed."""

    def __init__(self, work: Work, trace: tracing.Trace) -> None:
        self._work = work
        self.tallier = steps.Tallier(trace)

        def step(*batch: Any) -> None:
            self.tallier.step(batch)

        self._step = steps.compiled(step, trace.specs)

    def score(self, feed: str) -> Tally:
        work = self._work
        stream = work.stream(feed)
        self.tallier.reset()
        rows = 0
        work.meter.enter(COMPUTING)
        for batch in batches(stream.epoch(), stream.layout.batch_size):
            work.check()
            self._step(*batch)
            rows += len(batch[0])
            stream.used_rows += len(batch[0])
            work.meter.rows += len(batch[0])
            work.meter.batches += 1
        return self.tallier.tally(rows)

    def results(self, tally: Tally) -> dict[str, Any]:
        return self.tallier.results_of(tally)


class Trainer:
    """Subclasses supply `connect`, `refresh`, `export` and `_loop`."""

    tallier: steps.Tallier

    def __init__(self, work: Work, plan: FitPlan) -> None:
        self.work, self.plan = work, plan
        built = tracing.build(plan.blueprint, plan.encoding, plan.seed, True, plan.class_weight)
        self.model, self.trace = built.model, built.trace
        self.state = tracing.state_variables(self.model)
        self.port = 0
        self._scorer: Scorer | None = None
        self._batches: Iterator[Tensors] | None = None
        self._epoch = -1
        self._rows = 0
        self._next_report = 0.0

    def opened(self) -> Opened:
        layers = [type(layer).__name__ for layer in self.model._flatten_layers()]
        shapes = [(tuple(variable.shape), variable.dtype) for variable in self.state]
        activations = [
            getattr(getattr(layer, "activation", None), "__name__", "")
            for layer in self.model._flatten_layers()
        ]
        text = repr((layers, activations, shapes, type(self.model.optimizer).__name__))
        signature = hashlib.sha256(text.encode()).hexdigest()
        return Opened(self.work.spec.host, self.port, signature, self.model.steps_per_execution)

    def initial_state(self) -> Values:
        return [tensors.current(variable) for variable in self.state]

    def load(self, patches: list[Patch]) -> None:
        steps.assign(self.state, patches)

    def _reseed(self, epoch: int) -> None:
        """Give each worker, epoch and layer its own random numbers, all following from the seed."""
        entropy = [self.plan.seed, self.work.spec.index, epoch]
        generator = np.random.default_rng(entropy)
        random.seed(int(generator.integers(2**31)))
        for layer in self.model._flatten_layers():
            for seeds in layer._seed_generators:
                seeds.state.assign(np.array([generator.integers(2**31), 0], seeds.state.dtype))

    def train(self, round_: Round) -> RoundResult:
        stream = self._stream = self.work.stream(round_.feed)
        if round_.epoch != self._epoch:
            self._epoch = round_.epoch
            self._batches = batches(stream.epoch(), stream.layout.batch_size)
            self._reseed(round_.epoch)
        self.tallier.reset()
        self._rows = 0
        self._next_report = time.monotonic() + _REPORT_SECONDS
        self.work.meter.enter(COMPUTING)
        made, ended = self._loop(time.monotonic() + round_.seconds, round_.steps or float("inf"))
        return RoundResult(stream.marks(), self.tallier.tally(self._rows), made, ended)

    def next_batch(self) -> Tensors | None:
        self.work.check()
        assert self._batches is not None
        return next(self._batches, None)

    def count(self, rows: int, now: float) -> None:
        self._rows += rows
        self._stream.used_rows += rows
        meter = self.work.meter
        meter.rows += rows
        meter.batches += 1
        if now > self._next_report:
            self._next_report = now + _REPORT_SECONDS
            results = self.tallier.results(self._rows)
            meter.metrics = {k: v for k, v in results.items() if isinstance(v, float)}

    def results(self, tally: Tally) -> dict[str, Any]:
        return self.tallier.results_of(tally)

    def scorer(self) -> Scorer:
        if self._scorer is None:
            self._scorer = Scorer(self.work, tracing.Trace(self.model, self.plan.encoding, False))
        return self._scorer

    def validate(self, feed: str) -> Tally:
        self.refresh()
        return self.scorer().score(feed)

    def validation_results(self, tally: Tally) -> dict[str, Any]:
        return self.scorer().results(tally)

    def refresh(self) -> None:
        """Bring this worker's weights up to date."""

    def _loop(self, deadline: float, limit: float) -> tuple[int, bool]:
        """Train; return the steps made and whether the epoch has ended."""
        raise NotImplementedError


def seed_everything(seed: int, rank: int) -> None:
    """Seed what a model may draw from outside its layers' own generators."""
    own = int(np.random.SeedSequence([seed, rank]).generate_state(1)[0]) % 2**31
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(own)
