"""A running average of the weights over the epochs, which predicts better than the last ones do.

Training goes on from the last weights. It is their average that is validated and may be kept.
"""

from __future__ import annotations

from dataclasses import replace

from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.model.training.state import Values


def blended(kept: Checkpoint, weights: int, share: float) -> Values:
    """The state's first so many arrays make up `share` of the new average."""
    latest = kept.state[:weights]
    pairs = enumerate(zip(kept.average or latest, latest, strict=True))
    return [
        new if number in kept.frozen else (old + share * (new - old)).astype(new.dtype)
        for number, (old, new) in pairs
    ]


def judged(kept: Checkpoint) -> Values:
    """The state that the last epoch's scores belong to. Within an epoch it is the latest."""
    average = [] if kept.position.marks else kept.average
    return average + kept.state[len(average) :]


def at_best(kept: Checkpoint) -> Checkpoint:
    return replace(kept, state=kept.best, average=kept.best[: len(kept.average)])
