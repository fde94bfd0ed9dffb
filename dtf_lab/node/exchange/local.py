"""Local training: each worker makes many steps alone, and then all merge in one sum.

The summed vector holds, in this order, the changes in the trained weights, in the other floats, in
the counters and in the optimizer's integers, and then a row of statistics for each worker.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.networks import tf_internals
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.state import NodeInfo, Round, State, TrainerSetup
from dtf_lab.networks.tracing import tracing
from dtf_lab.node.exchange import outer
from dtf_lab.node.exchange.base import Exchange, StepsMade
from dtf_lab.node.exchange.single_worker import SingleWorkerExchange
from dtf_lab.node.job_context import COMPUTING, JobContext
from dtf_lab.node.sockets.peers import WorkerGroup
from dtf_lab.node.training import calls, steps
from dtf_lab.node.training.batches import Batches


class _Table:
    def __init__(self, table: Any, slots: list[Any], dtype: str) -> None:
        self.table, self.variables, self._dtype = table, [table, *slots], dtype
        self.marks = tf.Variable(tf.zeros([table.shape[0]], tf.bool))
        ids = tf.TensorSpec([None], tf.int64)
        rows = tf.TensorSpec([None, table.shape[1] * len(self.variables)], dtype)
        self.read = calls.Call(self._read, [ids])
        self.write = calls.Call(self._write, [ids, rows])

    def touched(self) -> NDArray[np.intp]:
        return np.flatnonzero(tf_internals.view(self.marks.read_value()))

    def _read(self, ids: Any) -> Any:
        rows = [tf.cast(v.value.sparse_read(ids), self._dtype) for v in self.variables]
        return tf.concat(rows, 1)

    def _write(self, ids: Any, rows: Any) -> None:
        for v, values in zip(self.variables, tf.split(rows, len(self.variables), 1), strict=True):
            v.value.scatter_update(tf.IndexedSlices(tf.cast(values, v.dtype), ids))
        self.mark(ids, False)

    def mark(self, ids: Any, value: bool) -> None:
        self.marks.scatter_update(tf.IndexedSlices(tf.constant(value), ids))


def _distinct(runs: NDArray[Any]) -> NDArray[Any]:
    """Return the distinct ids. A stable sort merges sorted runs, where `np.unique` would hash."""
    ids = np.sort(runs, kind="stable")
    return ids[np.diff(ids, prepend=-1) > 0]


class TableMerger:
    def __init__(self, exchange: Exchange, dtype: str) -> None:
        self._exchange = exchange
        self._tables = {id(t): _Table(t, exchange.slots_of(t), dtype) for t in exchange.tables}
        self.variables = {id(v) for table in self._tables.values() for v in table.variables}

    def touch(self, table: Any, ids: Any) -> None:
        self._tables[id(table)].mark(ids, True)

    def merge(self, group: WorkerGroup, weight: float, equal_steps: bool) -> None:
        """Average each table's touched rows over the workers.

        Args:
            weight: This worker's weight in the average.
            equal_steps: Whether all workers have made the same number of steps.
        """
        if not (tables := list(self._tables.values())):
            return
        optimizer = self._exchange.optimizer
        # Momentum moves untouched rows too, but alike on all workers while they keep in step.
        alike = optimizers.updates_rows_alone(optimizer) or (
            equal_steps and optimizers.is_elementwise(optimizer)
        )
        own = [table.touched() for table in tables]
        for table, ours, all_ids in zip(tables, own, group.gather(own), strict=True):
            ids = _distinct(all_ids) if alike else np.arange(table.table.shape[0])
            (rows,) = table.read(ids)
            share = np.full((len(ids), 1), 0 if alike else weight, rows.dtype)
            if not alike:
                share[all_ids] = 0
            share[np.searchsorted(ids, ours)] = weight
            summed = np.concatenate([rows * share, share], axis=1)
            group.sum(summed.reshape(-1))
            table.write(ids, summed[:, :-1] / summed[:, -1:])
            self._exchange.record_changed_rows(table.table, ids)


_ROWS, _STEPS, _TIME_IS_UP, _STEP_SECONDS, _EXCHANGE_SECONDS, _STATISTICS = range(6)
_MERGES_TIMED = 2
_MOST_ADVERSARIAL_STEPS = 8  # Networks that train against each other soon drift apart.


class LocalExchange(SingleWorkerExchange):
    def __init__(self, plan: TrainerSetup, trace: tracing.Trace) -> None:
        super().__init__(plan, trace)
        self._dtype = steps.wire_dtype([*trace.with_gradients, *trace.written])
        self._merger = TableMerger(self, self._dtype)
        slots = variables.slots_of(trace.model)
        shared = {id(v): v for v in (*trace.with_gradients, *trace.written, *slots)}
        rest = [v for key, v in shared.items() if key not in self._merger.variables]

        def take(wanted: Callable[[Any], bool]) -> list[Any]:
            taken = [variable for variable in rest if wanted(variable)]
            rest[:] = [variable for variable in rest if not wanted(variable)]
            return taken

        with_gradients, written = set(map(id, trace.with_gradients)), set(map(id, trace.written))
        # Only these get the outer momentum.
        trained = take(lambda v: id(v) in with_gradients - written and v.constraint is None)
        counters = take(lambda v: id(v) in written and steps.is_counter(v))
        self._counts = take(lambda v: "int" in v.dtype)
        # These are averaged as they stand: rounding a change could make a variance negative.
        whole = take(lambda v: id(v) not in with_gradients and len(v.shape) > 0)
        self._floats = [*trained, *rest, *whole, *counters]
        ends = np.cumsum([sum(map(steps.size_of, g)) for g in (trained, rest, whole, counters)])
        self._trained, self._whole = slice(0, ends[0]), slice(ends[1], ends[2])
        self._counters = slice(ends[2], ends[3])
        counted = tf.TensorSpec([sum(map(steps.size_of, self._counts))], tf.int64)
        self._read = calls.Call(self._packed, [])
        self._write = calls.Call(self._unpack, [tf.TensorSpec([ends[3]], self._dtype), counted])

    def _packed(self) -> list[Any]:
        floats, counts = ([v.value for v in group] for group in (self._floats, self._counts))
        return [steps.flatten(floats, self._dtype), steps.flatten(counts, "int64")]

    def _unpack(self, floats: Any, counts: Any) -> None:
        for vector, group in ((floats, self._floats), (counts, self._counts)):
            for variable, value in zip(group, steps.unflatten(vector, group), strict=True):
                variable.value.assign(value)

    def prepare(self) -> None:
        for part in (self.loop, self._read, self._write):
            part.prepare()

    def warm_up(self) -> None:
        self.loop.warm_up()
        self._write.warm_up()
        self._read()

    def join(self, context: JobContext, plan: TrainerSetup) -> None:
        super().join(context, plan)
        self.group = WorkerGroup(context, plan)
        self.port = self.group.port
        self._outer = outer.OuterMomentum(plan.epoch_steps)
        self._local_steps = plan.local_steps or self._choose_steps()
        self._exchange_seconds = 0.0
        # Each worker's seconds for a step, before the last few merges. One slow run may be chance.
        self._costs = deque([np.zeros(self.group.size)] * _MERGES_TIMED, _MERGES_TIMED)

    def _choose_steps(self, step_seconds: float = 0.0, exchange_seconds: float = 0.0) -> int:
        usual = outer.local_steps(self._outer.epoch_steps, step_seconds, exchange_seconds)
        return min(usual, _MOST_ADVERSARIAL_STEPS) if self.trace.applies else usual

    def touch(self, table: Any, ids: Any) -> None:
        self._merger.touch(table, ids)

    def connect(self, places: dict[str, NodeInfo]) -> None:
        self.group.connect(places)

    def begin(self, round_: Round, new_epoch: bool) -> None:
        self._merged, self._counted = self._read()
        if new_epoch:
            self._outer.begin_epoch()

    def own_state(self, epoch_ended: bool) -> State:
        return self._outer.state(self.group.size, epoch_ended)

    def restore(self, state: State) -> None:
        self._outer.restore(state, self.group.size)

    def advance(self, batches: Batches, most: float, time_is_up: bool) -> StepsMade:
        start = self._merged.copy()
        start[self._trained] = self._outer.extrapolate(start[self._trained])
        self._write(start, self._counted)
        start[self._whole] = 0
        costs = np.min(self._costs, axis=0) * batches.can_help
        steps_now = outer.steps_by_worker(self._local_steps, costs)
        batches.help_others(bool(np.ptp(steps_now)))
        rows, made, most = batches.rows, 0, min(most, int(steps_now[self.group.rank]))
        began = self.context.meter.seconds(COMPUTING)
        while made < most and (more := self.loop.advance(batches, most - made)):
            made += more
        seconds = (self.context.meter.seconds(COMPUTING) - began) / max(made, 1)
        own = [batches.rows - rows, made, time_is_up, seconds, self._exchange_seconds]
        stats = self._merge(start, own)
        if self.plan.local_steps is None:
            costs = stats[:, _STEP_SECONDS]
            self._costs.append(np.where(stats[:, _STEPS] > 0, costs, self._costs[-1]))
            # The last worker to arrive waits for nobody, so its time is the exchange's own.
            step, exchange = costs.max(), stats[:, _EXCHANGE_SECONDS].min()
            self._local_steps = self._choose_steps(float(step), float(exchange))
        return StepsMade(int(stats[:, _STEPS].max()), bool(stats[:, _TIME_IS_UP].any()))

    def _merge(self, start: NDArray[Any], own: list[float]) -> NDArray[Any]:
        """Average the workers' changes since `start`, and return every worker's statistics."""
        group, began = self.group, time.perf_counter()
        floats, counts = self._read()
        stats = np.zeros((group.size, _STATISTICS), self._dtype)
        stats[group.rank] = own
        moved = floats - start
        moved[: self._counters.start] *= own[_ROWS]
        counted = (counts - self._counted) * own[_ROWS]
        vector = np.concatenate([moved, counted, stats.reshape(-1)], dtype=self._dtype)
        group.sum(vector)
        moved, counted, lines = np.split(vector, [len(moved), len(moved) + len(counted)])
        stats = lines.reshape(stats.shape)
        rows, made = stats[:, _ROWS], stats[:, _STEPS]
        if total := rows.sum():
            moved[: self._counters.start] /= total
            self._merged = start + moved
            self._outer.record(moved[self._trained], int(made.max()))
            # Step counts go on as those of the worker that made the most steps.
            counted = np.rint(counted * made.max() / np.dot(rows, made)).astype(np.int64)
            self._counted = np.maximum(self._counted + counted, 0)
            self._merger.merge(group, own[_ROWS], equal_steps=bool(made.min() == made.max()))
        self._exchange_seconds = time.perf_counter() - began
        return stats

    def end_round(self) -> None:
        self._write(self._merged, self._counted)
