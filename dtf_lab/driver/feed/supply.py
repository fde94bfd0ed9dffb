"""Have Dask compute the partitions that no store holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dtf_lab.common.logs import warn
from dtf_lab.data.feed.pipeline import Group, Pipeline
from dtf_lab.data.feed.tasks import BlockInfo

_PROGRESS_STEPS = 20
_FULL = (
    "There is no more room for rows in the Dask workers' local directories, so the rest is read "
    "from the source whenever it is needed. Free some space there, or choose another with "
    "Dask's --local-directory."
)


@dataclass
class Pending:
    """Partitions on their way. The blocks that Dask is `computing` live while this is held."""

    epoch: int
    indices: list[int]
    computing: list[Group] = field(default_factory=list)


class Supply:
    """Gets partitions to the stores of the `homes` if the pipeline keeps them, and else to Dask."""

    def __init__(self, pipeline: Pipeline, homes: Sequence[str]) -> None:
        self._pipeline, self._homes = pipeline, homes

    def is_stored(self, indices: Sequence[int]) -> bool:
        return (kept := self._pipeline.kept) is not None and all(map(kept.has, indices))

    def start(self, epoch: int, indices: list[int]) -> Pending:
        pipeline, kept = self._pipeline, self._pipeline.kept
        if kept is None:
            return Pending(epoch, indices, [pipeline.draw(epoch, indices)])
        groups = []
        with kept.lock:
            missing = [index for index in indices if not kept.has(index)]
            new = [index for index in missing if index not in kept.coming]
            for first in range(0, len(new), pipeline.group_size):
                some = new[first : first + pipeline.group_size]
                groups.append(pipeline.start(epoch, some, () if kept.full else self._homes))
                kept.coming |= dict.fromkeys(() if kept.full else some, groups[-1])
            groups += [kept.coming[index] for index in missing if index in kept.coming]
        return Pending(epoch, indices, list(dict.fromkeys(groups)))

    def _store(self, group: Group) -> None:
        kept, infos = self._pipeline.kept, self._pipeline.finish(group)[1]
        assert kept
        with kept.lock:
            for index, info in zip(group.indices, infos, strict=True):
                if kept.coming.get(index) is group:
                    del kept.coming[index]
                    if info.stored:
                        kept.infos[index] = info
                        kept.lost.pop(index, None)
                    elif not kept.full:
                        kept.full = True
                        warn(_FULL)
            if len(kept.infos) == self._pipeline.source.partitions:
                self._pipeline.source.forget()

    def wait(self, pending: Pending) -> dict[int, tuple[str, BlockInfo]]:
        """Each partition's key on Dask, which is empty if it is stored, and what it is like."""
        pipeline, found = self._pipeline, dict[int, tuple[str, BlockInfo]]()
        for place, group in enumerate(pending.computing):
            if group.homes:
                self._store(group)
            else:
                group, infos = pipeline.finish(group)
                pending.computing[place] = group
                found |= dict(zip(group.indices, zip(group.keys, infos, strict=True), strict=True))
        if kept := pipeline.kept:
            with kept.lock:
                found = {i: ("", kept.infos[i]) for i in pending.indices if kept.has(i)} | found
        if refused := [index for index in pending.indices if index not in found]:
            found |= self.wait(again := self.start(pending.epoch, refused))
            pending.computing += again.computing
        return found

    def store(self, indices: list[int]) -> Iterator[int]:
        """Store these partitions while there is room. Yields how many are done."""
        # A group may be all of the data, and nothing would then show how far this has come.
        enough = max(2 * self._pipeline.survey.threads, len(indices) // _PROGRESS_STEPS)
        size, running = min(self._pipeline.group_size, enough), list[Pending]()
        starts = list(range(0, len(indices), size))
        for done in list(starts):
            if not self._pipeline.kept or self._pipeline.kept.full:
                return
            yield done
            while starts and len(running) < self._pipeline.lookahead:
                running.append(self.start(0, indices[(first := starts.pop(0)) : first + size]))
            for group in running.pop(0).computing:
                if group.homes:
                    self._store(group)
