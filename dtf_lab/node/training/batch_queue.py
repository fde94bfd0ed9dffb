"""A worker's end of a pipeline. The driver deals it whole batches in turn with the other workers.

The worker applies the deferred maps to those. If the batches are divided, it then sends each worker
its part, and takes its own parts from all workers in turn.
"""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf

from dtf_lab.common.errors import JobCancelled, NodeLost
from dtf_lab.data.blocks import Tensors, part_of
from dtf_lab.networks.pipelines import deferred_maps
from dtf_lab.networks.state import Dealt, NodeInfo, PipelineSetup
from dtf_lab.node.job_context import JobContext
from dtf_lab.node.sockets import peers
from dtf_lab.protocol.transport import network

_MOST_DEALT, _MOST_PARTS = 512, 8
_NUMBER = struct.Struct("!q")


def _send(peer: socket.socket, number: int, part: Tensors | None) -> None:
    arrays = [
        (one.shape, one.ravel().tolist() if one.dtype == object else one.tobytes())
        for one in part or ()
    ]
    message = msgspec.msgpack.encode((number, arrays))
    peer.sendall(_NUMBER.pack(len(message)) + message)


def _read_number(peer: socket.socket) -> int:
    return _NUMBER.unpack(network.read(peer, _NUMBER.size))[0]


def _receive(peer: socket.socket, dtypes: Sequence[Any]) -> Dealt:
    number, arrays = msgspec.msgpack.decode(network.read(peer, _read_number(peer)))
    if not arrays:
        return number, None
    return number, [
        (np.array if dtype == np.object_ else np.frombuffer)(values, dtype).reshape(shape)
        for (shape, values), dtype in zip(arrays, dtypes, strict=True)
    ]


def _nbytes(batch: Tensors | None) -> int:
    return sum(array.nbytes for array in batch or ())


