"""The arithmetic of local mode: how many steps to make alone, and the step after each merge.

An average of the workers' changes moves no further than one worker did, though it has seen more
rows. Momentum on that average wins the distance back, as in BMUF (Chen and Huo, 2016). It also
adds noise, so the last steps of an epoch go without, and the weights settle before they are scored.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

MOMENTUM = 0.5
PUSHED_SHARE = 0.75
_MERGES_PER_EPOCH = 16
_SLOWER, _NOTICED_SECONDS = 1.7, 0.02
_USUAL_STEPS, _MOST_STEPS = 64, 512
_STEPS_PER_EXCHANGE = 25  # An exchange may take one twenty-fifth of the time of its steps.


def local_steps(epoch_steps: int, step_seconds: float = 0.0, exchange_seconds: float = 0.0) -> int:
    """Enough to make the exchange a small share, unless an epoch would then have few merges."""
    wanted = _STEPS_PER_EXCHANGE * exchange_seconds / step_seconds if step_seconds else 0
    usual = _USUAL_STEPS if step_seconds * _USUAL_STEPS < 1 else 1 / step_seconds
    return max(round(min(max(wanted, usual), _MOST_STEPS, epoch_steps // _MERGES_PER_EPOCH)), 1)


def paced(steps: int, step_seconds: NDArray[Any]) -> NDArray[np.int64]:
    """Each worker's steps before the next merge. A clear straggler makes as many as it can."""
    usual = np.sort(step_seconds)[(len(step_seconds) - 1) // 2]
    slow = (step_seconds > _SLOWER * usual) & ((step_seconds - usual) * steps > _NOTICED_SECONDS)
    if not (usual and slow.any()):
        return np.full(len(step_seconds), steps)
    speeds = usual / np.where(slow, step_seconds, usual)
    return np.rint(speeds * max(steps, min(1 / speeds.min(), _MOST_STEPS))).clip(1).astype(np.int64)


class Outer:
    """Nesterov momentum. What is kept and scored is the plain average; steps start ahead of it."""

    def __init__(self, epoch_steps: int) -> None:
        self._velocity: NDArray[Any] | None = None
        self.epoch_steps, self._steps = epoch_steps, 0

    def begin_epoch(self) -> None:
        self.epoch_steps = max(self.epoch_steps, self._steps)  # The first was an estimate.
        self._velocity, self._steps = None, 0

    def ahead(self, weights: NDArray[Any]) -> NDArray[Any]:
        return weights if self._velocity is None else weights + MOMENTUM * self._velocity

    def note(self, change: NDArray[Any], steps: int) -> None:
        """`change` is the workers' average move from the place that `ahead` gave."""
        self._steps += steps
        if self._steps >= PUSHED_SHARE * self.epoch_steps:
            self._velocity = None
        # Where the workers turned back, the last push went too far, and is not repeated.
        elif self._velocity is None or np.dot(self._velocity, change) < 0:
            self._velocity = change.copy()
        else:
            self._velocity = change + MOMENTUM * self._velocity
