"""When a fit gives up, and how soon it keeps its state after a loss."""

from __future__ import annotations

from dtf_lab.protocol.errors import NodeLost, NodeRetired

_FIRST_ROUND_SECONDS = 1.0


class Budget:
    """Allows `most` losses in a row. Training that is kept fills it up again."""

    def __init__(self, most: int, interval: float) -> None:
        self._most, self._interval = most, interval
        self.losses = 0
        self.round_seconds = interval

    def spend(self, loss: NodeLost) -> bool:
        """Return whether the fit may go on."""
        self.losses += not isinstance(loss, NodeRetired)
        # Where losses come quickly, a round of the usual length might never be completed.
        self.round_seconds = min(_FIRST_ROUND_SECONDS, self._interval)
        return self.losses <= self._most

    @property
    def pause(self) -> float:
        """Seconds to wait before the next attempt, so that one outage cannot use up all."""
        return 2.0 * max(self.losses - 1, 0)

    def progressed(self) -> None:
        self.losses = 0
        self.round_seconds = min(2 * self.round_seconds, self._interval)
