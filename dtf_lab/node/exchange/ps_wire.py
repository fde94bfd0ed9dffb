"""Messages between workers and ps nodes: a small header, then raw arrays. Nothing is pickled."""

from __future__ import annotations

import socket
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.protocol import network

PULL, UPDATE, ROWS = range(3)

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
