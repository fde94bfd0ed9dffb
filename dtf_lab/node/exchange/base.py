"""The interface between the training loop and each mode."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dtf_lab.networks import tensors, tf_internals
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.state import OPTIMIZER, NodeInfo, Patch, Round, State, TrainerSetup
from dtf_lab.networks.tracing import tracing
from dtf_lab.networks.tracing.embeddings import Lookup
from dtf_lab.node.job_context import JobContext
from dtf_lab.node.sockets.peers import WorkerGroup
from dtf_lab.node.training import calls, steps
from dtf_lab.node.training.batches import Batches


class StepsMade(NamedTuple):
    """What one call of the exchange has done."""

    steps: int  # Zero means that the epoch is over.
    pause: bool  # Whether the round should end now.


class Exchange:
    """Makes a worker's training steps, and shares their results with the other nodes.

    A round is `begin`, some calls of `advance`, and `end_round`.
    After it, the weights include every row that was read. The traced steps can serve several
    attempts, so all that belongs to one attempt is made in `join`.
    """

    port = 0
    group: WorkerGroup  # Only in the modes in which workers connect to each other.

    def __init__(self, plan: TrainerSetup, trace: tracing.Trace) -> None:
        self.plan, self.trace = plan, trace
        self.optimizer = variables.main_optimizer(trace.model)
        self.state = variables.state_of(trace.model)
        self.tracker = steps.MetricTracker(trace)
        self.lookup = Lookup(remote=trace.remote)
        self.tables = trace.tables
        # For tables whose other rows stay as they are: the rows changed since the last export.
        self._changed: dict[int, NDArray[np.bool_]] = {}

    @property
    def table_steps(self) -> tuple[int, float]:
        """For sharded tables: how many optimizer steps one step counts as, and its weight."""
        return 1, 1.0

    def name_of(self, variable: Any) -> str:
        return next(name for name, other in self.state.items() if other is variable)

    def is_table(self, variable: Any) -> bool:
        return any(variable is table for table in self.tables)

    def slots_of(self, table: Any) -> list[Any]:
        """Return the optimizer's variables that hold a row for each of the table's."""
        if sum(other.path == table.path for other in self.trace.model.weights) > 1:
            return []  # Keras gives their slots the same names.
        prefix = f"{OPTIMIZER}/{self.name_of(table)}/"
        return [v for n, v in self.state.items() if n.startswith(prefix) and v.shape == table.shape]

    @property
    def step_work(self) -> int:
        """About how many multiplications a step makes."""
        dense = (variable for variable in self.trace.with_gradients if not self.is_table(variable))
        return self.plan.step_rows * sum(map(steps.size_of, dense))

    def wants_xla(self) -> bool:
        return calls.xla_pays_off(self.plan.compiled_steps, self.step_work, self.trace.function)

    def prepare(self) -> None:
        """Trace what the first step needs, while the first rows are still being read."""

    def warm_up(self) -> None:
        """Optimise and compile the steps that others would wait for, without making one."""

    def join(self, context: JobContext, plan: TrainerSetup) -> None:
        self.context, self.plan = context, plan

    def connect(self, places: dict[str, NodeInfo]) -> None:
        pass

    def begin(self, round_: Round, new_epoch: bool) -> None:
        pass

    def advance(self, batches: Batches, most: float, time_is_up: bool) -> StepsMade:
        """Make and share up to `most` steps. If `time_is_up`, ask for the round to end."""
        raise NotImplementedError

    def end_round(self) -> None:
        """Apply whatever updates are still pending at the end of a round."""

    def own_state(self, epoch_ended: bool) -> State:
        """Return what the exchange itself carries from one round to the next."""
        return {}

    def restore(self, state: State) -> None:
        """Take that state over from an earlier attempt, as far as it is there."""

    def newest_weights(self) -> contextlib.AbstractContextManager[None]:
        """Give the model the fit's current weights within the block, for validation."""
        return contextlib.nullcontext()

    def record_changed_rows(self, table: Any, ids: NDArray[Any]) -> None:
        """Record that these rows have changed, so that the next export can leave out the rest."""
        if optimizers.updates_rows_alone(self.optimizer):
            if id(table) not in self._changed:
                mask = np.zeros(table.shape[0], bool)
                self._changed |= {id(v): mask for v in (table, *self.slots_of(table))}
            self._changed[id(table)][ids] = True

    @functools.cached_property
    def _untracked_slots(self) -> list[Any]:
        every = variables.optimizers_of(self.trace.model).values()
        return [variable for one in every for variable in user_code.untracked_slots(one)]

    def changing(self) -> set[str]:
        """Return the names of the state's arrays that a step may change."""
        slots = [*variables.slots_of(self.trace.model), *self._untracked_slots]
        seeds = variables.seed_states(self.trace.model).values()
        ids = {*map(id, [*self.trace.with_gradients, *self.trace.written, *slots, *seeds])}
        return {name for name, variable in self.state.items() if id(variable) in ids}

    def export(self) -> list[Patch]:
        """Return all that may have changed since the last export."""
        changing, patches = self.changing(), []
        for name, variable in self.state.items():
            mask = self._changed.get(id(variable))
            # The driver must copy a table to patch its rows, so past half, the whole costs less.
            if mask is not None and mask.mean() < 0.5:
                rows = np.flatnonzero(mask)
                values = tf_internals.view(variable.value.sparse_read(rows))
                patches.append(Patch(name, 0, values, rows))
            elif name in changing:
                patches.append(Patch(name, 0, tensors.current(variable)))
        self._changed.clear()
        return patches
