"""All that a driver needs to carry out one call of `fit`."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtf_lab.common import pickling
from dtf_lab.common.options import settings
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import FeedOptions, Name
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.kinds import described
from dtf_lab.driver.inputs.opening import FitInputs, InputOpener
from dtf_lab.formats.checkpoints import Checkpoints
from dtf_lab.models.base import Model, TrainingTables
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.inspecting.variables import Path
from dtf_lab.plan.options import FitOptions
from dtf_lab.plan.plan import Plan
from dtf_lab.plan.resolve import Facts, resolve, with_inherited
from dtf_lab.protocol.runs import RunFacts

# The folder and its options may hold keys.
_UNSHOWN = ("name", "verbose", "validation_data", "checkpoint_dir", "storage_options")


@dataclass(frozen=True)
class PreviousFit:
    """What a fit takes over from the trained model that it continues, besides the plan."""

    encoding: Encoding
    history: list[dict[str, Any]]
    extra_batches: int
    embeddings: dict[Name, list[Path]]  # The layers that read each id column.


@dataclass(frozen=True)
class FitRequest:
    """It can be sent to a driver in another process.

    Attributes:
        given: The options. True stands for validation data, and the callbacks are left out.
        starts: What training starts from. A continued ensemble has one for each member.
        facts: What is known before the fit begins.
        given_model: The user's Keras model. If it reaches the driver, callbacks get it for theirs.
    """

    given: Mapping[str, Any]
    model: Model
    starts: list[Blueprint]
    facts: Facts
    source: Source
    validation: Source | None
    previous: PreviousFit | None
    callbacks: list[Any]
    checkpoints: Checkpoints | None
    detached: bool = False
    given_model: Any = None

    @property
    def options(self) -> FitOptions:
        return FitOptions.parse(with_inherited(self.given, self.facts))

    @property
    def earlier_history(self) -> list[dict[str, Any]]:
        return self.previous.history if self.previous else []

    @property
    def history_digest(self) -> int:
        """It tells the model that the fit continues from its other generations."""
        losses = np.array([logs.get("loss") for logs in self.earlier_history], np.float32)
        return zlib.crc32(np.nan_to_num(losses).tobytes())

    def plan(self) -> Plan:
        return resolve(self.given, self.model, self.facts)

    def knowing(self, **facts: Any) -> FitRequest:
        """Return the request with more of its facts."""
        return replace(self, facts=replace(self.facts, **facts))

    def side_by_side(self, start: Blueprint, workers: int, time_limit: float | None) -> FitRequest:
        """Return the request of one trial or one fold, which has its own copy of the callbacks."""
        return replace(
            self,
            given={**self.given, "workers": workers, "time_limit": time_limit},
            starts=[replace(start, callback_variables={})],  # The copies hold none of them.
            callbacks=pickling.unpack(pickling.pack(self.callbacks)),
            detached=False,
        )

    def open_inputs(self, opener: InputOpener, resumed: Encoding | None = None) -> FitInputs:
        plan = self.plan()
        tables = TrainingTables(self.source, self.validation, self.options.feed, plan.holdout)
        previous = self.previous.encoding if self.previous else None
        return opener.for_fit(plan, tables, previous, resumed, self.facts.seed)

    def run_facts(self) -> RunFacts:
        """Return what the views show of the run, with the options that differ from the defaults."""
        options, schedule = self.options, self.plan().schedule
        shown = {}
        for record, usual in ((options.feed, FeedOptions()), (options, FitOptions())):
            for name in record.names():
                if name not in _UNSHOWN and (value := getattr(record, name)) != getattr(
                    usual, name
                ):
                    shown[name] = str(getattr(value, "__name__", value))[:200]
        if schedule.stops_early:
            shown["epochs"] = "auto"
        if self.checkpoints:
            shown["checkpoint_dir"] = self.checkpoints.shown
        return RunFacts(
            options.name or "",
            shown,
            settings.size("runs.kept-bytes", 0),
            self.detached,
            resumable=bool(self.checkpoints),
            source=described(self.source),
            time_limit=schedule.time_limit,
            stops_early=schedule.stops_early,
        )
