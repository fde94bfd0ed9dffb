"""Synchronous training: every step sums one flat vector over the workers.

Each worker takes a part of the batch. The vector holds the weighted gradients, the changes to
weights such as moving means, the metrics that get one number for a whole batch, and a tail: a count
of the parts, their weight, their rows, and a request to pause. A worker whose part is empty adds
zeros and runs no batch, and the epoch ends when no worker has rows. So uneven data can neither hang
nor feed an empty batch to BatchNormalization. Large tables stay out of the vector, and their
touched rows are gathered beside it. Large gradients are each summed as soon as they are known.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.data.blocks import Tensors
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.state import NodeInfo, Round, TrainerSetup
from dtf_lab.networks.tracing import tracing
from dtf_lab.node.exchange.base import Exchange, StepsMade
from dtf_lab.node.exchange.gradient_sender import GradientSender
from dtf_lab.node.job_context import JobContext
from dtf_lab.node.sockets.peers import WorkerGroup
from dtf_lab.node.training import calls, steps
from dtf_lab.node.training.batches import Batches

_PARTS, _WEIGHT, _ROWS, _PAUSE = _TAIL = range(-4, 0)
# A smaller table costs less to send whole than the two more messages that its rows would take.
_LEAST_TABLE = 2**16


class SyncExchange(Exchange):
    """Sums each step's update over the workers, and applies it in the call of the next step.

    An update is a list: the vector, each table's ids and rows, and then the large gradients.
    """

    def __init__(self, plan: TrainerSetup, trace: tracing.Trace) -> None:
        super().__init__(plan, trace)
        self._is_summed = trace.reductions.is_summed
        self._sums, self._is_first = tf.Variable(self._is_summed), tf.Variable(False)
        # A built-in model's loss is a mean over the rows, whose parts add up by themselves.
        self._batch_means = [] if plan.is_built_in else self.tracker.batch_means
        # Keras's optimizers square each occurrence of an id by itself, so they must get every one.
        self._sums_ids = plan.is_built_in or optimizers.is_linear(self.optimizer)
        large = [table for table in trace.tables if steps.size_of(table) >= _LEAST_TABLE]
        self.tables = large if self._sums_ids else trace.sparse
        self._dtype = steps.wire_dtype([*trace.with_gradients, *trace.written])
        xla, dense = self.wants_xla(), [v for v in trace.with_gradients if not self.is_table(v)]
        self._gradient_sender = GradientSender([] if xla else dense, self._dtype, self._sum_early)
        self._dense = [variable for variable in dense if not self._gradient_sender.has(variable)]
        length = sum(map(steps.size_of, [*self._dense, *trace.written]))
        length += 2 * len(self._batch_means) + len(_TAIL)
        update = [tf.TensorSpec([length], self._dtype)]
        for table in self.tables:
            update += steps.row_specs(table.shape[1], self._dtype)
        self._shapes = list(update)
        update += [
            tf.TensorSpec([steps.size_of(v)], self._dtype) for v in self._gradient_sender.variables
        ]
        apply = tf.function(self._apply_update, autograph=False, input_signature=update)
        compute = tf.function(self._compute_update, autograph=False, input_signature=trace.specs)

        def step(*arrays: Any) -> list[Any]:
            apply(*arrays[: len(update)])
            return compute(*arrays[len(update) :])

        def apply_or_compute(applies: Any, computes: Any, *arrays: Any) -> Any:
            tf.cond(applies, lambda: apply(*arrays[:1]), lambda: None)
            return tf.cond(computes, lambda: compute(*arrays[1:])[0], lambda: arrays[0])

        flag = tf.TensorSpec((), tf.bool)
        self._apply = calls.Call(apply, update)
        self._compute = calls.Call(compute, trace.specs)
        self._step = calls.Call(step, [*update, *trace.specs])
        # XLA rounds in its own way. So it also makes the half steps before and after a pause,
        # which keeps the result the same with or without that pause.
        self._compiled = calls.XlaCall(apply_or_compute, [flag, flag, *update, *trace.specs], xla)
        self._uses_xla = xla
        self._pending: list[NDArray[Any]] | None = None

    @property
    def table_steps(self) -> tuple[int, float]:
        return 1, 1.0 if self._is_summed else 1 / self.group.size

    def _sum_early(self, variable: Any, gradient: NDArray[Any]) -> None:
        self.group.sum_in_background(gradient)

    def _compute_update(self, *batch: Any) -> list[Any]:
        metrics = [metric for metric, _ in self._batch_means]
        before = [(tf.identity(one.total.value), tf.identity(one.count.value)) for one in metrics]
        for variable in (v.value for one in metrics for v in (one.total, one.count)):
            variable.assign(tf.zeros_like(variable))
        gradients, changes, weight = self.tracker.step(batch)
        rows, weight = tf.cast(tf.shape(batch[0])[0], self._dtype), tf.cast(weight, self._dtype)
        factor = tf.where(self._sums, tf.ones_like(weight), weight)
        means = []
        for metric, (total, count) in zip(metrics, before, strict=True):
            own = [
                tf.cast(tf.identity(one.value), self._dtype) for one in (metric.total, metric.count)
            ]
            means += [tf.math.divide_no_nan(*own) * factor, own[1]]
            metric.total.value.assign(total)  # It is updated once the batch's value is known.
            metric.count.value.assign(count)
        by_id = dict(zip(map(id, self.trace.with_gradients), gradients, strict=True))
        self._gradient_sender.post(by_id, factor)
        pieces = [steps.flatten([by_id[id(v)] for v in self._dense], self._dtype) * factor]
        for variable, change in zip(self.trace.written, changes, strict=True):
            flat = steps.flatten([change], self._dtype)
            pieces.append(flat if steps.is_counter(variable) else flat * rows)
        tail = tf.stack([*means, tf.ones_like(rows), weight, rows, tf.zeros_like(rows)])
        update = [tf.concat([*pieces, tail], 0)]
        for gradient in (by_id[id(table)] for table in self.tables):
            ids, values = tf.cast(gradient.indices, tf.int64), gradient.values
            if self._sums_ids:
                ids, values = optimizers.distinct_rows(ids, values)
            update += [ids, tf.cast(values, self._dtype) * factor]
        return update

    def _apply_update(self, summed: Any, *rest: Any) -> None:
        written = self.trace.written
        rows, large = rest[: 2 * len(self.tables)], rest[2 * len(self.tables) :]
        sizes = [sum(map(steps.size_of, self._dense)), *map(steps.size_of, written), -1]
        flat, *changes, tail = tf.split(summed, sizes)
        for variable, change in zip(written, changes, strict=True):
            change = change if steps.is_counter(variable) else change / tail[_ROWS]
            variable.value.assign_add(steps.unflatten(change, [variable])[0])
        factor = tf.math.reciprocal_no_nan(tail[_WEIGHT])
        factor = tf.where(self._sums, tf.ones_like(factor), factor)
        for place, (metric, is_weighted) in enumerate(self._batch_means):
            count = tail[2 * place + 1] / (1 if is_weighted else tail[_PARTS])
            count *= tf.cast(self._is_first, self._dtype)  # The workers' tallies are added up.
            for variable, more in (
                (metric.total, tail[2 * place] * factor * count),
                (metric.count, count),
            ):
                variable.value.assign_add(tf.cast(more, variable.dtype))
        dense = steps.unflatten(flat * factor, self._dense)
        by_id = dict(zip(map(id, self._dense), dense, strict=True))
        for table, ids, values in zip(self.tables, rows[::2], rows[1::2], strict=True):
            by_id[id(table)] = tf.IndexedSlices(
                tf.cast(values * factor, table.dtype),
                ids,
                tf.constant(tuple(table.shape), tf.int64),
            )
        for variable, gradient in zip(self._gradient_sender.variables, large, strict=True):
            (by_id[id(variable)],) = steps.unflatten(gradient * factor, [variable])
        if by_id:
            updates = [(by_id[id(v)], v) for v in self.trace.with_gradients]
            optimizers.apply(self.optimizer, updates, self._sums_ids)

    def prepare(self) -> None:
        self._compute.prepare()
        self._step.prepare()

    def warm_up(self) -> None:
        for call in (self._compute, self._step, self._apply):
            call.warm_up()
        self._compiled.warm_up(*self._no_batch)

    def join(self, context: JobContext, plan: TrainerSetup) -> None:
        super().join(context, plan)
        self._gradient_sender.join(context)
        self.group = WorkerGroup(context, plan)
        self._is_first.assign(not self.group.rank)
        rows, odd = divmod(plan.batch_size, self.group.size)
        self._usual_rows = {rows, rows + bool(odd)}  # XLA compiles the step for each size.
        usual = calls.with_rows(self.trace.specs, max(self._usual_rows))
        self._no_batch = calls.zeros(usual) if self._uses_xla else []
        # Old and new workers count alike, so that all turn to XLA at the same step.
        self.port, self._made = self.group.port, 0

    def connect(self, places: dict[str, NodeInfo]) -> None:
        self.group.connect(places)

    def begin(self, round_: Round, new_epoch: bool) -> None:
        if round_.is_summed not in (None, self._is_summed):
            self._is_summed = bool(round_.is_summed)
            self._sums.assign(self._is_summed)

    def _own_update(self, batch: Tensors | None) -> list[NDArray[Any]]:
        compiled = self._compiled.due(self._made)
        if batch is None or (compiled and len(batch[0]) not in self._usual_rows):
            self.end_round()
        if batch is None:
            self._gradient_sender.post_zeros()
            return calls.zeros(self._shapes)
        applies, update = self._pending is not None, self._pending or calls.zeros(self._shapes)
        whole = compiled and len(batch[0]) in self._usual_rows
        result = self._compiled(applies, True, *update, *batch) if whole else None
        return result or (self._step(*update, *batch) if applies else self._compute(*batch))

    def advance(self, batches: Batches, most: float, time_is_up: bool) -> StepsMade:
        vector, *rows = self._own_update(batches.read())
        vector[_PAUSE] = time_is_up
        large = self._gradient_sender.wait()
        self.group.sum(vector)
        if not vector[_ROWS]:
            return StepsMade(0, False)
        rows = rows and self.group.gather(rows)
        for table, ids in zip(self.tables, rows[::2], strict=True):
            self.record_changed_rows(table, ids)
        self._pending, self._made = [vector, *rows, *large], self._made + 1
        return StepsMade(1, bool(vector[_PAUSE]))

    def end_round(self) -> None:
        update, self._pending = self._pending, None
        if update is not None:
            due = self._compiled.due(self._made)
            if not (due and self._compiled(True, False, *update, *self._no_batch)):
                self._apply(*update)
