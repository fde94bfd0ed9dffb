"""Synchronous training: every step sums one flat vector over the workers.

The vector holds the weighted gradients, the changes to weights such as moving means, and a tail of
three numbers: the weight, the rows, and a wish to pause. A worker that is out of data adds zeros
and runs no batch, and no rows anywhere ends the epoch. So uneven data can neither hang nor feed an
empty batch to BatchNormalization.
"""

from __future__ import annotations

import queue
import socket
import struct
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dtf_lab.model import tensors
from dtf_lab.model.state import FitPlan, Opened, Patch
from dtf_lab.node import steps
from dtf_lab.node.exchange import allreduce
from dtf_lab.node.meter import COMPUTING, EXCHANGING
from dtf_lab.node.trainer import Trainer
from dtf_lab.node.work import Work
from dtf_lab.protocol import network
from dtf_lab.protocol.errors import ArgumentError, NodeLost

_WEIGHT, _ROWS, _PAUSE = -3, -2, -1


def _reduction(model: Any) -> str:
    """How the loss combines rows, which is how the workers' gradients must combine."""
    losses = [x for x in tf.nest.flatten(model.loss) if x is not None]
    kinds = {x.reduction if isinstance(x, keras.Loss) else "mean" for x in losses}
    kinds = {{"sum_over_batch_size": "mean", "none": "sum", None: "sum"}.get(k, k) for k in kinds}
    if len(kinds) > 1 or (kinds == {"sum"} and model._get_regularization_losses()):
        raise ArgumentError(
            "Sync mode cannot split a loss that mixes reductions, or a summed loss with "
            "regularizers, over workers. Use one reduction, or mode='ps'."
        )
    return str(kinds.pop()) if kinds else "mean"


def _is_counter(variable: Any) -> bool:
    return bool(variable.aggregation == "sum" or "float" not in variable.dtype)


class SyncTrainer(Trainer):
    def __init__(self, work: Work, plan: FitPlan) -> None:
        super().__init__(work, plan)
        self.tallier = steps.Tallier(self.trace)
        self._reduction = _reduction(self.model)
        shared = [*self.trace.graded, *self.trace.written]
        self._dtype = steps.wire_dtype(shared)
        self._length = sum(map(steps.size_of, shared)) + 3
        vector = tf.TensorSpec([self._length], self._dtype)
        apply = tf.function(self._apply_vector, autograph=False)

        def apply_and_compute(summed: Any, *batch: Any) -> Any:
            apply(summed)
            return self._compute_vector(*batch)

        self._apply = steps.compiled(apply, [vector])
        self._compute = steps.compiled(self._compute_vector, self.trace.specs)
        self._apply_and_compute = steps.compiled(apply_and_compute, [vector, *self.trace.specs])
        self._callers: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        listener = network.Listener(
            work.spec.host, plan.token, self._admit, work.spec.settings.ports
        )
        work.on_end(listener.close)
        self.port = listener.port

    def _compute_vector(self, *batch: Any) -> Any:
        gradients, changes = self.tallier.step(batch)
        rows = tf.cast(tf.shape(batch[0])[0], self._dtype)
        weight = rows
        weights = self.trace.weights_of(list(batch))
        if self._reduction == "mean_with_sample_weight" and weights is not None:
            weight = tf.cast(tf.reduce_sum(weights), self._dtype)
        flat = steps.flatten(gradients, self._dtype)
        pieces = [flat if self._reduction == "sum" else flat * weight]
        for variable, change in zip(self.trace.written, changes, strict=True):
            flat = steps.flatten([change], self._dtype)
            pieces.append(flat if _is_counter(variable) else flat * rows)
        return tf.concat([*pieces, tf.stack([weight, rows, tf.zeros_like(rows)])], 0)

    def _apply_vector(self, summed: Any) -> None:
        graded, written = self.trace.graded, self.trace.written
        sizes = [sum(map(steps.size_of, graded)), *map(steps.size_of, written), 3]
        flat, *changes, tail = tf.split(summed, sizes)
        for variable, change in zip(written, changes, strict=True):
            change = change if _is_counter(variable) else change / tail[_ROWS]
            variable.value.assign_add(steps.unflatten(change, [variable])[0])
        if graded:
            if self._reduction != "sum":
                flat *= tf.math.reciprocal_no_nan(tail[_WEIGHT])
            self.model.optimizer.apply(steps.unflatten(flat, graded), graded)

    def _admit(self, connection: socket.socket) -> None:
        self.work.on_end(lambda: network.hang_up(connection))
        self._callers.put(connection)

    def connect(self, opened: dict[str, Opened]) -> None:
        rank, timeout = self.work.spec.index, self.work.spec.settings.connect_timeout
        partners = allreduce.partners(rank, self.plan.workers)
        peers: dict[int, socket.socket] = {}
        try:
            for other in (other for other in partners if other < rank):
                to = opened[f"worker/{other}"]
                peer = peers[other] = network.dial(to.host, to.port, self.plan.token, timeout)
                self.work.on_end(lambda peer=peer: network.hang_up(peer))  # type: ignore[misc]
                peer.sendall(struct.pack("!i", rank))
            while len(peers) < len(partners):
                caller = self._callers.get(timeout=3 * timeout)
                peers[struct.unpack("!i", network.read(caller, 4))[0]] = caller
        except (OSError, queue.Empty):
            missing = next(other for other in partners if other not in peers)
            raise NodeLost(f"{self.work.spec.name} cannot reach worker/{missing}.") from None
        self._sum = allreduce.AllReduce(rank, self.plan.workers, peers)

    def _loop(self, deadline: float, limit: float) -> tuple[int, bool]:
        meter = self.work.meter
        summed = None
        made = 0
        while True:
            batch = self.next_batch()
            if batch is None:
                if summed is not None:
                    self._apply(summed)
                vector = np.zeros(self._length, self._dtype)
            elif summed is None:
                vector = tensors.view(self._compute(*batch))
            else:
                vector = tensors.view(self._apply_and_compute(summed, *batch))
            now = time.monotonic()
            if batch is not None:
                self.count(len(batch[0]), now)
            vector[_PAUSE] = now > deadline
            meter.enter(EXCHANGING)
            try:
                self._sum(vector)
            except OSError as error:
                raise NodeLost(f"{self.work.spec.name} lost another worker: {error}.") from None
            meter.enter(COMPUTING)
            if not vector[_ROWS]:
                return made, True
            summed, made = vector, made + 1
            if vector[_PAUSE] or made >= limit:
                self._apply(summed)
                return made, False

    def export(self) -> list[Patch]:
        changing = [*self.trace.graded, *self.trace.written, *self.model.optimizer.variables]
        ids = set(map(id, changing))
        return [Patch(i, 0, tensors.current(v)) for i, v in enumerate(self.state) if id(v) in ids]
