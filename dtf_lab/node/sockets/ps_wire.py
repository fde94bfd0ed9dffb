"""Messages between workers and ps nodes: a small header, then raw arrays. Nothing is pickled."""

from __future__ import annotations

import socket
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.common.process import memory
from dtf_lab.protocol.transport import network

# A PIECE is a part of the next UPDATE, sent ahead after its number. It gets no answer.
PULL, UPDATE, ROWS, PIECE = range(4)

_JOIN_BYTES = 256 * 1024


def send(peer: socket.socket, header: Sequence[int], arrays: Sequence[NDArray[Any]]) -> None:
    pieces = [np.ascontiguousarray(array).data for array in arrays if array.size]
    head = struct.pack(f"<{len(header)}q", *header)
    if sum(piece.nbytes for piece in pieces) < _JOIN_BYTES:
        return peer.sendall(b"".join([head, *pieces]))
    peer.sendall(head)
    for piece in pieces:
        peer.sendall(piece)


def numbers(peer: socket.socket, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}q", network.read(peer, 8 * count))


def array(peer: socket.socket, shape: int | tuple[int, ...], dtype: str) -> NDArray[Any]:
    result = np.empty(shape, dtype)
    network.read_into(peer, result)
    return result


class Update:
    """One worker's flat update as a ps node receives it, in pieces of these sizes."""

    def __init__(self, sizes: Sequence[int], dtype: str) -> None:
        self._ends = np.cumsum([0, *sizes]).tolist()
        self._vector = memory.empty((self._ends[-1],), dtype)
        self._ahead: list[int] = []

    def read_piece(self, peer: socket.socket) -> None:
        (number,) = numbers(peer, 1)
        network.read_into(peer, self._vector[self._ends[number] : self._ends[number + 1]])
        self._ahead.append(number)

    def read_rest(self, peer: socket.socket) -> NDArray[Any]:
        whole, start = self._vector, 0
        for number in sorted(self._ahead):
            network.read_into(peer, whole[start : self._ends[number]])
            start = self._ends[number + 1]
        network.read_into(peer, whole[start:])
        # TensorFlow may keep what it is given without a copy.
        self._vector, self._ahead = memory.empty(whole.shape, whole.dtype), []
        return whole
