"""What a suite is: one round measures each contender once, and comparisons pair them up."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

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


def apart(function: Callable[..., Measured], *arguments: Any, **process: Any) -> Measured:
    """Call a function in a process of its own."""
    call = f"print(*vars({function.__name__}(*{arguments!r})).values())"
    command = [
        sys.executable,
        "-c",
        f"from {function.__module__} import {function.__name__}; {call}",
    ]
    words = subprocess.check_output(command, text=True, **process).splitlines()[-1].split()
    return Measured(
        float(words[0]), *(None if word == "None" else float(word) for word in words[1:])
    )
