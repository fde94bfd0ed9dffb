"""Measure dtf_lab beside the alternatives, interleaved, and print a Markdown table."""

from __future__ import annotations

import argparse
import os
import statistics
import sys
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import dask

from benchmarks import comparisons, scaling
from benchmarks.suites import Comparison
from benchmarks.workloads import Measured


def _median(runs: list[Measured]) -> float:
    return statistics.median(run.value for run in runs)


def _cell(runs: list[Measured], unit: str) -> str:
    values = [run.value / (1000 if unit == "k rows/s" else 1) for run in runs]
    low, middle, high = (
        f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        for value in (min(values), statistics.median(values), max(values))
    )
    notes = [f"{middle} {unit}".strip() + f" ({low}–{high})" * (len(runs) > 1)]
    if losses := [run.loss for run in runs if run.loss is not None]:
        notes.append(f"loss {statistics.median(losses):.4f}")
    if starts := [run.first_step for run in runs if run.first_step is not None]:
        notes.append(f"start-up {statistics.median(starts):.1f} s")
    return ", ".join(notes)


def _row(comparison: Comparison, results: dict[str, list[Measured]]) -> str:
    ours = results[comparison.ours]
    cells = [comparison.title, _cell(ours, comparison.unit), "", ""]
    if comparison.baselines:
        best = max(comparison.baselines, key=lambda name: _median(results[name]))
        ratio = _median(ours) / _median(results[best])
        name = best.split("|")[0]
        cells[2:4] = [f"{name}: {_cell(results[best], comparison.unit)}", f"{ratio:,.2f}×"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*comparisons.SUITES, "scaling"]
    parser.add_argument("only", nargs="*", help=f"all, or any of: {', '.join(known)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    chosen = parser.parse_args()
    if unknown := set(chosen.only) - {*known, "all"}:
        parser.error(f"unknown suite {unknown.pop()}")
    dask.config.set({"dtf.progress": False, "dtf.runs.directory": str(chosen.folder / "runs")})
    print("| What | dtf_lab | Against | Ratio |\n|---|---|---|---|", flush=True)
    names = known if "all" in chosen.only else chosen.only or ["cores", "headline"]
    for name in filter(comparisons.SUITES.__contains__, names):
        suite = comparisons.SUITES[name](chosen.folder.resolve())
        results: dict[str, list[Measured]] = {}
        for _ in range(chosen.repeats):
            for label, measured in suite.one_round():
                results.setdefault(label, []).append(measured)
                print(f"{label.split('|')[0]}: {measured}", file=sys.stderr, flush=True)
        for comparison in suite.comparisons if results else ():
            print(_row(comparison, results), flush=True)
    if "scaling" in names:
        scaling.report(chosen.folder.resolve())


if __name__ == "__main__":
    main()
