"""Open a job's data as `Input`s. Nothing else tells rows from datasets."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, replace

from dtf_lab.data.encoding.codecs.numbers import Fractions
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed import limits
from dtf_lab.data.feed.passes import Progress, ignore_progress
from dtf_lab.data.feed.row_order import RowOrder
from dtf_lab.data.feed.rows import new_order
from dtf_lab.data.feed.survey import EncodingRequest
from dtf_lab.data.options import FeedOptions
from dtf_lab.data.sources.base import Source
from dtf_lab.driver.feed.opening import group_bytes_for, open_view, with_own_weights
from dtf_lab.driver.inputs.base import Input
from dtf_lab.driver.inputs.datasets import DatasetInput
from dtf_lab.driver.inputs.rows import RowInput
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.models.base import EncodedRows, TrainingTables
from dtf_lab.networks.pipelines.base import Pipeline
from dtf_lab.plan.plan import Plan
from dtf_lab.protocol.to_scheduler import Status


@dataclass(frozen=True)
class InputOpener:
    remote: RemoteJob
    workers: int  # Those of each fit that will read the data.
    shared: bool = False  # Whether several fits will read it side by side.

    def open(
        self,
        source: Source,
        options: FeedOptions,
        request: EncodingRequest,
        steps: int | None = None,
        order: RowOrder | None = None,
        progress: Progress = ignore_progress,
        seed: int | None = None,
    ) -> Input:
        """A new order takes its seed from the options, or else `seed`, or else by chance."""
        if isinstance(source, Pipeline):
            return DatasetInput(source, order or new_order(options, seed), steps)
        link = self.remote.link
        view = open_view(
            link.client,
            source,
            options,
            group_bytes_for(link.call(Status()), self.workers),
            self.remote.stop,
            request=request,
            order=order,
            seed=seed,
            shared=self.shared,
            progress=progress,
        )
        return RowInput(view)

    def for_fit(
        self,
        plan: Plan,
        tables: TrainingTables,
        previous: Encoding | None,
        resumed: Encoding | None,
        seed: int | None,
    ) -> FitInputs:
        """Open a fit's data, given the encodings of a model that it continues and a checkpoint."""
        with self.remote.link.client.as_current():
            tables = plan.model.prepare(tables)
        request = EncodingRequest(
            given=previous,
            needs=plan.needs,
            holdout=tables.holdout,
            regroups=plan.order is None or plan.order.striped,
            settled=resumed,
            grows=previous is not None and plan.order is None,
        )
        progress = self.remote.show_reading
        training = self.open(
            tables.training, plan.feed, request, plan.steps_per_epoch, plan.order, progress, seed
        )
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(training.close)
            if isinstance(training, RowInput):
                limits.require_a_whole_window(training.encoding, training.view.all_rows)
            validation = training.held_out()
            if tables.validation:
                validation = self._validation(plan, tables.validation, training)
            on_failure.pop_all()
        return FitInputs(training, validation, tables)

    def _validation(self, plan: Plan, source: Source, training: Input) -> Input:
        options, steps = replace(plan.feed, shuffle=False), plan.validation_steps
        if isinstance(source, Pipeline):
            return DatasetInput(source, training.order, steps)
        fields = (*training.encoding.role("x"), *training.encoding.role("y"))
        columns = (column for field in fields for column in field.columns)
        is_as_given = all(isinstance(one, Tensor | Fractions) for one in columns)
        if not isinstance(training, RowInput) or (is_as_given and plan.needs.as_given):
            return self.open(source, options, EncodingRequest(needs=plan.needs))
        encoding = training.whole_encoding(with_means=False)
        encoding = encoding if options.transform else with_own_weights(encoding, source)
        validation = self.open(source, options, EncodingRequest(encoding))
        assert isinstance(validation, RowInput)
        validation.view.rows.fill_gaps_from = training.view.rows
        return validation


@dataclass(frozen=True)
class FitInputs:
    training: Input
    validation: Input | None
    tables: TrainingTables  # What they were opened from.

    def for_one_fit(self) -> FitInputs:
        validation = self.validation.for_one_fit() if self.validation else None
        return replace(self, training=self.training.for_one_fit(), validation=validation)

    def for_fold(self, fold: int) -> FitInputs:
        training = self.training.for_fold(fold)
        return replace(self, training=training, validation=self.validation or training.held_out())

    def encoded_rows(self, stop: threading.Event) -> EncodedRows:
        training, validation = self.training, self.validation
        return EncodedRows(
            training.encoding,
            self.tables.found,
            lambda: training.blocks(stop),
            lambda: validation.blocks(stop) if validation else iter(()),
        )

    def forget(self) -> None:
        for one in filter(None, (self.training, self.validation)):
            one.forget()

    def close(self, but: FitInputs | None = None) -> None:
        """Close the inputs, except those that `but` has too."""
        shared = (but.training, but.validation) if but else ()
        for one in filter(None, (self.training, self.validation)):
            if not any(one is other for other in shared):
                one.close()
