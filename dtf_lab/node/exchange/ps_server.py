"""A ps node's part in `fit`: hold some weights and apply each worker's update under a lock."""

from __future__ import annotations

import copy
import re
import socket
import threading
from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dtf_lab.model import tensors
from dtf_lab.model.blueprint import tolerant
from dtf_lab.model.sharding import Piece, ShardPlan, Weight
from dtf_lab.model.state import Opened, Patch
from dtf_lab.node import steps
from dtf_lab.node.exchange import ps_wire
from dtf_lab.node.exchange.forecast import Forecast
from dtf_lab.node.work import Work
from dtf_lab.protocol import network
from dtf_lab.protocol.errors import NodeError

_MARK = re.compile(r"__state(\d+)__")


def _variable(weight: Weight, shape: tuple[int, ...]) -> Any:
    name = f"{weight.path.replace('/', '_')}__state{weight.index}__"
    variable = keras.Variable("zeros", shape, weight.dtype, name=name)
    variable.constraint = weight.constraint
    return variable


def _slots(optimizer: Any) -> list[tuple[int | None, int]]:
    """For each optimizer variable: the weight that it shadows, if any, and which such one it is."""
    seen: Counter[int | None] = Counter()
    slots = []
    for variable in optimizer.variables:
        mark = _MARK.search(variable.name)
        owner = int(mark[1]) if mark else None
        slots.append((owner, seen[owner]))
        seen[owner] += 1
    return slots


def updates_rows_alone(optimizer: Any) -> bool:
    """Whether an update leaves untouched rows as they are, so that they need not be visited."""
    plain_sgd = type(optimizer) is keras.optimizers.SGD and not optimizer.momentum
    extras = optimizer.weight_decay or optimizer.use_ema or optimizer.gradient_accumulation_steps
    return (plain_sgd or type(optimizer) is keras.optimizers.Adagrad) and not extras


