"""Sum a vector over all workers, in place, so that each ends with the very same bits.

Workers pair up along the bits of their rank, which takes log2(n) exchanges. Small vectors are
swapped whole; large ones are halved at each exchange and gathered back, so that a worker sends at
most twice the vector however many workers there are.
"""

from __future__ import annotations

import contextlib
import select
import socket
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.protocol import network

_HALVING_BYTES = 512 * 1024


def _core(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def partners(rank: int, size: int) -> list[int]:
    """The ranks that `rank` talks to. Those past the last power of two go through one partner."""
    core = _core(size)
    if rank >= core:
        return [rank - core]
    paired = [rank ^ (1 << bit) for bit in range(core.bit_length() - 1)]
    return paired + ([rank + core] if rank + core < size else [])


def _swap(peer: socket.socket, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
    """Send and receive at once: if both sides only sent, full buffers would deadlock them."""
    out, into = ours.view(np.uint8).data, theirs.view(np.uint8).data
    poller = None
    while True:
        with contextlib.suppress(BlockingIOError):
            out = out[peer.send(out, socket.MSG_DONTWAIT) :]
        if not out:
            return network.read_into(peer, into)
        if not into:
            return peer.sendall(out)
        if poller is None:
            poller = select.poll()
            poller.register(peer, select.POLLIN | select.POLLOUT)
        if poller.poll()[0][1] & ~select.POLLOUT:
            if not (count := peer.recv_into(into)):
                raise ConnectionResetError("the peer closed the connection")
            into = into[count:]


class AllReduce:
    def __init__(self, rank: int, size: int, peers: dict[int, socket.socket]) -> None:
        self._rank, self._size, self._peers = rank, size, peers
        self._core = _core(size)
        self._bits = [1 << bit for bit in range(self._core.bit_length() - 1)]
        self._scratch: NDArray[Any] = np.empty(0)

    def __call__(self, vector: NDArray[Any]) -> None:
        if self._size == 1:
            return
        if self._rank >= self._core:
            partner = self._peers[self._rank - self._core]
            partner.sendall(vector.data)
            return network.read_into(partner, vector)
        if self._scratch.shape != vector.shape:
            self._scratch = np.empty_like(vector)
        extra = self._peers.get(self._rank + self._core)
        if extra:
            network.read_into(extra, self._scratch)
            vector += self._scratch
        self._reduce(vector, self._bits)
        if extra:
            extra.sendall(vector.data)

    def _reduce(self, vector: NDArray[Any], bits: list[int]) -> None:
        if not bits:
            return
        peer = self._peers[self._rank ^ bits[0]]
        if vector.nbytes < _HALVING_BYTES:
            _swap(peer, vector, self._scratch[: len(vector)])
            vector += self._scratch[: len(vector)]
            return self._reduce(vector, bits[1:])
        halves = vector[: len(vector) // 2], vector[len(vector) // 2 :]
        kept, given = reversed(halves) if self._rank & bits[0] else halves
        _swap(peer, given, self._scratch[: len(kept)])
        kept += self._scratch[: len(kept)]
        self._reduce(kept, bits[1:])
        _swap(peer, kept, given)
