"""What a suite is: one round measures each contender once, and comparisons pair them up."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from benchmarks.workloads import Measured

Round = Iterator[tuple[str, Measured]]


@dataclass(frozen=True)
class Comparison:
    """With several baselines, the fastest counts. A label is shown up to any "|"."""

    title: str
    ours: str
    baselines: tuple[str, ...] = ()
    unit: str = "k rows/s"


@dataclass(frozen=True)
class Suite:
    one_round: Callable[[], Round]
    comparisons: list[Comparison]
