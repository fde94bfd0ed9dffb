"""What a fit takes over from the trained model that it continues."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.options import Name
from dtf_lab.model.building import id_reads
from dtf_lab.model.building.blueprint import Blueprint
from dtf_lab.model.building.growing import Growth
from dtf_lab.model.building.variables import Path, layers_by_path
from dtf_lab.model.report import Report
from dtf_lab.model.tabular.spec import Tabular

_ALL_AGAIN = 0.85  # Some of the rows are held out.


@dataclass(frozen=True)
class Earlier:
    """`tables` are the Embeddings that read each id column."""

    encoding: Encoding
    history: list[dict[str, Any]]
    lead: int
    tables: dict[Name, list[Path]]

    @classmethod
    def of(
        cls, model: Any, encoding: Encoding, history: list[dict[str, Any]], report: Report
    ) -> Earlier:
        paths, tables = (
            {id(layer): path for path, layer in layers_by_path(model)},
            dict[Name, list[Path]](),
        )
        for read in id_reads.find(model, encoding) if encoding.vocabularies else ():
            tables.setdefault(read.column.name, []).append(paths[id(read.layer)])
        return cls(encoding, history, report.lead, tables)

    def grown(self, blueprint: Blueprint, encoding: Encoding, returning: float) -> Blueprint:
        """`returning` is the share of the model's ids and categories that the new rows have."""
        spec = blueprint.function
        widens = isinstance(spec, Tabular)
        if isinstance(spec, Tabular) and min(returning, spec.rows / spec.earlier_rows) > _ALL_AGAIN:
            # The same table, or one that has grown, teaches the old rows again by itself.
            blueprint = replace(blueprint, function=replace(spec, earlier_rows=0))
        return replace(
            blueprint, growth=Growth.between(self.encoding, encoding, self.tables, widens)
        )


def continued(blueprint: Blueprint, spec: Tabular) -> Blueprint:
    """`tabular` is built anew around its weights, with a schedule for the new rows.

    Adagrad keeps its sums, which make it slow for the ids that it knows well.
    """
    slots = [one for one in blueprint.optimizer_values if one.ndim] if spec.large else []
    return Blueprint(
        function=spec,
        layers=blueprint.layers,
        optimizer_values=slots,
        plain_loss=blueprint.plain_loss,
    )
