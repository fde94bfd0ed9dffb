"""Cut groups into tickets, and remember which partitions the nodes keep."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dtf_lab.data.feed import plan
from dtf_lab.data.feed.cache import Allowance
from dtf_lab.data.feed.pipeline import Group, Pipeline
from dtf_lab.data.feed.plan import Mark, Part, Position, Share, Ticket
from dtf_lab.data.feed.tasks import BlockInfo


@dataclass
class PendingGroup:
    """A group on its way. Dask is `computing` those of its partitions that no node keeps."""

    epoch: int
    number: int
    indices: list[int]
    computing: Group | None


class TicketCutter:
    """Nodes keep their shares within the `allowance`. Each must then read its own tickets alone."""

    def __init__(
        self, pipeline: Pipeline, slots: int, start: Position, allowance: Allowance | None
    ) -> None:
        if not pipeline.fixed_shares or pipeline.options.transform:
            allowance = None
        self._pipeline, self._slots, self._allowance = pipeline, slots, allowance
        self._first_epoch, self._begun = start.epoch, start.begun()
        self._kept: dict[int, BlockInfo] = {}
        self._spans: dict[tuple[int, int], tuple[int, int]] = {}
        self._full = allowance is None

    def would_repeat(self, indices: Sequence[int], running: Iterable[object]) -> bool:
        """Whether some of these partitions are on their way to be kept."""
        groups = [item.computing for item in running if isinstance(item, PendingGroup)]
        coming = {index for group in groups if group for index in group.indices}
        return not self._full and not coming.isdisjoint(indices)

    def start(self, epoch: int, number: int, indices: list[int]) -> PendingGroup:
        missing = [index for index in indices if index not in self._kept]
        on_dask = self._allowance is None
        group = self._pipeline.start(epoch, number, missing, on_dask) if missing else None
        return PendingGroup(epoch, number, indices, group)

    def _keep(self, index: int, info: BlockInfo) -> None:
        if self._allowance and index not in self._kept:
            # Every node keeps the odd rows.
            rows = info.rows + info.rows % self._slots * (self._slots - 1)
            if self._allowance.take(info.nbytes * rows // max(info.rows, 1)):
                self._kept[index] = info
            else:
                self._full = True

    def tickets(self, pending: PendingGroup, epochs: int) -> list[tuple[int, Ticket]]:
        """Wait for the group. Its blocks live only while `pending` is held, so publish first."""
        marks = self._begun.get(pending.number, []) if pending.epoch == self._first_epoch else []
        blocks = {
            index: ("", self._kept[index]) for index in pending.indices if index in self._kept
        }
        if pending.computing:
            group, infos = self._pipeline.finish(pending.computing)
            pending.computing = group
            for index, key, info in zip(group.indices, group.keys, infos, strict=True):
                blocks[index] = key, info
                if not marks and pending.epoch + 1 < epochs:
                    self._keep(index, info)
        # Nodes keep nothing of a group that was begun, so the next epoch needs it once more.
        if not marks or self._allowance is None:
            self._pipeline.drop_stock(pending.epoch, pending.indices)
        return self._cut(pending, [blocks[index] for index in pending.indices], marks)

    def _cut(
        self, pending: PendingGroup, blocks: list[tuple[str, BlockInfo]], marks: list[Mark]
    ) -> list[tuple[int, Ticket]]:
        slots = marks[0].slots if marks else self._slots
        fixed, shuffle = self._pipeline.fixed_shares, self._pipeline.options.shuffle
        # Groups in order are alike in every epoch, and so can their whole cut be.
        alike = fixed and not shuffle
        first = pending.number if alike else pending.epoch + pending.number
        cuts = plan.split([info.rows for _, info in blocks], slots, first, fixed and shuffle)
        tickets = []
        for slot, ranges in enumerate(cuts):
            parts, nbytes = [], 0
            for index, (key, info), (start, stop) in zip(
                pending.indices, blocks, ranges, strict=True
            ):
                share = None
                if index in self._kept and alike:
                    # A partition before it that is not kept may change its length, and so the cut.
                    start, stop = self._spans.setdefault((index, slot), (start, stop))
                    share = Share(index, start, stop)
                elif index in self._kept:
                    share = Share(index, *plan.span(info.rows, slots, slot))
                if stop > start or (key and share and info.rows):
                    parts.append(Part(key, start, stop, share))
                    nbytes += info.nbytes * (stop - start) // info.rows
            seed = self._pipeline.mix_seed(pending.epoch, pending.number, slot)
            place = pending.epoch, pending.number, slot, slots
            tickets.append(Ticket(*place, tuple(parts), nbytes, seed=seed))
        return plan.remainder(tickets, marks, self._slots)
