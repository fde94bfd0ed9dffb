"""A fit's data, made ready once: the rows to train on, and those to validate on."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import partial

from dtf_lab.data.feed import limits
from dtf_lab.data.feed.survey import Wishes
from dtf_lab.data.feed.view import View
from dtf_lab.driver.feed.opening import open_view
from dtf_lab.driver.fit.arguments.request import FitRequest
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.formats.setups import Setup
from dtf_lab.model.report import Report


@dataclass(frozen=True)
class Inputs:
    training: View
    validation: View | None

    @classmethod
    def open(
        cls,
        request: FitRequest,
        remote: RemoteJob,
        group_bytes: int,
        *,
        resumed: Setup | None = None,
        shared: bool = False,
    ) -> Inputs:
        """With `shared`, several fits read them side by side."""
        options, spec = request.options, request.blueprint.spec
        given, order = request.earlier.encoding if request.earlier else None, None
        wishes = Wishes(given, spec.needs, replace(request.holdout, usual=spec.held_share))
        if resumed:
            order = resumed.order
            order = order if options.seed is None else replace(order, seed=options.seed)
            holdout = replace(request.holdout, usual=resumed.spec_for(spec).held_share)
            wishes = Wishes(
                given, resumed.needs(spec), holdout, (), order.striped, resumed.encoding
            )
        opened = partial(
            open_view, remote.link.client, group_bytes=group_bytes, stop=remote.stop, shared=shared
        )
        training = opened(
            request.source, options, wishes=wishes, order=order, progress=remote.show_reading
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(training.rows.close)
            limits.require_a_whole_window(training.encoding, training.all_rows)
            validation = None
            if training.split.held is not None:
                validation = training.held_out()
            elif request.validation:
                in_order, wishes = (
                    replace(options, shuffle=False),
                    Wishes(training.rows.survey.encoding),
                )
                validation = opened(request.validation, in_order, wishes=wishes)
                validation.rows.fill_gaps_from = training.rows
            on_failure.pop_all()
        return cls(training, validation)

    def for_fold(self, fold: int) -> Inputs:
        training = self.training.for_fold(fold)
        return Inputs(training, training.held_out())

    def report(self, epoch: int, settings: dict[str, str]) -> Report:
        """What the data showed, for a model with these settings and that epoch's weights."""
        survey, validation = self.training.rows.survey, self.validation
        baselines = validation.label.baselines(settings.get("loss", "")) if validation else {}
        if settings.get("loss_weights", "None") not in ("None", "1"):
            baselines.pop("loss", None)
        return Report(epoch, baselines, survey.unused, survey.leaks)

    def forget(self) -> None:
        for view in filter(None, (self.training, self.validation)):
            view.rows.forget()

    def close(self) -> None:
        for rows in {view.rows for view in (self.training, self.validation) if view}:
            rows.close()