class ParameterServer:
    def __init__(self, work: Work, plan: ShardPlan) -> None:
        self._work, self._plan = work, plan
        pieces = plan.shards[work.spec.index]
        self._dense = [piece for piece in pieces if piece.weight.role != "table"]
        self._tables = [piece for piece in pieces if piece.weight.role == "table"]
        self._variables = {p.weight.index: _variable(p.weight, p.shape) for p in pieces}
        optimized = [piece for piece in pieces if piece.weight.role != "written"]
        self._optimizer = self._new_optimizer([(p.weight, self._of(p)) for p in optimized])
        self._map_state(pieces)
        self._lock = threading.Lock()
        # Where updates leave the other rows alone: which rows have changed since the last export.
        self._touched = {
            piece.weight.index: np.zeros(piece.shape[0], bool)
            for piece in self._tables
            if updates_rows_alone(self._optimizer)
        }
        self._size = sum(piece.size for piece in self._dense)
        specs = [tf.TensorSpec([self._size], plan.dtype)]
        for piece in self._tables:
            specs += [
                tf.TensorSpec([None], tf.int64),
                tf.TensorSpec([None, piece.shape[1]], plan.dtype),
            ]
        self._update = steps.compiled(self._apply, specs)
        self._pull = steps.compiled(self._flat, [])
        self._latest, self._updates = tensors.view(self._pull()), 0
        self._forecast = Forecast(self._optimizer, self._dense)
        self._gather = [
            steps.compiled(
                lambda ids, p=piece: tf.cast(tf.gather(self._of(p).value, ids), plan.dtype),
                [tf.TensorSpec([None], tf.int64)],
            )
            for piece in self._tables
        ]
        listener = network.Listener(
            work.spec.host, plan.token, self._serve, work.spec.settings.ports
        )
        work.on_end(listener.close)
        self._port = listener.port

    def opened(self) -> Opened:
        return Opened(self._work.spec.host, self._port)

    def _of(self, piece: Piece) -> Any:
        return self._variables[piece.weight.index]

    def _new_optimizer(self, variables: list[tuple[Weight, Any]]) -> Any:
        objects = {name: tolerant(thing) for name, thing in self._plan.objects.items()}
        config = copy.deepcopy(self._plan.optimizer_config)
        optimizer = keras.saving.deserialize_keras_object(config, objects)
        # The workers clip and unscale: only they see whole gradients.
        optimizer.clipnorm = optimizer.global_clipnorm = optimizer.clipvalue = None
        optimizer.loss_scale_factor = None
        if undecayed := [variable for weight, variable in variables if not weight.decays]:
            optimizer.exclude_from_weight_decay(undecayed)
        optimizer.build([variable for _, variable in variables])
        return optimizer

    def _map_state(self, pieces: list[Piece]) -> None:
        """Find each variable here in the whole model's state: state index → (variable, start)."""
        # An optimizer over tiny stand-ins for all weights has the whole model's slots, in order.
        stand_ins = [(w, _variable(w, (1,) * len(w.shape))) for w in self._plan.optimized]
        first = self._plan.first_optimizer_index
        places = {slot: first + n for n, slot in enumerate(_slots(self._new_optimizer(stand_ins)))}
        starts = {piece.weight.index: piece.start for piece in pieces}
        self._state = {index: (v, starts[index]) for index, v in self._variables.items()}
        self._owners: dict[int, int | None] = {index: index for index in self._variables}
        for slot, variable in zip(_slots(self._optimizer), self._optimizer.variables, strict=True):
            if slot in places:
                self._state[places[slot]] = (variable, 0 if slot[0] is None else starts[slot[0]])
                self._owners[places[slot]] = slot[0]

    def load(self, patches: list[Patch]) -> None:
        for patch in patches:
            if patch.index in self._state:
                variable, start = self._state[patch.index]
                values = patch.values.reshape(-1)[start : start + steps.size_of(variable)]
                variable.assign(values.reshape(variable.shape))
        self._latest = tensors.view(self._pull())

    def export(self) -> list[Patch]:
        """All that may have changed since the last export."""
        # Step counts and the learning rate are alike on every ps node that optimises anything.
        optimises = len(self._optimizer._trainable_variables) > 0
        changed = {index: np.flatnonzero(mask) for index, mask in self._touched.items()}
        patches = []
        for index, (variable, start) in self._state.items():
            owner = self._owners[index]
            if owner is not None and (rows := changed.get(owner)) is not None:
                values = tensors.view(variable.value.sparse_read(rows))
                patches.append(Patch(index, start, values, rows))
            elif owner is not None or optimises:
                patches.append(Patch(index, start, tensors.current(variable)))
        for mask in self._touched.values():
            mask[:] = False
        return patches

    def _flat(self) -> Any:
        return steps.flatten([self._of(piece).value for piece in self._dense], self._plan.dtype)

    def _apply(self, vector: Any, *rows: Any) -> Any:
        optimizer = self._optimizer
        variables = [self._of(piece) for piece in self._dense]
        updates = []
        for piece, value in zip(self._dense, steps.unflatten(vector, variables), strict=True):
            if piece.weight.role == "written":
                self._of(piece).value.assign_add(value)
            else:
                updates.append((value, self._of(piece)))
        for piece, ids, values in zip(self._tables, rows[::2], rows[1::2], strict=True):
            table = self._of(piece)
            values = tf.cast(values, table.dtype)
            if not updates_rows_alone(optimizer):
                updates.append((tf.scatter_nd(ids[:, None], values, table.shape), table))
                continue
            if isinstance(optimizer, keras.optimizers.Adagrad):
                squares = optimizer._accumulators[optimizer._get_variable_index(table)].value
                squares.scatter_add(tf.IndexedSlices(tf.square(values), ids))
                values /= tf.sqrt(tf.gather(squares, ids) + optimizer.epsilon)
            rate = tf.cast(optimizer.learning_rate, table.dtype)
            table.value.scatter_sub(tf.IndexedSlices(values * rate, ids))
        if updates:
            optimizer.apply_gradients(updates)
        else:
            optimizer._iterations.assign_add(1)
        return self._flat()

    def _serve(self, peer: socket.socket) -> None:
        self._work.on_end(lambda: network.hang_up(peer))
        try:
            seen = 0
            while True:
                seen = self._answer(peer, seen)
        except OSError:
            pass
        except Exception as error:
            failure = NodeError(f"{self._work.spec.name} could not apply an update: {error}")
            self._work.ask("fail", self._work.job, failure)

    def _answer(self, peer: socket.socket, seen: int) -> int:
        """`seen` counts the updates in the worker's copy of the weights. Return the new count."""
        dtype = self._plan.dtype
        request, *counts = ps_wire.numbers(peer, 1 + len(self._tables))
        if request == ps_wire.ROWS:
            table = int(np.argmax(counts))
            ids = ps_wire.array(peer, counts[table], "int64")
            with self._lock:
                answer = tensors.view(self._gather[table](ids))
        elif request == ps_wire.UPDATE:
            arrays = [ps_wire.array(peer, self._size, dtype)]
            for piece, count in zip(self._tables, counts, strict=True):
                arrays.append(ps_wire.array(peer, count, "int64"))
                if self._touched:
                    self._touched[piece.weight.index][arrays[-1]] = True
                arrays.append(ps_wire.array(peer, (count, piece.shape[1]), dtype))
            with self._lock:
                before = self._latest
                after = self._latest = tensors.view(self._update(*arrays))
                self._forecast.note(self._updates - seen)
                seen = self._updates = self._updates + 1
            answer = self._forecast.ahead(before, after)
        else:
            with self._lock:
                answer, seen = self._latest, self._updates
        # The header makes even an empty answer tell the worker that its update is in.
        ps_wire.send(peer, [request], [answer])
        return seen
