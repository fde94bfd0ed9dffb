"""Settle what the nodes of a fit are to build, and the state that they start from."""

from __future__ import annotations

import math
import re
import secrets
from dataclasses import replace
from typing import Any

from dtf_lab.common.logs import warn
from dtf_lab.driver.fit import resuming
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.fit.inputs import Inputs
from dtf_lab.driver.fit.node_group import NodeGroup
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.model.building import tracing
from dtf_lab.model.training.state import FitPlan
from dtf_lab.protocol.records import Allocation

_REGRESSION = re.compile(r"ms[el]e?|ma[ep]e?|mean_?(squared|absolute).*|huber|log_?cosh", re.I)


class Planner:
    """The model and the use of XLA follow from the allocation with which training first begins."""

    def __init__(self, request: FitRequest, inputs: Inputs, mode: str) -> None:
        self._request, self._inputs, self._mode = request, inputs, mode
        self.blueprint = request.blueprint
        self._compiled_steps, self._settled = 0, False
        self._copy: Any = None

    def plan(self, allocation: Allocation) -> FitPlan:
        request, pipeline = self._request, self._inputs.training
        size, epochs = request.options.batch_size, request.options.epochs
        steps = math.ceil(pipeline.epoch_rows / size / len(allocation.workers))
        if not self._settled:
            self._compiled_steps = steps * epochs if request.xla else 0
            updates = steps * epochs * (len(allocation.workers) if self._mode == "ps" else 1)
            sized = request.blueprint.sized(updates, pipeline.epoch_rows)
            if sized is not self.blueprint:
                self.blueprint, self._copy = sized, None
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
        if pipeline.encoding.classes and _REGRESSION.fullmatch(loss := chosen.get("loss", "")):
            warn(
                f"The label holds classes, which are numbered in sorted order, and the loss {loss} "
                "takes them for amounts. Use sparse_categorical_crossentropy or, for two classes, "
                "binary_crossentropy."
            )
        if stored:
            resuming.announce(stored, signature, chosen, plan.epochs)
            state = replace(stored, settings=stored.settings or chosen)
        else:
            facts = pipeline.seed, pipeline.group_size, signature, pipeline.fingerprint()
            state = Checkpoint(
                group.initial_state(), *facts, settings=chosen, fixed_shares=pipeline.fixed_shares
            )
        self._settled = True
        return state
