"""Settle what the nodes of a fit are to build, and the state that they start from."""

from __future__ import annotations

import math
import re
import secrets
from dataclasses import replace
from typing import Any

from dtf_lab.common.errors import ArgumentError
from dtf_lab.common.logs import warn
from dtf_lab.driver.fit import resuming
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.fit.inputs import Inputs
from dtf_lab.driver.fit.node_group import NodeGroup
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.driver.fit.schedule import Schedule
from dtf_lab.model.building import tracing
from dtf_lab.model.training.state import FitPlan
from dtf_lab.protocol.records import Allocation

_REGRESSION = re.compile(r"ms[el]e?|ma[ep]e?|mean_?(squared|absolute).*|huber|log_?cosh", re.I)

_LIKELY_EPOCHS, _XLA_PAYS_SECONDS = 40, 20
_UNHARMED_BY_LAG = 3  # In ps mode, more workers than this need a lower rate.


class Planner:
    """The model and the use of XLA follow from the allocation with which training first begins."""

    def __init__(self, request: FitRequest, inputs: Inputs, mode: str, has_ps: bool) -> None:
        self._has_ps = has_ps
        self._request, self._inputs, self._mode = request, inputs, mode
        self.blueprint = request.blueprint
        self._compiled_steps, self._settled = 0, False
        self._copy: Any = None

    def settle(self, allocation: Allocation, stored: Checkpoint | None, started: float) -> None:
        """Once the data is known, and again until training has begun."""
        if self._settled:
            return
        request, workers = self._request, len(allocation.workers)
        rows, options = self._inputs.training.epoch_rows, request.options
        spec = request.blueprint.spec.as_of(stored.recipe) if stored else request.blueprint.spec
        sharing, pace = 1 if self._mode == "ps" else workers, spec.pace(rows)
        if pace and self._inputs.training.encoding.role("w"):
            pace = replace(pace, scores=())  # Only the loss knows of the rows' weights.
        self.schedule = schedule = Schedule(
            request.fit, options.epochs, options.batch_size, rows, sharing, pace, started
        )
        if self._mode == "ps":
            schedule.highest = min(_UNHARMED_BY_LAG / workers, 1)
        training = self._inputs.training
        training.options = replace(training.options, batch_size=schedule.batch_size)
        steps = math.ceil(rows / schedule.batch_size / workers)
        likely_epochs = min(schedule.epochs, _LIKELY_EPOCHS) if schedule.auto else schedule.epochs
        hurried = (request.fit.time_limit or math.inf) < _XLA_PAYS_SECONDS
        self._compiled_steps = steps * likely_epochs if request.xla and not hurried else 0
        updates = steps * schedule.epochs * (workers // sharing)
        sized = request.blueprint.with_spec(
            spec.sized(None if schedule.sets_rate else updates, rows, schedule.batch_size * sharing)
        )
        apart = bool(stored.tables) if stored and self._has_ps else self._has_ps
        self.blueprint = replace(sized, defaults=replace(sized.defaults, tables_apart=apart))
        self._copy = None
        self._too_few = updates if pace and not schedule.auto and updates < pace.least_steps else 0

    def warn_if_cut_short(self) -> None:
        if self._too_few:
            warn(
                f"The model got only {self._too_few} updates, which is too few to learn much. Pass "
                'epochs="auto" to train it for as long as it improves.'
            )

    def plan(self, allocation: Allocation) -> FitPlan:
        request, pipeline = self._request, self._inputs.training
        size, epochs = self.schedule.batch_size, self.schedule.epochs
        steps = math.ceil(pipeline.epoch_rows / size / len(allocation.workers))
        return FitPlan(
            blueprint=self.blueprint,
            encoding=pipeline.encoding,
            mode=self._mode,
            seed=pipeline.seed,
            class_weight=request.class_weights(pipeline.encoding),
            allocation=allocation,
            token=secrets.token_bytes(32),
            batch_size=size,
            epoch_steps=steps,
            epochs=epochs,
            local_steps=request.fit.local_steps,
            compiled_steps=self._compiled_steps,
        )

    def model(self) -> Any:
        """The driver's own copy of what the nodes build."""
        if self._copy is None:
            pipeline = self._inputs.training
            self._copy = tracing.build(self.blueprint, pipeline.encoding, pipeline.seed).model
        return self._copy

    def first_state(self, group: NodeGroup, plan: FitPlan, stored: Checkpoint | None) -> Checkpoint:
        pipeline, signature = self._inputs.training, group.opened.signature
        chosen = {"class_weight": str(plan.class_weight), "batch_size": str(plan.batch_size)}
        chosen |= group.opened.settings
        if group.opened.preprocesses and self._request.fit.folds:
            raise ArgumentError("folds cannot average models that each have a preprocessor.")
        if pipeline.encoding.classes and _REGRESSION.fullmatch(loss := chosen.get("loss", "")):
            warn(
                f"The label holds classes, which are numbered in sorted order, and the loss {loss} "
                "takes them for amounts. Use sparse_categorical_crossentropy or, for two classes, "
                "binary_crossentropy."
            )
        if stored:
            resuming.announce(stored, signature, chosen, plan.epochs)
            state = replace(stored, settings=stored.settings or chosen)
            if stored.frozen:
                state = resuming.with_frozen(state, group.opened, group.initial_state())
        else:
            facts = pipeline.seed, pipeline.group_size, signature, pipeline.fingerprint()
            state = Checkpoint(
                group.initial_state(),
                *facts,
                settings=chosen,
                fixed_shares=pipeline.fixed_shares,
                recipe=self.blueprint.spec.recipe,
                striped=pipeline.striped,
                frozen=group.frozen,
                frozen_digest=group.opened.digests[0],
            )
        self._settled = True
        return state
