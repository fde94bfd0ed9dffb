"""Asynchronous training: a step sends each ps node its gradients and gets its weights back."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.model import sharding, tensors, tracing
from dtf_lab.model.blueprint import custom_objects
from dtf_lab.model.sharding import Piece, ShardPlan, Weight
from dtf_lab.model.state import FitPlan, Opened
from dtf_lab.node import steps
from dtf_lab.node.exchange import ps_wire
from dtf_lab.node.meter import COMPUTING, EXCHANGING
from dtf_lab.node.trainer import Trainer
from dtf_lab.node.work import Work
from dtf_lab.protocol import network
from dtf_lab.protocol.errors import ArgumentError, NodeLost

# These update each number by itself, so a weight can be cut anywhere.
_ELEMENTWISE = [
    "SGD",
    "Adam",
    "AdamW",
    "RMSprop",
    "Adagrad",
    "Adadelta",
    "Adamax",
    "Nadam",
    "Ftrl",
    "Lion",
]


class PsTrainer(Trainer):
    def __init__(self, work: Work, plan: FitPlan) -> None:
        super().__init__(work, plan)
        trace, optimizer = self.trace, self.model.optimizer
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            raise ArgumentError("Dynamic loss scaling needs mode='sync'.")
        if both := [v for v in trace.written if any(v is graded for graded in trace.graded)]:
            raise ArgumentError(
                f"The model both trains and overwrites {both[0].path}, which needs mode='sync'."
            )
        self._embeddings = self._sparse_embeddings()
        self._dtype = steps.wire_dtype([*trace.graded, *trace.written])
        weights = [self._describe(v) for v in (*trace.graded, *trace.written)]
        self._shards = sharding.spread(weights, plan.servers)
        self._dense = [p for shard in self._shards for p in shard if p.weight.role != "table"]
        self._tables = [weight for weight in weights if weight.role == "table"]
        self._weights: NDArray[Any] = np.empty(sum(p.size for p in self._dense), self._dtype)
        self._peers: list[tuple[socket.socket, slice, list[Piece]]] = []
        self._lost: NodeLost | None = None
        for weight in self._tables:
            layer = self._embeddings[id(self.state[weight.index])]
            vars(layer)["call"] = self._fetching_rows(layer, weight)
        if self._tables:
            self.trace = tracing.Trace(self.model, plan.encoding, True, plan.class_weight)
            self.trace.written = trace.written  # Fetching rows is not a change to share.
        self.tallier = steps.Tallier(self.trace)
        vector = tf.TensorSpec(self._weights.shape, self._dtype)
        self._take = steps.compiled(self._take_weights, [vector])
        self._step = steps.compiled(self._compute, [vector, *trace.specs])

    def _sparse_embeddings(self) -> dict[int, Any]:
        """The Embedding layers whose gradient touches only the rows looked up, by their table."""
        pairs = zip(self.trace.graded, self.trace.sparse, strict=True)
        sparse = {id(v) for v, is_sparse in pairs if is_sparse and v.constraint is None}
        return {
            id(layer._embeddings): layer
            for layer in self.model._flatten_layers()
            if type(layer).call is keras.layers.Embedding.call and id(layer._embeddings) in sparse
        }

    def _describe(self, variable: Any) -> Weight:
        optimizer = self.model.optimizer
        graded = any(variable is other for other in self.trace.graded)
        elementwise = any(type(optimizer) is getattr(keras.optimizers, n) for n in _ELEMENTWISE)
        table = id(variable) in self._embeddings
        return Weight(
            index=next(i for i, other in enumerate(self.state) if other is variable),
            path=variable.path,
            shape=tuple(variable.shape),
            dtype=variable.dtype,
            role="table" if table else "dense" if graded else "written",
            divisible=not graded or (elementwise and variable.constraint is None),
            decays=not graded or bool(optimizer._use_weight_decay(variable)),
            constraint=variable.constraint if graded else None,
        )

    def shard_plan(self) -> ShardPlan:
        optimizer = self.model.optimizer
        return ShardPlan(
            shards=self._shards,
            optimizer_config=keras.saving.serialize_keras_object(optimizer),
            objects={keras.saving.get_registered_name(o): o for o in custom_objects(optimizer)},
            optimized=[self._describe(variable) for variable in optimizer._trainable_variables],
            first_optimizer_index=len(self.model.weights),
            dtype=self._dtype,
            token=self.plan.token,
        )

    def _fetching_rows(self, layer: Any, table: Weight) -> Callable[[Any], Any]:
        variable = self.state[table.index].value

        def fetch_then_call(inputs: Any) -> Any:
            wanted = tf.cast(inputs, tf.int64)
            wanted += table.shape[0] * tf.cast(wanted < 0, tf.int64)
            # Ids out of range are wrapped here, and left for the gather to refuse.
            ids = tf.unique(tf.reshape(wanted, [-1]) % table.shape[0]).y
            rows = tf.numpy_function(lambda ids: self._rows_of(table, ids), [ids], self._dtype)
            variable.scatter_update(tf.IndexedSlices(tf.cast(rows, variable.dtype), ids))
            # The layer's own call reads the whole variable, which after a scatter means a copy.
            return tf.cast(variable.sparse_read(wanted), layer.compute_dtype)

        return fetch_then_call

    def _rows_of(self, table: Weight, ids: NDArray[np.int64]) -> NDArray[Any]:
        rows = np.zeros((len(ids), table.shape[1]), self._dtype)
        asked = []
        try:
            for peer, _, pieces in self._peers:
                for piece in (piece for piece in pieces if piece.weight is table):
                    own = (ids >= piece.rows.start) & (ids < piece.rows.stop)
                    if count := int(own.sum()):
                        counts = [count * (other is piece) for other in pieces]
                        ps_wire.send(peer, [ps_wire.ROWS, *counts], [ids[own] - piece.rows.start])
                        asked.append((peer, own, count))
            for peer, own, count in asked:
                ps_wire.numbers(peer, 1)
                rows[own] = ps_wire.array(peer, (count, table.shape[1]), self._dtype)
        except OSError as error:
            # Raised here, it would come out of the graph looking like the user's own error.
            self._lost = self._lost_ps(error)
        return rows

    def _lost_ps(self, error: OSError) -> NodeLost:
        return NodeLost(f"{self.work.spec.name} lost a ps node: {error}.")

    def _take_weights(self, vector: Any) -> None:
        parts: dict[int, list[Any]] = {}
        values = tf.split(vector, [piece.size for piece in self._dense]) if self._dense else []
        for piece, value in zip(self._dense, values, strict=True):
            parts.setdefault(piece.weight.index, []).append(value)
        for index, pieces in parts.items():
            variable = self.state[index]
            variable.value.assign(steps.unflatten(tf.concat(pieces, 0), [variable])[0])

    def _compute(self, vector: Any, *batch: Any) -> list[Any]:
        """Return the flat update, then the ids and gradient rows of each table."""
        self._take_weights(vector)
        gradients, changes = self.tallier.step(batch)
        optimizer, ids = self.model.optimizer, {}
        for number, variable in enumerate(self.trace.graded):
            gradient = gradients[number]
            if id(variable) in self._embeddings:
                ids[id(variable)], places = tf.unique(tf.cast(gradient.indices, tf.int64))
                count = tf.size(ids[id(variable)])
                gradient = tf.math.unsorted_segment_sum(gradient.values, places, count)
            gradient = tf.convert_to_tensor(gradient)
            scale = optimizer.loss_scale_factor
            gradients[number] = gradient / scale if scale else gradient
        variables = [*self.trace.graded, *self.trace.written]
        updates = [*(optimizer._clip_gradients(gradients) if gradients else []), *changes]
        by_id = dict(zip(map(id, variables), updates, strict=True))
        flat = []
        for piece in self._dense:
            whole = tf.reshape(by_id[id(self.state[piece.weight.index])], [-1])
            flat.append(
                whole if piece.size == piece.weight.size else whole[piece.start : piece.stop]
            )
        outputs = [steps.flatten(flat, self._dtype)]
        for table in self._tables:
            key = id(self.state[table.index])
            outputs += [ids[key], tf.cast(by_id[key], self._dtype)]
        return outputs

    def connect(self, opened: dict[str, Opened]) -> None:
        start, timeout = 0, self.work.spec.settings.connect_timeout
        for number, shard in enumerate(self._shards):
            if not shard:
                continue
            to = opened[f"ps/{number}"]
            try:
                peer = network.dial(to.host, to.port, self.plan.token, timeout)
            except OSError as error:
                raise NodeLost(
                    f"{self.work.spec.name} cannot reach ps/{number}: {error}."
                ) from None
            self.work.on_end(lambda peer=peer: network.hang_up(peer))  # type: ignore[misc]
            stop = start + sum(piece.size for piece in shard if piece.weight.role != "table")
            tables = [piece for piece in shard if piece.weight.role == "table"]
            self._peers.append((peer, slice(start, stop), tables))
            start = stop

    def _exchange(self, update: list[NDArray[Any]] | None) -> None:
        """Send an update, or with None just ask; then read the newest weights."""
        if self._lost:
            raise self._lost
        try:
            for peer, own, pieces in self._peers:
                if update is None:
                    ps_wire.send(peer, [ps_wire.PULL] + [0] * len(pieces), [])
                    continue
                header, arrays = [ps_wire.UPDATE], [update[0][own]]
                for piece in pieces:
                    place = 1 + 2 * self._tables.index(piece.weight)
                    ids, values = update[place : place + 2]
                    mine = (ids >= piece.rows.start) & (ids < piece.rows.stop)
                    arrays += [ids[mine] - piece.rows.start, values[mine]]
                    header.append(len(arrays[-1]))
                ps_wire.send(peer, header, arrays)
            for peer, own, _ in self._peers:
                ps_wire.numbers(peer, 1)
                network.read_into(peer, self._weights[own])
        except OSError as error:
            raise self._lost_ps(error) from None

    def refresh(self) -> None:
        self._exchange(None)
        self._take(self._weights)

    def _loop(self, deadline: float, limit: float) -> tuple[int, bool]:
        meter = self.work.meter
        made, fresh_at = 0, 0.0
        while batch := self.next_batch():
            # After a wait for data the weights are stale, and a gradient on them would harm.
            if time.monotonic() - fresh_at > 0.02:
                self._exchange(None)
            update = list(map(tensors.view, self._step(self._weights, *batch)))
            meter.enter(EXCHANGING)
            self._exchange(update)
            meter.enter(COMPUTING)
            made, fresh_at = made + 1, time.monotonic()
            self.count(len(batch[0]), fresh_at)
            if fresh_at > deadline or made >= limit:
                return made, False
        return made, True
