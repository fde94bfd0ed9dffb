"""Sum a vector over all workers, in place, so that each ends with the very same bits.

Workers pair up along the bits of their rank, which takes log2(n) exchanges. Small vectors are
swapped whole; large ones are halved at each exchange and gathered back, so that a worker sends at
most twice the vector however many workers there are. Neighbours in rank meet first, and so with the
most bytes. If they are on one host, they swap through shared memory.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import socket
import ssl
import sys
import time
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.node.sockets import mailboxes
from dtf_lab.protocol.transport import network

_HALVING_BYTES = 512 * 1024
_AWAKE_SECONDS = 0.001


def _core(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def partners(rank: int, size: int) -> list[int]:
    """The ranks that `rank` talks to. Those past the last power of two go through one partner."""
    core = _core(size)
    if rank >= core:
        return [rank - core]
    paired = [rank ^ (1 << bit) for bit in range(core.bit_length() - 1)]
    return paired + ([rank + core] if rank + core < size else [])


def _linger(peer: socket.socket) -> None:
    """Stay awake a moment for the answer: waking a core takes as long as a small model's step."""
    poller, deadline = select.poll(), time.perf_counter() + _AWAKE_SECONDS
    poller.register(peer, select.POLLIN)
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()


def _swap_encrypted(peer: ssl.SSLSocket, out: memoryview, into: memoryview) -> None:
    """TLS has no flag for a call that does not wait, so the socket itself must not block."""
    poller, awake_until = select.poll(), time.perf_counter() + _AWAKE_SECONDS
    peer.setblocking(False)
    try:
        while out or into:
            before = len(out) + len(into)
            with contextlib.suppress(ssl.SSLWantWriteError, ssl.SSLWantReadError):
                while out:
                    out = out[peer.send(out) :]
            with contextlib.suppress(ssl.SSLWantWriteError, ssl.SSLWantReadError):
                while into:
                    if not (count := peer.recv_into(into)):
                        raise ConnectionResetError("the peer closed the connection")
                    into = into[count:]
            if len(out) + len(into) == before:
                poller.register(
                    peer, (select.POLLIN if into else 0) | (select.POLLOUT if out else 0)
                )
                while not poller.poll(0 if time.perf_counter() < awake_until else None):
                    os.sched_yield()
    finally:
        peer.setblocking(True)


def _swap(peer: socket.socket, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
    """Send and receive at once: if both sides only sent, full buffers would deadlock them."""
    out, into = ours.view(np.uint8).data, theirs.view(np.uint8).data
    if isinstance(peer, ssl.SSLSocket):
        return _swap_encrypted(peer, out, into)
    # macOS ignores MSG_DONTWAIT when sending, so there the socket itself must not block.
    if sys.platform != "linux":
        peer.setblocking(False)
    try:
        poller = None
        while True:
            with contextlib.suppress(BlockingIOError):
                out = out[peer.send(out, socket.MSG_DONTWAIT) :]
            if not out or not into:
                break
            if poller is None:
                poller = select.poll()
                poller.register(peer, select.POLLIN | select.POLLOUT)
            if poller.poll()[0][1] & ~select.POLLOUT:
                if not (count := peer.recv_into(into)):
                    raise ConnectionResetError("the peer closed the connection")
                into = into[count:]
    finally:
        if sys.platform != "linux":
            peer.setblocking(True)
    if out:
        peer.sendall(out)
    if into:
        _linger(peer)
    network.read_into(peer, into)


def _trade(peer: socket.socket, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Swap arrays whose lengths differ between the two sides."""
    lengths = np.empty(len(arrays), np.int64)
    _swap(peer, np.array([len(array) for array in arrays], np.int64), lengths)
    shapes = [(length, *a.shape[1:]) for length, a in zip(lengths.tolist(), arrays, strict=True)]
    sizes = [math.prod(shape) * a.itemsize for shape, a in zip(shapes, arrays, strict=True)]
    theirs = np.empty(sum(sizes), np.uint8)
    _swap(peer, np.concatenate([a.reshape(-1).view(np.uint8) for a in arrays]), theirs)
    pieces = np.split(theirs, np.cumsum(sizes[:-1], dtype=int))
    return [p.view(a.dtype).reshape(s) for p, a, s in zip(pieces, arrays, shapes, strict=True)]


def _joined(first: list[NDArray[Any]], second: list[NDArray[Any]]) -> list[NDArray[Any]]:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)]


def _meet(peer: socket.socket) -> None:
    """A byte each way orders the nodes' use of shared memory, and shows if the peer is gone."""
    peer.sendall(b".")
    _linger(peer)
    if not peer.recv(1):
        raise ConnectionResetError("the peer closed the connection")


class AllReduce:
    """`near` are the ranks that have this host's address."""

    def __init__(
        self, rank: int, size: int, peers: dict[int, socket.socket], near: Collection[int] = ()
    ) -> None:
        self._rank, self._size, self._peers = rank, size, peers
        self._core = _core(size)
        self._bits = [1 << bit for bit in range(self._core.bit_length() - 1)]
        self._scratch: NDArray[Any] = np.empty(0)
        self._shared = {
            other: mailboxes.agreed(peers[other], partial(_meet, peers[other]))
            for other in (rank ^ bit for bit in self._bits)
            if other in near and rank < self._core
        }

    def __call__(self, vector: NDArray[Any]) -> None:
        if self._size == 1:
            return
        if self._rank >= self._core:
            partner = self._peers[self._rank - self._core]
            partner.sendall(vector.data)
            return network.read_into(partner, vector)
        if len(self._scratch) < len(vector) or self._scratch.dtype != vector.dtype:
            self._scratch = np.empty_like(vector)
        extra = self._peers.get(self._rank + self._core)
        if extra:
            network.read_into(extra, self._scratch[: len(vector)])
            vector += self._scratch[: len(vector)]
        self._reduce(vector, self._bits)
        if extra:
            extra.sendall(vector.data)

    def gather(self, arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Each array followed by its counterparts, in an order that all workers agree on."""
        nothing = [array[:0] for array in arrays]
        if self._rank >= self._core:
            _trade(partner := self._peers[self._rank - self._core], arrays)
            return _trade(partner, nothing)
        if extra := self._peers.get(self._rank + self._core):
            arrays = _joined(arrays, _trade(extra, nothing))
        for bit in self._bits:
            theirs = _trade(self._peers[self._rank ^ bit], arrays)
            arrays = _joined(theirs, arrays) if self._rank & bit else _joined(arrays, theirs)
        if extra:
            _trade(extra, arrays)
        return arrays

    def _swap_with(self, other: int, given: NDArray[Any], taken: NDArray[Any], adds: bool) -> None:
        if shared := self._shared.get(other):
            shared.swap(given, taken, adds)
        elif adds:
            _swap(self._peers[other], given, self._scratch[: len(taken)])
            taken += self._scratch[: len(taken)]
        else:
            _swap(self._peers[other], given, taken)

    def _reduce(self, vector: NDArray[Any], bits: list[int]) -> None:
        if not bits:
            return
        other = self._rank ^ bits[0]
        if vector.nbytes < _HALVING_BYTES:
            self._swap_with(other, vector, vector, adds=True)
            return self._reduce(vector, bits[1:])
        halves = vector[: len(vector) // 2], vector[len(vector) // 2 :]
        kept, given = reversed(halves) if self._rank & bits[0] else halves
        self._swap_with(other, given, kept, adds=True)
        self._reduce(kept, bits[1:])
        self._swap_with(other, kept, given, adds=False)
