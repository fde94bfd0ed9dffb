"""Every move that a cluster or a node can make.

Each table gives, for an event, the states in which it counts and the state that it leads to. In any
other state the event is late or repeated, and changes nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, Literal, TypeVar

from dtf_lab.protocol.status import ClusterState, NodeState

S = TypeVar("S")
E = TypeVar("E")

ClusterEvent = Literal["start", "ready", "repair", "restart", "stop", "stopped", "failed"]
NodeEvent = Literal["ready", "failed_to_start", "silent", "heard", "lose", "relaunch", "stop"]

CLUSTER: Mapping[ClusterEvent, tuple[set[ClusterState], ClusterState]] = {
    "start": ({"stopped", "failed"}, "starting"),
    "ready": ({"starting", "recovering"}, "running"),
    "repair": ({"running"}, "recovering"),
    "restart": ({"running"}, "starting"),
    "stop": ({"starting", "running", "recovering"}, "stopping"),
    "stopped": ({"stopping", "failed"}, "stopped"),
    "failed": ({"stopping"}, "failed"),
}
NODE: Mapping[NodeEvent, tuple[set[NodeState], NodeState]] = {
    "ready": ({"starting", "lost"}, "running"),
    "failed_to_start": ({"starting"}, "lost"),
    "silent": ({"running"}, "unresponsive"),
    "heard": ({"unresponsive"}, "running"),
    "lose": ({"running", "unresponsive"}, "lost"),
    "relaunch": ({"running", "unresponsive"}, "starting"),
    "stop": ({"starting", "running", "unresponsive", "lost"}, "stopped"),
}


class Machine(Generic[E, S]):
    """A state that only the events of its table can change."""

    def __init__(self, table: Mapping[E, tuple[set[S], S]], state: S) -> None:
        self._table, self._state = table, state

    @property
    def state(self) -> S:
        return self._state

    def can(self, event: E) -> bool:
        return self._state in self._table[event][0]

    def move(self, event: E) -> bool:
        """Return whether the event counted."""
        if counts := self.can(event):
            self._state = self._table[event][1]
        return counts
