"""Asynchronous training: a step sends each ps node its gradients and gets its weights back."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common.errors import ArgumentError, NodeLost
from dtf_lab.networks import keras_internals
from dtf_lab.networks.inspecting.user_code import custom_objects
from dtf_lab.networks.optimizing import optimizers
from dtf_lab.networks.state import OPTIMIZER, NodeInfo, Round, TrainerSetup
from dtf_lab.networks.tracing import tracing
from dtf_lab.networks.tracing.embeddings import Lookup
from dtf_lab.networks.training import sharding
from dtf_lab.networks.training.sharding import ShardPlan, Weight, WeightPart
from dtf_lab.node.exchange.base import Exchange, StepsMade
from dtf_lab.node.exchange.gradient_sender import GradientSender
from dtf_lab.node.job_context import COMPUTING, EXCHANGING, JobContext
from dtf_lab.node.sockets import peers, ps_wire
from dtf_lab.node.training import calls, steps
from dtf_lab.node.training.batches import Batches
from dtf_lab.protocol.transport import network


class _Server(NamedTuple):
    """A ps node, and the parts of weights that it holds."""

    peer: socket.socket
    dense: list[WeightPart]
    tables: list[WeightPart]
    weights: slice  # Its range in the flat vector of weights.
    update: slice  # Its range in a step's flat update, which lacks the gradients sent ahead.


def _after(earlier: slice, pieces: Iterable[WeightPart]) -> slice:
    return slice(earlier.stop, earlier.stop + sum(piece.size for piece in pieces))


class PsExchange(Exchange):
    def __init__(self, plan: TrainerSetup, trace: tracing.Trace) -> None:
        super().__init__(plan, trace)
        optimizer = self.optimizer
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise ArgumentError(
                "Dynamic loss scaling, as under mixed_float16, needs mode='sync' or mode='local'."
            )
        trained = set(map(id, trace.with_gradients))
        if both := [variable for variable in trace.written if id(variable) in trained]:
            raise ArgumentError(
                f"The model both trains and overwrites {both[0].path}, which needs mode='sync'."
            )
        # Workers cannot clip for these optimizers, so one ps node gets all the gradients.
        several = isinstance(optimizer, keras.optimizers.MultiOptimizer)
        self._undivided = several or bool(
            optimizer.gradient_accumulation_steps and optimizers.clips(optimizer)
        )
        self._dtype = steps.wire_dtype([*trace.with_gradients, *trace.written])
        weights = [self._describe(v) for v in (*trace.with_gradients, *trace.written)]
        servers = len(plan.allocation.servers)
        self._shards = sharding.spread(weights, 1 if self._undivided else servers)
        self._shards += [[] for _ in range(servers - len(self._shards))]
        self._dense = [p for shard in self._shards for p in shard if p.weight.role != "table"]
        self._tables = [weight for weight in weights if weight.role == "table"]
        self._weights: NDArray[Any] = np.empty(sum(p.size for p in self._dense), self._dtype)
        self._servers: list[_Server] = []
        self._lost: NodeLost | None = None
        self._fresh_at, self._made = 0.0, 0
        if self._tables:
            self.lookup = Lookup(self._fetch, trace.remote)
            self.trace = tracing.Trace(
                trace.model,
                plan.encoding,
                training=True,
                class_weight=plan.class_weight,
                lookup=self.lookup,
                plain_loss=trace.plain_loss,
            )
            self.trace.written = trace.written  # Fetching rows is not a change to share.
            self.tracker = steps.MetricTracker(self.trace)
        xla = self.wants_xla()
        # A step fetches tables' rows over the same connections, so nothing else may use them.
        ahead = [] if xla or self._tables else trace.with_gradients
        self._gradient_sender = GradientSender(ahead, self._dtype, self._send_ahead)
        vector = tf.TensorSpec(self._weights.shape, self._dtype)
        whole = calls.with_rows(trace.specs, plan.batch_size)
        self._take = calls.Call(self._take_weights, [vector])
        self._step = calls.Call(self._compute, [vector, *trace.specs])
        self._compiled = calls.XlaCall(self._compute, [vector, *whole], xla)

    @property
    def table_steps(self) -> tuple[int, float]:
        return len(self.plan.allocation.workers), 1.0

    def _describe(self, variable: Any) -> Weight:
        with_gradients = any(variable is other for other in self.trace.with_gradients)
        divisible = optimizers.is_elementwise(self.optimizer) and variable.constraint is None
        leaves = optimizers.leaves(self.optimizer)
        return Weight(
            name=self.name_of(variable),
            path=variable.path,
            shape=tuple(variable.shape),
            dtype=variable.dtype,
            role="table" if self.is_table(variable) else "dense" if with_gradients else "written",
            divisible=not with_gradients or (divisible and not self._undivided),
            decays=tuple(keras_internals.decays(leaf, variable) for leaf in leaves),
            constraint=variable.constraint if with_gradients else None,
        )

    def shard_plan(self) -> ShardPlan:
        optimizer = self.optimizer
        return ShardPlan(
            shards=self._shards,
            optimizer_config=keras.saving.serialize_keras_object(optimizer),
            objects={keras.saving.get_registered_name(o): o for o in custom_objects(optimizer)},
            optimized=[*map(self._describe, keras_internals.optimized(optimizer))],
            optimizer_state=[name for name in self.state if name.startswith(OPTIMIZER)],
            dtype=self._dtype,
            token=self.plan.token,
            servers=self.plan.allocation.servers,
            undivided=self._undivided,
            compiled_steps=self.plan.compiled_steps * len(self.plan.allocation.workers),
        )

    def _fetch(self, variable: Any, wanted: Any) -> None:
        """Trace a refresh of the wanted rows in this worker's copy of a table."""
        for table in (table for table in self._tables if self.state[table.name] is variable):
            # Ids out of range are wrapped here, and left for the gather to refuse.
            ids = tf.unique(tf.reshape(wanted, [-1]) % table.shape[0]).y
            rows = tf.numpy_function(partial(self._rows_of, table), [ids], self._dtype)
            variable.value.scatter_update(tf.IndexedSlices(tf.cast(rows, variable.dtype), ids))

    def _rows_of(self, table: Weight, ids: NDArray[np.int64]) -> NDArray[Any]:
        rows = np.zeros((len(ids), table.shape[1]), self._dtype)
        parts, masks = [], []
        for server in self._servers:
            for number, piece in enumerate(server.tables):
                if piece.weight is table and (own := piece.has_rows(ids)).any():
                    indices = ids[own] - piece.rows.start
                    parts.append(ps_wire.RowsAt(server.peer, number, indices, rows[own]))
                    masks.append(own)
        try:
            ps_wire.fetch_rows(parts)
        except OSError as error:
            # Raised here, it would come out of the graph looking like the user's own error.
            self._lost = self._lost_ps(error)
        for part, own in zip(parts, masks, strict=True):
            rows[own] = part.values
        return rows

    def _lost_ps(self, error: OSError) -> NodeLost:
        return NodeLost(f"{self.context.spec.name} lost a ps node: {error}.")

    def _take_weights(self, vector: Any) -> None:
        parts: dict[str, list[Any]] = {}
        values = tf.split(vector, [piece.size for piece in self._dense]) if self._dense else []
        for piece, value in zip(self._dense, values, strict=True):
            parts.setdefault(piece.weight.name, []).append(value)
        for name, pieces in parts.items():
            variable = self.state[name]
            variable.value.assign(steps.unflatten(tf.concat(pieces, 0), [variable])[0])

    def _compute(self, vector: Any, *batch: Any) -> list[Any]:
        """Return the flat update, then the ids and gradient rows of each table."""
        self._take_weights(vector)
        gradients, changes, _ = self.tracker.step(batch)
        optimizer, ids = self.optimizer, {}
        for number, variable in enumerate(self.trace.with_gradients):
            gradient = gradients[number]
            if self.is_table(variable):
                distinct = optimizers.distinct_rows(gradient.indices, gradient.values)
                ids[id(variable)], gradient = distinct
            gradient = tf.convert_to_tensor(gradient)
            scale = not self._undivided and optimizer.loss_scale_factor
            gradients[number] = gradient / scale if scale else gradient
        if gradients and not self._undivided:
            gradients = keras_internals.clipped(optimizer, gradients)
        variables = [*self.trace.with_gradients, *self.trace.written]
        by_id = dict(zip(map(id, variables), [*gradients, *changes], strict=True))
        self._gradient_sender.post(by_id, 1)
        flat = []
        for piece in filter(self._goes_with_step, self._dense):
            whole = tf.reshape(by_id[id(self.state[piece.weight.name])], [-1])
            is_whole = piece.size == piece.weight.size
            flat.append(whole if is_whole else whole[piece.start : piece.stop])
        outputs = [steps.flatten(flat, self._dtype)]
        for table in self._tables:
            key = id(self.state[table.name])
            outputs += [ids[key], tf.cast(by_id[key], self._dtype)]
        return outputs

    def prepare(self) -> None:
        self._step.prepare()

    def join(self, context: JobContext, plan: TrainerSetup) -> None:
        super().join(context, plan)
        self._gradient_sender.join(context)
        self._servers, self._lost = [], None

    def connect(self, places: dict[str, NodeInfo]) -> None:
        weights = update = slice(0, 0)
        for name, shard in zip(self.plan.allocation.servers, self._shards, strict=True):
            if not shard:
                continue
            peer = peers.dial(self.context, name, places[name], self.plan.token)
            dense = [piece for piece in shard if piece.weight.role != "table"]
            tables = [piece for piece in shard if piece.weight.role == "table"]
            weights = _after(weights, dense)
            update = _after(update, filter(self._goes_with_step, dense))
            self._servers.append(_Server(peer, dense, tables, weights, update))

    def _goes_with_step(self, piece: WeightPart) -> bool:
        return not self._gradient_sender.has(self.state[piece.weight.name])

    def _send_ahead(self, variable: Any, gradient: NDArray[Any]) -> None:
        try:
            for server in self._servers:
                for number, piece in enumerate(server.dense):
                    if self.state[piece.weight.name] is variable:
                        values = gradient[piece.start : piece.stop]
                        ps_wire.send(server.peer, (ps_wire.PIECE, number, 0), values)
        except OSError as error:
            raise self._lost_ps(error) from None

    def _send_step(self, server: _Server, update: list[NDArray[Any]]) -> None:
        rows = []
        for piece in server.tables:
            place = 1 + 2 * self._tables.index(piece.weight)
            ids, values = update[place : place + 2]
            own = piece.has_rows(ids)
            rows += [ids[own] - piece.rows.start, values[own]]
        counts = np.array([len(ids) for ids in rows[::2]], np.int64)
        ps_wire.send(server.peer, (ps_wire.STEP, 0, 0), counts, update[0][server.update], *rows)

    def _exchange(self, update: list[NDArray[Any]] | None) -> None:
        """Send a step's update, if there is one, and read the newest weights."""
        if self._lost:
            raise self._lost
        try:
            for server in self._servers:
                if update is None:
                    ps_wire.send(server.peer, (ps_wire.PULL, 0, 0))
                else:
                    self._send_step(server, update)
            for server in self._servers:
                ps_wire.read_header(server.peer)
                network.read_into(server.peer, self._weights[server.weights])
        except OSError as error:
            raise self._lost_ps(error) from None

    @contextlib.contextmanager
    def newest_weights(self) -> Iterator[None]:
        self._exchange(None)
        self._take(self._weights)
        yield
        if self._lost:  # The rows that could not be fetched were zeros.
            raise self._lost

    def begin(self, round_: Round, new_epoch: bool) -> None:
        self._fresh_at = 0.0

    def advance(self, batches: Batches, most: float, time_is_up: bool) -> StepsMade:
        batches.help_others(True)
        if (batch := batches.read()) is None:
            return StepsMade(0, False)
        # After a wait for data the weights are stale, and a gradient on them would harm.
        if time.monotonic() - self._fresh_at > 0.02:
            self._exchange(None)
        whole = len(batch[0]) == self.plan.batch_size and self._compiled.due(self._made)
        update = self._compiled(self._weights, *batch) if whole else None
        update = update or self._step(self._weights, *batch)
        self._gradient_sender.wait()
        self.context.meter.enter(EXCHANGING)
        self._exchange(update)
        self.context.meter.enter(COMPUTING)
        self._fresh_at, self._made = time.monotonic(), self._made + 1
        return StepsMade(1, time_is_up)
