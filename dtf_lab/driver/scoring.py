"""One pass of scoring, for `evaluate` and for a fit's validation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.driver.inputs.base import Feed
from dtf_lab.networks.state import Patch, Scored, Tally
from dtf_lab.networks.training.messages import Score

Perform = Callable[[Sequence[str], Score], list[Scored]]


class BatchWatcher(Protocol):
    """Callbacks that want to hear of each batch."""

    def begin_test_batch(self, number: int) -> None: ...

    def end_test_batch(self, number: int, tally: Tally) -> bool:
        """Return whether the scoring is to stop."""


@dataclass
class ScoringPass:
    """What has been scored so far. After a loss, only a dataset's pass goes on from there."""

    steps_per_execution: int = 1
    tally: Tally = Tally()  # noqa: RUF009 (it is frozen)
    steps: int = 0
    has_ended: bool = False
    changes: Sequence[Patch] = ()  # What a lone worker's steps have written to the model.

    def run(
        self,
        feed: Feed,
        number: int,
        encoding: Encoding,
        workers: list[str],
        perform: Perform,
        watcher: BatchWatcher | None = None,
    ) -> None:
        """Score the feed's pass of this `number`."""
        if self.has_ended:
            return
        if not feed.is_dealt:
            self.tally, self.steps = Tally(), 0
        feed.begin(number, self.steps_per_execution, is_paced=watcher is not None)
        busy = list(workers)

        def score(names: list[str], steps: int | None) -> list[Scored]:
            asked = Score(feed.name, encoding, self.tally, names[0], steps)
            found = perform(names, asked)
            busy[:] = [n for n in busy if n not in names or not found[names.index(n)].has_ended]
            feed.commit([one.progress for one in found], has_ended=not busy)
            self.tally = sum((one.tally for one in found), Tally())
            self.changes = found[0].changes
            return found

        kept = self._watch(feed, workers, score, watcher) if watcher else None
        while busy:
            score(list(busy), feed.most_steps(0))
        self.tally, self.has_ended = kept or self.tally, True

    def _watch(self, feed: Feed, workers: list[str], score: Any, watcher: BatchWatcher) -> Tally:
        """Have the workers score one batch each, in turn. Return the last tally."""
        turns, most = deque(workers), self.steps_per_execution
        while feed.has_step([]):
            if feed.is_dealt:
                watcher.begin_test_batch(self.steps)
                feed.allow(most)
            made = 0
            while turns and made < most:
                (found,) = score([name := turns.popleft()], 1)
                if found.steps:
                    turns.append(name)
                    if not (made or feed.is_dealt):  # Only now is it sure that there was a batch.
                        watcher.begin_test_batch(self.steps)
                    made += 1
                elif feed.is_dealt:
                    break
            if not made:
                break
            self.steps += most  # As in Keras, a short execution is numbered as a whole one.
            if watcher.end_test_batch(self.steps - 1, self.tally):
                break
        feed.allow(2**62)
        return self.tally
