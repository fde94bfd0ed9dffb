"""A fit's data, made ready once: the rows to train on, and those to validate on."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dtf_lab.data.feed import limits
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.driver.feed.pipelines import group_bytes_for, pipeline_for
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.model.report import Report
from dtf_lab.protocol.status import NodeStatus


class Inputs:
    """With `shared`, several fits read it side by side, each through a `fork`."""

    def __init__(self, request: FitRequest, shared: bool = False) -> None:
        self._request, self._shared = request, shared
        self.pipelines: list[Pipeline] = []
        self._ready = self._borrowed = False

    @property
    def training(self) -> Pipeline:
        return self.pipelines[0]

    @property
    def validation(self) -> Pipeline | None:
        return self.pipelines[1] if len(self.pipelines) > 1 else None

    def prepare(
        self, group_bytes: int, remote: RemoteJob, stored: Checkpoint | None = None
    ) -> None:
        """`stored` is the checkpoint that the fit resumes from."""
        if self._ready:
            return
        request, options, stop = self._request, self._request.options, remote.stop
        spec, striped = request.blueprint.spec, not stored or stored.striped
        spec = spec.as_of(stored.recipe) if stored else spec
        make = partial(pipeline_for, remote.link.client, stop=stop, shared=self._shared)
        training = make(
            request.source,
            options,
            given=request.earlier.encoding if request.earlier else None,
            needs=spec.needs,
            holdout=replace(request.holdout, usual=spec.held_share),
            regroups=striped,
        )
        self.pipelines, survey = [training], training.survey
        if stored:
            training.seed = stored.seed if options.seed is None else options.seed
            training.fixed_shares, training.striped = stored.fixed_shares, striped
            training.kept = training.kept if stored.fixed_shares else None
        survey.progress = remote.show_reading
        training.prepare(group_bytes)
        limits.require_a_whole_window(training.encoding, training.all_rows)
        self._group_bytes = group_bytes
        survey.progress = lambda *_: None  # A later pass, for the means, goes on beside training.
        if survey.split.held is not None:
            self.pipelines.append(training.held_out(group_bytes))
        elif request.validation:
            in_order = replace(options, shuffle=False)
            validation = make(request.validation, in_order, given=survey.encoding)
            self.pipelines.append(validation)
            validation.fill_gaps_from = survey
            validation.prepare(group_bytes)
        self._ready = True

    def prepare_for(self, workers: Sequence[NodeStatus], each: int, remote: RemoteJob) -> None:
        """For fits that will each have so many of these workers."""
        self.prepare(group_bytes_for(workers, each), remote)

    def report(self, epoch: int, settings: dict[str, str]) -> Report:
        """What the data showed, for a model with these settings and that epoch's weights."""
        survey, validation = self.training.survey, self.validation
        baselines = validation.label.baselines(settings.get("loss", "")) if validation else {}
        if settings.get("loss_weights", "None") not in ("None", "1"):
            baselines.pop("loss", None)
        return Report(epoch, baselines, survey.unused, survey.leaks)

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
