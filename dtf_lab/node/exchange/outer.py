"""The arithmetic of local mode: how many steps to make alone, and the step after each merge.

An average of the workers' changes moves no further than one worker did, though it has seen more
rows. Momentum on that average wins the distance back, as in BMUF (Chen and Huo, 2016).
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

MOMENTUM = 0.5
_MERGES_PER_EPOCH = 16
_USUAL_STEPS, _MOST_STEPS = 64, 512
_STEPS_PER_EXCHANGE = 25  # An exchange may take one twenty-fifth of the time of its steps.


def local_steps(epoch_steps: int, step_seconds: float = 0.0, exchange_seconds: float = 0.0) -> int:
    """Enough to make the exchange a small share, unless an epoch would then have few merges."""
    wanted = _STEPS_PER_EXCHANGE * exchange_seconds / step_seconds if step_seconds else 0
    usual = _USUAL_STEPS if step_seconds * _USUAL_STEPS < 1 else 1 / step_seconds
    return max(round(min(max(wanted, usual), _MOST_STEPS, epoch_steps // _MERGES_PER_EPOCH)), 1)


class Outer:
    """Nesterov momentum. What is kept and scored is the plain average; steps start ahead of it."""

    def __init__(self) -> None:
        self._velocity: NDArray[Any] | None = None

    def reset(self) -> None:
        self._velocity = None

    def ahead(self, weights: NDArray[Any]) -> NDArray[Any]:
        return weights if self._velocity is None else weights + MOMENTUM * self._velocity

    def note(self, change: NDArray[Any]) -> None:
        """`change` is the workers' average move from the place that `ahead` gave."""
        # Where the workers turned back, the last push went too far, and is not repeated.
        if self._velocity is None or np.dot(self._velocity, change) < 0:
            self._velocity = change.copy()
        else:
            self._velocity = change + MOMENTUM * self._velocity