class BatchQueue:
    def __init__(self, context: JobContext, setup: PipelineSetup) -> None:
        self._context, self._setup = context, setup
        self.rank, self.is_divided = setup.workers.index(context.spec.name), setup.is_divided
        self.workers = len(setup.workers)
        self._changed = threading.Condition()
        self._dealt, self._dealt_bytes = deque[Dealt](), 0
        self._mapped = deque[tuple[int, Future[Tensors] | None]]()  # They come before `_dealt`.
        self._parts = deque[Dealt]()
        self._first: Tensors | None = None  # The first whole batch, until `sample` has had it.
        self._error: BaseException | None = None
        self._callers: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        self.port = peers.listen(context, setup.token, self._callers.put) if self.is_divided else 0
        self._maps, self._threads = threading.local(), itertools.count()
        self._pool = ThreadPoolExecutor(context.spec.threads, "dtf-maps")
        context.on_end(self._close)

    @property
    def held(self) -> tuple[int, int]:
        """The number of batches that wait for a step, and the bytes of all that it holds."""
        parts, mapped = list(self._parts), list(self._mapped)
        whole = (
            sum(1 for _, one in mapped if one and one.done())
            if self._setup.maps
            else len(self._dealt)
        )
        count = len(parts) if self.is_divided else whole
        return count, self._dealt_bytes + sum(_nbytes(part) for _, part in parts)

    def _close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        with self._changed:
            self._changed.notify_all()

    def _wait(self, condition: Callable[[], Any]) -> None:
        """The caller holds the lock."""
        self._changed.wait_for(lambda: condition() or self._error or self._context.ended.is_set())
        self._context.check()
        if self._error:
            raise self._error

    def _has_room(self) -> bool:
        most_bytes = self._context.spec.settings.queue_bytes / 4
        return len(self._dealt) < _MOST_DEALT and self._dealt_bytes < most_bytes

    def put(self, dealt: list[Dealt]) -> None:
        """Take the batches, and return once there is room for more."""
        with self._changed, contextlib.suppress(Exception):  # The step reports any failure.
            self._dealt += dealt
            self._dealt_bytes += sum(_nbytes(batch) for _, batch in dealt)
            self._start_maps()
            self._changed.notify_all()
            self._wait(self._has_room)

    def _pop_dealt(self) -> Dealt:
        had_room, (number, batch) = self._has_room(), self._dealt.popleft()
        self._dealt_bytes -= _nbytes(batch)
        if not had_room:
            self._changed.notify_all()
        return number, batch

    def _apply_maps(self, batch: Tensors) -> Tensors:
        if not hasattr(self._maps, "call"):  # Each thread draws from seeds of its own.
            salt = (*self._setup.salt, self.rank, next(self._threads))
            self._maps.call = deferred_maps.compiled(self._setup.maps, salt)
        return self._maps.call(batch)

    def _start_maps(self) -> None:
        while self._setup.maps and self._dealt and len(self._mapped) <= self._context.spec.threads:
            number, batch = self._pop_dealt()
            self._mapped.append(
                (number, self._pool.submit(self._apply_maps, batch) if batch else None)
            )

    def _next_whole(self) -> Dealt:
        with self._changed:
            self._wait(lambda: self._mapped or self._dealt)
            if not self._mapped:
                return self._pop_dealt()
            number, coming = self._mapped.popleft()
            self._start_maps()
        return number, coming.result() if coming else None

    def connect(self, places: dict[str, NodeInfo]) -> None:
        context, names = self._context, self._setup.workers
        takers = [peers.dial(context, name, places[name], self._setup.token) for name in names]
        try:
            for peer in takers:
                peer.sendall(_NUMBER.pack(self.rank))
            timeout = 3 * context.spec.settings.connect_timeout
            givers = sorted((self._callers.get(timeout=timeout) for _ in names), key=_read_number)
        except (OSError, queue.Empty):
            raise NodeLost(f"{context.spec.name} cannot reach the other workers.") from None
        for work in (partial(self._give_parts, takers), partial(self._take_parts, givers)):
            threading.Thread(
                target=self._guarded, args=[work], name="dtf-parts", daemon=True
            ).start()

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (OSError, JobCancelled) as error:
            self._error = self._error or NodeLost(f"A worker that makes batches is gone: {error}.")
        except BaseException as error:
            self._error = error
        self._close()

    def _give_parts(self, takers: list[socket.socket]) -> None:
        wants_first = self.rank == 0
        while True:
            number, batch = self._next_whole()
            if wants_first and batch:
                self._first, wants_first = batch, False
            for rank, peer in enumerate(takers):
                _send(peer, number, batch and part_of(batch, rank, len(takers)))

    def _take_parts(self, givers: list[socket.socket]) -> None:
        dtypes = [tf.as_dtype(one).as_numpy_dtype for one in self._setup.dtypes]
        turn = 0
        while True:
            part = _receive(givers[turn % len(givers)], dtypes)
            turn = 0 if part[1] is None else turn + 1  # Each epoch begins with the first worker.
            with self._changed:
                self._parts.append(part)
                self._changed.notify_all()
                if len(self._parts) >= _MOST_PARTS:  # To wake for each part would slow small steps.
                    self._wait(lambda: len(self._parts) <= _MOST_PARTS // 2)

    def sample(self) -> Tensors | None:
        """On the first worker, return the first of the batches that are divided, whole."""
        with self._changed:
            self._wait(lambda: self._parts)
        first, self._first = self._first, None
        return first

    def peek(self) -> Tensors | None:
        """Return the next batch, if that takes no waiting."""
        ready = self._parts if self.is_divided else () if self._setup.maps else self._dealt
        return ready[0][1] if ready else None

    def take(self) -> Dealt:
        """Return the next batch or part with its number. At an epoch's end the batch is None."""
        meter = self._context.meter
        if waits := self.peek() is None:
            meter.set_waiting(True)
        try:
            if not self.is_divided:
                return self._next_whole()
            with self._changed:
                self._wait(lambda: self._parts)
                if len(self._parts) == _MOST_PARTS // 2 + 1:
                    self._changed.notify_all()
                return self._parts.popleft()
        finally:
            if waits:
                meter.set_waiting(False)
