"""Choose a fit's mode and its number of workers. Nothing is timed, so a seeded fit repeats."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dtf_lab.common.errors import ArgumentError
from dtf_lab.models.base import DataFacts, Pace
from dtf_lab.networks.state import StepFacts
from dtf_lab.plan.options import FitOptions

_FEW_ROWS, _FEW_BYTES = 12_000, 2**24
_CPU_RATE, _GPU_RATE = 2e10, 5e12  # Multiplications in a second.
_SUM_SECONDS, _SUM_BYTES_PER_SECOND = 3e-4, 1.5e9  # Each of a sum's exchanges, and its speed.
_LEAST_GAIN = 0.9  # More workers must cut a step's time to this share.
_LEAST_LOCAL_SECONDS = 2e-3  # Averaging changes what is learnt, which a lighter step is not worth.
_LEAST_NORMALIZED_ROWS = 32
_MOST_WORKERS = 1024
_USUAL_ROWS = 32  # For a dataset that does not show the size of its batches.


@dataclass(frozen=True)
class Choice:
    mode: str
    most_workers: int | None  # None stands for all.
    reason: str = ""  # Why, and what would use more workers.
    warns: bool = False  # Whether the result departs from what the call asks for, or from Keras's.


def _step_seconds(step: StepFacts, rows: int, workers: int) -> float:
    computing = (
        math.ceil(rows / workers) * (step.work or 0) / (_GPU_RATE if step.on_gpu else _CPU_RATE)
    )
    sent = 2 * step.shared_bytes * (workers - 1) / workers
    return computing + _SUM_SECONDS * math.ceil(math.log2(workers)) + sent / _SUM_BYTES_PER_SECOND


def _paying(step: StepFacts, rows: int, most: int, present: int) -> int:
    """Return the fewest workers, up to `most`, that make a divided step about as fast as any do."""
    if step.work == math.inf:
        return most
    seconds = {n: _step_seconds(step, rows, n) for n in range(1, min(most, _MOST_WORKERS) + 1)}
    best = next(n for n, own in seconds.items() if own * _LEAST_GAIN <= min(seconds.values()))
    return 1 if 1 < present < best and seconds[present] > seconds[1] else best


def _for_built_in(options: FitOptions, data: DataFacts) -> Choice:
    is_small = 0 < data.rows < _FEW_ROWS and data.rows * data.row_bytes < _FEW_BYTES
    is_chosen = options.workers or options.mode or options.batch_size
    if options.epochs == "auto" and is_small and not is_chosen:
        return Choice(
            "sync",
            1,
            "a step on so small a table takes less time than sharing it. Pass workers= to use more",
        )
    return Choice(options.mode or "sync", options.workers)


def _for_whole_batches(options: FitOptions, step: StepFacts, rows: int, present: int) -> Choice:
    """Choose for a step whose batch cannot be divided."""
    why = f"the step's batch cannot be divided, since {step.division.obstacle}"
    several = (options.workers or present) > 1
    if step.applies_updates and (options.mode == "ps" or (options.mode == "sync" and several)):
        raise ArgumentError(
            f"mode={options.mode!r} makes one update at the end of a step, with one optimizer. "
            "This train_step makes more, or uses the weights afterwards. Use mode='local'."
        )
    is_named = bool(options.workers or options.mode)
    alone = "local" if step.applies_updates else options.mode or "sync"
    if step.division.in_order:
        return Choice(
            alone, 1, f"{why}, and it must meet all batches in order", is_named and several
        )
    if options.mode == "sync" or (step.division.has_one_row and not options.mode):
        return Choice(alone, 1, f"{why}. mode='local' would use more workers", is_named and several)
    if options.workers == 1 or not (
        is_named or _step_seconds(step, rows, 1) > _LEAST_LOCAL_SECONDS
    ):
        return Choice(alone, 1, f"{why}. mode='local' would use more workers")
    if options.mode:
        return Choice(options.mode, options.workers)
    averages = "Each takes whole batches, and their weights are averaged. workers=1 is exact"
    return Choice("local", options.workers, f"{why}. {averages}")


def _for_parts(
    options: FitOptions, step: StepFacts, data: DataFacts, rows: int, present: int
) -> Choice:
    """Choose for sync mode, which divides each batch."""
    if metric := step.division.batch_metric:
        why = f"{metric!r} comes out otherwise when it is computed on parts of a batch"
        if options.workers or options.mode:
            return Choice("sync", options.workers, f"{why}. The weights are not affected", True)
        return Choice("sync", 1, f"{why}. Pass workers= to accept that")
    if options.workers or (options.mode and not step.normalizes):
        return Choice("sync", options.workers)
    most = max(rows // _LEAST_NORMALIZED_ROWS, 1) if step.normalizes else rows
    if (
        options.mode
        or data.has_costly_maps
        or (paying := _paying(step, rows, most, present)) == most
    ):
        least = (
            f"{_LEAST_NORMALIZED_ROWS} rows, for BatchNormalization" if step.normalizes else "a row"
        )
        return Choice(
            "sync", most, f"each needs {least}. Larger batches would use more" * (most < present)
        )
    why = "sharing so small a step among more would take longer than it saves"
    return Choice(
        "sync",
        paying,
        f"{why}. Larger batches, or mode='local', would use more" * (paying < present),
    )


def _for_step(
    options: FitOptions,
    pace: Pace | None,
    step: StepFacts,
    data: DataFacts,
    rows: int,
    present: int,
) -> Choice:
    if step.is_eager:
        if (options.workers or 1) > 1 or options.mode == "ps":
            raise ArgumentError("run_eagerly=True is for debugging on one worker. Pass workers=1.")
        return Choice(
            "local" if step.applies_updates else options.mode or "sync", 1, "the model runs eagerly"
        )
    if pace:
        return _for_built_in(options, data)
    if step.division.obstacle:
        return _for_whole_batches(options, step, rows or _USUAL_ROWS, present)
    if step.work is None or options.mode in ("local", "ps"):
        return Choice(options.mode or "sync", options.workers)
    return _for_parts(options, step, data, rows or _USUAL_ROWS, present)


def choose(
    options: FitOptions,
    pace: Pace | None,
    step: StepFacts,
    data: DataFacts,
    rows: int,
    present: int,
) -> Choice:
    """Return the choice for batches of so many `rows`, or 0, on a cluster of `present` workers."""
    choice = _for_step(options, pace, step, data, rows, present)
    is_fixed = not data.is_dataset and (options.batch_size or not pace)
    if choice.mode != "sync" or not is_fixed or not 0 < rows < (choice.most_workers or present):
        return choice
    return Choice("sync", rows, "each needs a row. Larger batches would use more", choice.warns)
