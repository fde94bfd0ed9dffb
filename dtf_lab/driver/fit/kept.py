"""The state of a fit between rounds, which the driver holds and the nodes must agree with."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.fit.node_group import NodeGroup
from dtf_lab.driver.fit.tables import ShardedTables
from dtf_lab.model.training.state import Patch, patched


class Kept:
    """`now` is replaced whole, so any thread may read it. Each attempt brings new `nodes`."""

    def __init__(self, first: Checkpoint, nodes: NodeGroup, tables: ShardedTables | None) -> None:
        self.now, self.nodes, self.tables = first, nodes, tables

    def update(self, **changes: Any) -> None:
        self.now = replace(self.now, **changes)

    def patch(self, patches: list[Patch]) -> None:
        """Change the state here and on the nodes."""
        frozen = tuple(sorted({*self.now.frozen} - {patch.index for patch in patches}))
        self.update(state=patched(self.now.state, patches), frozen=frozen)
        self.nodes.load(patches)

    def commit_tables(self) -> None:
        if self.tables:
            self.update(tables=self.tables.commit(self.now.tables))
