"""List an epoch's groups, and cut each into tickets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dtf_lab.data.feed import plan
from dtf_lab.data.feed.pipeline import Pipeline
from dtf_lab.data.feed.plan import Cut, Mark, Position, Ticket
from dtf_lab.data.feed.tasks import BlockInfo

Dealt = list[tuple[int, Ticket]]  # Each ticket with the number of the worker that gets it.


@dataclass(frozen=True)
class Step:
    """A group that is still to be fed: one stripe of the set of partitions number `mixed`."""

    epoch: int
    number: int
    indices: list[int]
    mixed: int
    stripe: int
    stripes: int
    marks: list[Mark]
    slots: int


class TicketCutter:
    def __init__(self, pipeline: Pipeline, slots: int, start: Position) -> None:
        self._pipeline, self._slots, self._start = pipeline, slots, start
        self._arrays: dict[int, tuple[plan.Numbers, ...]] = {}
        self._epoch = -1

    def steps(self, epoch: int) -> list[Step]:
        begun = self._start.begun() if epoch == self._start.epoch else {}
        stripes = self._start.marks[0].stripes if begun else self._pipeline.stripes(epoch)
        sets, steps = self._pipeline.plan(epoch, stripes), []
        # Stripes lie within slots, so they cover a set only if all are cut for as many.
        slots = {number % len(sets): marks[0].slots for number, marks in begun.items()}
        for number in range(len(sets) * stripes):
            if not plan.is_finished(marks := begun.get(number, [])):
                stripe, mixed = divmod(number, len(sets))
                own = slots.get(mixed, self._slots)
                steps.append(Step(epoch, number, sets[mixed], mixed, stripe, stripes, marks, own))
        return steps

    def _arrays_of(
        self, step: Step, blocks: dict[int, tuple[str, BlockInfo]]
    ) -> tuple[plan.Numbers, ...]:
        """The stripes of a set share them, and so a message holds them only once."""
        if step.epoch != self._epoch:
            self._epoch, self._arrays = step.epoch, {}
            self._offsets = self._pipeline.stripe_offsets(step.epoch, step.stripes)
        if step.mixed not in self._arrays:
            infos = [blocks[index][1] for index in step.indices]
            facts = step.indices, [info.rows for info in infos], [info.nbytes for info in infos]
            arrays = (np.array(numbers, np.int64) for numbers in facts)
            self._arrays[step.mixed] = (*arrays, self._offsets[step.indices])
        return self._arrays[step.mixed]

    def tickets(self, step: Step, blocks: dict[int, tuple[str, BlockInfo]]) -> Dealt:
        pipeline, shuffle = self._pipeline, self._pipeline.options.shuffle
        # Groups in order are alike in every epoch, and so can their whole cut be.
        first = step.mixed + (0 if pipeline.fixed_shares and not shuffle else step.epoch)
        fixed = pipeline.fixed_shares and (shuffle or pipeline.striped)
        keys = {index: key for index in step.indices if (key := blocks[index][0])}
        partitions, rows, nbytes, offsets = self._arrays_of(step, blocks)
        cut = Cut(
            partitions, rows, step.slots, first, fixed, keys, step.stripes, step.stripe, offsets
        )
        sizes = np.rint(np.diff(cut.ranges()).sum(axis=(1, 2)) * pipeline.split.read_share)
        row_bytes = float(nbytes.sum() / max(rows.sum(), 1))
        tickets = []
        for slot, size in enumerate(sizes):
            seed = pipeline.mix_seed(step.epoch, step.number, slot)
            tickets.append(Ticket(step.epoch, step.number, slot, cut, int(size), row_bytes, seed))
        return plan.remainder(tickets, step.marks, self._slots)
