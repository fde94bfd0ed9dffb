"""Memory that two nodes of one host share, so that their vectors need not pass through a socket."""

from __future__ import annotations

import mmap
import os
import secrets
import socket
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.store.pieces import File, identity_of
from dtf_lab.protocol.transport import network

_SLOT_BYTES = 512 * 1024  # A piece is still in the cache when the other node reads it.
_ADDRESS = struct.Struct("!4Q16s")


class Mailboxes:
    """Each node writes its own file and reads the other's. `meet` returns once both have called it.

    A file has two slots, which are used in turn. So a node that writes one has heard from the other
    since that last read it.
    """

    def __init__(self, ours: mmap.mmap, theirs: mmap.mmap, meet: Callable[[], None]) -> None:
        self._ours = np.frombuffer(ours, np.uint8).reshape(2, -1)
        self._theirs = np.frombuffer(theirs, np.uint8).reshape(2, -1)
        self._meet, self._slot = meet, 0

    def swap(self, given: NDArray[Any], taken: NDArray[Any], adds: bool) -> None:
        """Put what the other node gives in `taken`, or add it to that. The two may be one array."""
        step = _SLOT_BYTES // given.itemsize
        for start in range(0, max(len(given), len(taken)), step):
            self._slot ^= 1
            out, into = given[start : start + step], taken[start : start + step]
            self._ours[self._slot].view(out.dtype)[: len(out)] = out
            self._meet()
            arrived = self._theirs[self._slot].view(into.dtype)[: len(into)]
            if adds:
                into += arrived
            else:
                into[:] = arrived


def agreed(peer: socket.socket, meet: Callable[[], None]) -> Mailboxes | None:
    """Both nodes call this. It gives both None unless each can open the other's file."""
    if not hasattr(os, "memfd_create"):
        return None
    descriptor = os.memfd_create("dtf-sums")
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, 2 * _SLOT_BYTES)
        ours, sign = mmap.mmap(descriptor, 0), secrets.token_bytes(16)
        ours.write(sign)
        peer.sendall(_ADDRESS.pack(os.getpid(), descriptor, *identity_of(descriptor), sign))
        pid, number, device, inode, sign = _ADDRESS.unpack(network.read(peer, _ADDRESS.size))
        theirs = File("", pid, number, (device, inode), False).mapped()
        found = theirs is not None and theirs[: len(sign)] == sign
        peer.sendall(bytes([found]))
        both = network.read(peer, 1)[0] and found
    finally:
        os.close(descriptor)
    return Mailboxes(ours, theirs, meet) if theirs and both else None
