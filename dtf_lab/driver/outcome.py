"""What a fit has come to, as plain data from which any process can make the model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.tables.table import Table
from dtf_lab.models import ensemble
from dtf_lab.networks.report import Report
from dtf_lab.networks.state import State, Tally, assign
from dtf_lab.plan.plan import Plan


@dataclass(frozen=True)
class Outcome:
    blueprint: Any
    encoding: Encoding
    state: State  # It is empty if the blueprint or the members have the weights.
    history: list[dict[str, Any]]
    plan: Plan
    report: Report
    members: tuple[Outcome, ...] = ()  # Those that an ensemble averages.
    study: Any = None  # A search's, beside its best model.
    metrics: Tally = field(default_factory=Tally)  # Those of the last epoch or its validation.

    @property
    def nbytes(self) -> int:
        ids = sum(one.values.nbytes for one in self.encoding.vocabularies.values())
        weights = self.blueprint.nbytes + sum(value.nbytes for value in self.state.values())
        return ids + weights + sum(member.nbytes - ids for member in self.members)

    @property
    def tables(self) -> tuple[Table, ...]:
        return (*self.blueprint.tables, *(table for one in self.members for table in one.tables))

    @property
    def kept_scores(self) -> dict[str, Any]:
        """The logs of the epoch that the weights are from."""
        return self.history[self.report.epoch - 1] if self.history else {}

    def network(self) -> Any:
        from dtf_lab.networks.inspecting import variables
        from dtf_lab.networks.tracing import tracing

        if self.members:
            with self.blueprint.defaults.in_force():
                return ensemble.averaged([one.network() for one in self.members], self.encoding)
        blueprint = self.blueprint.with_own_variables()
        if self.state and not (blueprint.is_built or blueprint.builder or blueprint.random_state):
            # The model came built, so only several optimizers can call for a trace of its step.
            network = tracing.built_network(replace(blueprint, is_built=True), self.encoding)
            if (held := variables.state_of(network)).keys() == self.state.keys():
                assign(held, self.state)
                return network
        network = tracing.built_network(blueprint, self.encoding)
        if self.state:
            assign(variables.state_of(network), self.state)
        return network
