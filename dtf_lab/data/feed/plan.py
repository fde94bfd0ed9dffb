"""Which rows go to which worker in which order, and how far an epoch has come.

An epoch is a sequence of groups of partitions. Each group is cut into one slot per worker, so
every worker gets an equal share of every partition. All of it follows from the seed, which is
what lets a job resume from a few numbers.

With fixed shares, a slot gets the same rows of a partition in every epoch, but for a few odd ones.
A node can then keep its share, and no rows travel after the first epoch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

MIN_GROUP = 4
MAX_GROUP = 64
_IN_ORDER_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Share:
    """The rows of a partition that a node keeps: all that its slot can ever get."""

    partition: int
    start: int
    stop: int


@dataclass(frozen=True)
class Part:
    """A range of rows in the block that Dask holds under `key`.

    With a `share`, the node fetches that and keeps it. With no key, it has the share already.
    """

    key: str
    start: int
    stop: int
    share: Share | None = None


@dataclass(frozen=True)
class Ticket:
    """One slot of one group, or its rows from `skip` to `stop`. No slots marks an epoch's end."""

    epoch: int
    group: int = 0
    slot: int = 0
    slots: int = 0
    parts: tuple[Part, ...] = ()
    nbytes: int = 0
    skip: int = 0
    seed: tuple[int, ...] | None = None
    stop: int | None = None

    @property
    def rows(self) -> int:
        return (self.stop or sum(part.stop - part.start for part in self.parts)) - self.skip

    @property
    def wanted(self) -> list[Part]:
        """What must be fetched from Dask."""
        spans = ((part.key, part.share or part) for part in self.parts if part.key)
        return [Part(key, span.start, span.stop) for key, span in spans]

    @property
    def ends_epoch(self) -> bool:
        return not self.slots


@dataclass(frozen=True)
class Mark:
    """The rows of a slot from `start` to `used` have been used. `whole` says that none follow."""

    group: int
    slot: int
    slots: int
    used: int
    whole: bool
    start: int = 0


@dataclass(frozen=True)
class Position:
    """The rows behind a model's weights: all before `epoch`, and the marked ones within it."""

    epoch: int = 0
    marks: tuple[Mark, ...] = ()

    def advanced(self, marks: Iterable[Mark]) -> Position:
        joined: list[Mark] = []
        for mark in sorted({*self.marks, *marks}, key=lambda m: (m.group, m.slot, m.start)):
            last = joined[-1] if joined else None
            if (
                last
                and (last.group, last.slot) == (mark.group, mark.slot)
                and mark.start <= last.used
            ):
                joined[-1] = replace(
                    last, used=max(last.used, mark.used), whole=last.whole or mark.whole
                )
            else:
                joined.append(mark)
        return Position(self.epoch, tuple(joined))

    @property
    def rows(self) -> int:
        return sum(mark.used - mark.start for mark in self.marks)

    def begun(self) -> dict[int, list[Mark]]:
        """The marks of each group that has been touched."""
        groups: dict[int, list[Mark]] = {}
        for mark in self.marks:
            groups.setdefault(mark.group, []).append(mark)
        return groups

    def to_json(self) -> dict[str, Any]:
        marks = [[m.group, m.slot, m.slots, m.used, m.whole, m.start] for m in self.marks]
        return {"epoch": self.epoch, "marks": marks}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Position:
        return cls(stored["epoch"]).advanced(Mark(*mark) for mark in stored["marks"])


def is_finished(marks: Sequence[Mark]) -> bool:
    return bool(marks) and sum(m.whole and not m.start for m in marks) == marks[0].slots


def remainder(
    slots: Sequence[Ticket], marks: Sequence[Mark], workers: int
) -> list[tuple[int, Ticket]]:
    """What is left of a group's slots, each ticket with the worker that gets it.

    A group that was begun keeps its old slots, since the marks count rows within those. If they no
    longer match the workers, what is left is divided evenly, so that no worker is idle.
    """
    left = []
    for slot in slots:
        own, start = [mark for mark in marks if mark.slot == slot.slot], 0
        for mark in own:
            if mark.start > start:
                left.append(replace(slot, skip=start, stop=mark.start))
            start = mark.used
        if start < slot.rows or not own:  # Even an empty slot must get its mark.
            left.append(replace(slot, skip=start))
    if len(slots) == workers and not any(mark.start for mark in marks):
        return [(ticket.slot, ticket) for ticket in left]
    total, dealt, done = sum(ticket.rows for ticket in left), [], 0
    for ticket in left:
        dealt += [] if ticket.rows else [(0, ticket)]
        for worker in range(workers):
            first, last = (total * n // workers - done for n in (worker, worker + 1))
            if max(first, 0) < min(last, ticket.rows):
                stop = ticket.skip + last if last < ticket.rows else ticket.stop
                dealt.append((worker, replace(ticket, skip=ticket.skip + max(first, 0), stop=stop)))
        done += ticket.rows
    return dealt


def group_size(partition_bytes: float, target_bytes: float, shuffle: bool) -> int:
    """How many partitions to hand out at a time.

    Rows in order need no mixing, but a group costs a ticket per worker. So their groups grow with
    the queues, and thus with the workers, which keeps the scheduler's work per partition flat.
    """
    least, counted = (MIN_GROUP, 1) if shuffle else (1, _IN_ORDER_BYTES)
    return int(min(max(target_bytes // max(partition_bytes, counted), least), MAX_GROUP))


def probed(partitions: int) -> list[int]:
    """The partitions that are read before all others, to learn what the data is like."""
    return sorted({0, partitions // 2})


def groups(
    partitions: int, size: int, seed: Sequence[int] | None, first: Sequence[int] = ()
) -> list[list[int]]:
    """Split the partitions into groups of at most `size`.

    With a seed, each group draws one partition from every stretch of the data, so that it holds
    all labels even when the data is sorted by label. The first group then draws those in `first`.
    """
    if seed is None:
        return [list(range(i, min(i + size, partitions))) for i in range(0, partitions, size)]
    count = math.ceil(partitions / size)
    random = np.random.default_rng(seed)
    result: list[list[int]] = [[] for _ in range(count)]
    for start in range(0, partitions, count):
        stretch = range(start, min(start + count, partitions))
        drawn = random.permutation(count)
        for place in (partition - start for partition in first if partition in stretch):
            drawn[drawn == 0], drawn[place] = drawn[place], 0
        for partition, group in zip(stretch, drawn, strict=False):
            result[group].append(partition)
    return result


def split(rows: Sequence[int], slots: int, first: int, fixed: bool) -> list[list[tuple[int, int]]]:
    """For each slot, its range in each block. Odd rows are dealt in turn, from slot `first` on.

    The ranges lie in the order of the slots if they are `fixed`, and otherwise in that of the turn.
    """
    ranges: list[list[tuple[int, int]]] = [[] for _ in range(slots)]
    for count in rows:
        each, odd = divmod(count, slots)
        start = 0
        for place in range(slots):
            slot = place if fixed else (first + place) % slots
            stop = start + each + ((slot - first) % slots < odd)
            ranges[slot].append((start, stop))
            start = stop
        first += odd
    return ranges


def span(rows: int, slots: int, slot: int) -> tuple[int, int]:
    """The rows that cover the slot's fixed range, wherever the odd ones fall."""
    each, odd = divmod(rows, slots)
    return slot * each, (slot + 1) * each + odd
