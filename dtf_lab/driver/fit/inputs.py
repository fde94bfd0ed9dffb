"""A fit's data, made ready once: the rows to train on, and those to validate on."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from dataclasses import replace

from distributed import Client

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.feed import limits
from dtf_lab.data.feed.cache import Allowance, Cache
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.survey import Survey
from dtf_lab.data.sources.engines import DaskEngine
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.protocol.status import NodeStatus


class Inputs:
    """With `shared`, several fits read it side by side, each through a `fork`."""

    def __init__(self, client: Client, request: FitRequest, shared: bool = False) -> None:
        self._engine, self._request, self._shared = DaskEngine(client), request, shared
        self.pipelines: list[Pipeline] = []
        self._ready = self._borrowed = False

    @property
    def training(self) -> Pipeline:
        return self.pipelines[0]

    @property
    def validation(self) -> Pipeline | None:
        return self.pipelines[1] if len(self.pipelines) > 1 else None

    def prepare(
        self, group_bytes: int, stop: threading.Event, stored: Checkpoint | None = None
    ) -> None:
        """`stored` is the checkpoint that the fit resumes from."""
        if self._ready:
            return
        request, options = self._request, self._request.options
        self._cache = cache = Cache.on(self._engine.client, options.epochs, self._shared)
        spec = request.blueprint.spec
        given = request.earlier.encoding if request.earlier else None
        needs = (spec.as_of(stored.recipe) if stored else spec).needs
        self.survey = survey = Survey(
            request.source, options, self._engine, given, needs, (), request.holdout
        )
        training = Pipeline(survey, stop, cache)
        self.pipelines = [training]
        if stored:
            training.seed = stored.seed if options.seed is None else options.seed
            training.fixed_shares = stored.fixed_shares
        training.prepare(group_bytes)
        limits.require_a_whole_window(training.encoding, training.all_rows)
        self._group_bytes = group_bytes
        if survey.split:
            self.pipelines.append(training.held_out(group_bytes))
        elif request.validation:
            in_order = replace(options, shuffle=False)
            own = Survey(request.validation, in_order, self._engine, survey.encoding)
            self.pipelines.append(validation := Pipeline(own, stop, cache=cache))
            validation.fill_gaps_from = survey
            validation.prepare(group_bytes)
        self._ready = True

    def prepare_for(self, workers: Sequence[NodeStatus], each: int, stop: threading.Event) -> None:
        """For fits that will each have so many of these workers."""
        if not workers:
            raise ArgumentError("The cluster has no worker nodes. Add worker=2.")
        self.prepare(min(node.queue_capacity for node in workers) * each // 4, stop)

    def allowance(self) -> Allowance | None:
        """What a new attempt's nodes may keep. Rows that serve many trials stay on Dask."""
        folds = self._request.fit.folds
        on_nodes = self._cache.most_bytes and (folds or not self._shared)
        return Allowance(self._cache.most_bytes // (folds or 1)) if on_nodes else None

    def fork(self) -> Inputs:
        twin = copy.copy(self)
        twin.pipelines, twin._borrowed = [one.fork() for one in self.pipelines], True
        return twin

    def for_fold(self, fold: int) -> Inputs:
        twin, training = self.fork(), self.training.for_fold(fold)
        twin.pipelines = [training, training.held_out(self._group_bytes)]
        return twin

    def forget(self) -> None:
        for pipeline in self.pipelines:
            pipeline.forget()

    def close(self) -> None:
        for pipeline in self.pipelines:
            (pipeline.release if self._borrowed else pipeline.close)()
