"""Read a pipeline in the driver, and deal its batches to the workers in turn.

A batch is kept until the weights that it went into are. After a loss or a change of size, the kept
ones are dealt again, so the user's object is read just once and never learns of either.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Collection

from dtf_lab.common.errors import JobCancelled
from dtf_lab.data.blocks import Tensors
from dtf_lab.networks.pipelines.base import BatchStream
from dtf_lab.networks.state import Dealt

_AHEAD, _AHEAD_BYTES = 256, 8 * 2**20  # What is read before a worker asks for it.
_POLL_SECONDS = 0.05


def _nbytes(batch: Tensors | None) -> int:
    texts = (one for one in batch or () if one.dtype == object)
    return sum(one.nbytes for one in batch or ()) + sum(sum(map(len, one.flat)) for one in texts)


class Dealer:
    """It outlasts a job's attempts. One thread reads, and others take for the workers."""

    def __init__(self, stream: BatchStream) -> None:
        self.stream, self._changed = stream, threading.Condition()
        self._kept: dict[int, Tensors] = {}  # By their numbers in the epoch.
        self._hands: list[deque[tuple[Dealt, int]]] = []  # By worker: what is not yet sent.
        self._is_divided, self._turn, self._hungry = False, 0, 0
        self._unsent = self._unsent_bytes = 0
        self._largest_bytes = 0  # Of any batch so far.
        self.is_within_epoch = self._has_ended = self._is_closed = False
        self._error: BaseException | None = None

    def begin(self, prepare: Callable[[], None], steps_per_execution: int, is_paced: bool) -> None:
        """Begin to read an epoch, after `prepare`. If it `is_paced`, only as far as is allowed."""
        with self._changed:
            self.is_within_epoch, self._has_ended = True, False
            self._read_count, self._announced, self._used = 0, -1, 0
            self._allowed: float = 0 if is_paced else math.inf
            self._looked = -1  # Up to this count of batches, it may look whether a step follows.
            self._turn = 0
        work = self._read, "dtf-pipeline", (prepare, steps_per_execution)
        threading.Thread(None, *work, daemon=True).start()

    def _wait(self, condition: Callable[[], object], stop: threading.Event | None = None) -> None:
        """The caller holds the lock."""
        while not condition():
            if self._is_closed or (stop and stop.is_set()):
                raise JobCancelled("The job was cancelled.")
            self._changed.wait(_POLL_SECONDS if stop else None)

    def _may_go_on(self) -> bool:
        is_wanted = self._hungry or (self._unsent < _AHEAD and self._unsent_bytes < _AHEAD_BYTES)
        is_allowed = self._read_count < self._allowed or self._read_count <= self._looked
        return bool(is_wanted and is_allowed and not self._is_closed)

    def _read(self, prepare: Callable[[], None], steps_per_execution: int) -> None:
        try:
            prepare()
            for batch in self.stream.epoch(steps_per_execution):
                with self._changed:
                    if batch is None:
                        self._announce()
                    elif not batch[0].ndim or len(batch[0]):
                        self._kept[self._read_count] = batch
                        self._deal(self._read_count, batch)
                        self._read_count += 1
                        self._wait(self._may_go_on)
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._deal_end()

    def _announce(self) -> None:
        self._announced = self._read_count
        if self._read_count >= self._allowed:
            self._changed.notify_all()
            self._wait(lambda: self._read_count < self._allowed)

    def _deal(self, number: int, batch: Tensors | None) -> None:
        if self._hands:
            hand, nbytes = self._hands[self._turn % len(self._hands)], _nbytes(batch)
            hand.append(((number, batch), nbytes))
            self._largest_bytes = max(self._largest_bytes, nbytes)
            self._turn, self._unsent = self._turn + 1, self._unsent + 1
            self._unsent_bytes += nbytes
            if len(hand) == 1:
                self._changed.notify_all()

    def _deal_end(self) -> None:
        """Workers that divide their batches all hear of the end from the one whose turn it is."""
        for _ in self._hands[: 1 if self._is_divided else None]:
            self._deal(-1, None)
        self._changed.notify_all()

    def seat(self, workers: int, is_divided: bool, repeats_end: bool) -> None:
        """Deal to so many new workers from now on, beginning with the batches that are kept."""
        with self._changed:
            self._hands, self._is_divided = [deque() for _ in range(workers)], is_divided
            self._turn = self._unsent = self._unsent_bytes = 0
            for number, batch in self._kept.items():
                self._deal(number, batch)
            if (self.is_within_epoch or repeats_end) and self._has_ended:
                self._deal_end()

    def taker(self, rank: int) -> Callable[[threading.Event], list[Dealt]]:
        """Return a function that waits for the next batches of a worker that is seated now."""
        hand = self._hands[rank]

        def take(stop: threading.Event) -> list[Dealt]:
            taken, total = list[Dealt](), 0
            with self._changed:
                self._hungry += 1
                self._changed.notify_all()
                try:
                    self._wait(lambda: hand, stop)
                finally:
                    self._hungry -= 1
                while hand and total < _AHEAD_BYTES and len(taken) < _AHEAD:
                    dealt, nbytes = hand.popleft()
                    taken.append(dealt)
                    total += nbytes
                if any(hand is seated for seated in self._hands):
                    self._unsent -= len(taken)
                    self._unsent_bytes -= total
                self._changed.notify_all()
            return taken

        return take

    def largest_bytes(self, stop: threading.Event) -> int:
        """Return the size of the largest batch so far, once there has been one."""
        with self._changed:
            self._wait(lambda: self._largest_bytes or self._has_ended, stop)
            return max(self._largest_bytes, 1)

    def has_step(self, stop: threading.Event) -> bool:
        """Return whether Keras would begin another step in this epoch. No batch is read for it."""
        with self._changed:
            self._looked = max(self._looked, self._used)
            self._changed.notify_all()
            self._wait(lambda: self._kept or self._announced >= self._used or self._has_ended, stop)
            return bool(self._kept) or self._announced >= self._used

    def allow(self, batches: int) -> None:
        """Let so many batches be read beyond those that are used."""
        with self._changed:
            self._allowed = max(self._allowed, self._used + batches)
            self._changed.notify_all()

    def release(self, numbers: Collection[int], has_ended: bool) -> None:
        """Forget batches whose result is kept. At the end, raise what has cut the epoch short."""
        with self._changed:
            self._used += sum(self._kept.pop(number, None) is not None for number in numbers)
            self.is_within_epoch = not has_ended
        if has_ended and self._error:
            raise self._error

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._kept.clear()
            self._hands = []
            self._changed.notify_all()
        self.stream.close()
