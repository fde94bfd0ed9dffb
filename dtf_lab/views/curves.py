"""Learning curves as inline SVG, which needs no script and so survives in a saved notebook."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from dtf_lab.protocol.runs import RunStatus, curve_points
from dtf_lab.views.run_tables import PALETTE, needs_log_axis

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 180, 64, 12, 26, 34
_TRAINING, _VALIDATION = "#3b7dd8", "#e8772e"


def _text(x: float, y: float, text: str, anchor: str = "start", color: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(text)}</text>'


def _chart(name: str, lines: dict[tuple[str, bool], pd.Series], legend: list[str]) -> str:
    """`lines` are by their color and whether they are dashed."""
    end = max(line.index.max() for line in lines.values())
    start = 0 if end <= 1 or any(line.index.min() < 1 for line in lines.values()) else 1
    lines = {style: line[np.isfinite(line)] for style, line in lines.items()}
    every = pd.concat(lines.values())
    if every.empty:
        return ""
    low, high = every.min(), every.max()
    scale: Any = np.log if needs_log_axis(low, high) else np.asarray
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    parts = [
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="#999"/>',
        _text(_LEFT, 14, f"{name} (log)" if scale is np.log else name, color=legend[0]),
        _text(right, 14, legend[1], "end", legend[2]),
        _text(_LEFT - 4, _TOP + 4, f"{high:.4g}", "end"),
        _text(_LEFT - 4, bottom, f"{low:.4g}", "end"),
        _text(_LEFT, bottom + 14, str(start), "middle"),
        _text(right, bottom + 14, f"{round(end, 2):g}", "middle"),
        _text((_LEFT + right) / 2, bottom + 14, "epoch", "middle"),
    ]
    for (color, dashed), line in lines.items():
        dashes = ' stroke-dasharray="4 3"' * dashed
        xs = _LEFT + (right - _LEFT) * (line.index - start) / ((end - start) or 1)
        ys = bottom - (bottom - _TOP) * (scale(line) - scale(low)) / (
            (scale(high) - scale(low)) or 1
        )
        points = list(zip(xs.to_numpy().round(1), ys.round(1), strict=True))
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"{dashes}/>'
        )
        parts += [
            f'<circle cx="{x}" cy="{y}" r="2.5" fill="{color}"/>'
            for x, y in points[0 if len(lines) <= 2 and len(points) <= 20 else -1 :]
        ]
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" role="img">{"".join(parts)}</svg>'
    )


def learning_curves(
    title: str, history: pd.DataFrame, within: Mapping[float, Mapping[str, float]]
) -> str:
    points = curve_points(history.select_dtypes("number").to_dict("index"), within)
    numbers = {name: pd.Series(line) for name, line in points.items()}
    charts = []
    for name in numbers:
        if name.removeprefix("val_") == name or name.removeprefix("val_") not in numbers:
            lines = {(_TRAINING, False): numbers[name]}
            if validated := f"val_{name}" in numbers:
                lines[_VALIDATION, False] = numbers[f"val_{name}"]
            charts.append(
                _chart(name, lines, [_TRAINING, "validation" if validated else "", _VALIDATION])
            )
    return f"<div><b>{escape(title)}</b></div><div>{''.join(charts)}</div>"


def overlaid(runs: Sequence[RunStatus]) -> str:
    """A chart per metric, with a color per run. Validation is dashed."""
    charts: dict[str, dict[tuple[str, bool], pd.Series]] = {}
    keys = []
    for run, color in zip(
        (run for run in runs if run.history or run.within), PALETTE, strict=False
    ):
        keys.append(
            f'<span style="color:{color};margin-right:12px">● {escape(run.job.name)}</span>'
        )
        for name, line in curve_points(run.history, run.within).items():
            charts.setdefault(name.removeprefix("val_"), {})[color, name.startswith("val_")] = (
                pd.Series(line)
            )
    drawn = [
        _chart(
            name,
            lines,
            ["currentColor", "dashed: validation" if any(d for _, d in lines) else "", "#888"],
        )
        for name, lines in list(charts.items())[:4]
    ]
    return f'<div class="dtf-curves"><div>{" ".join(keys)}</div>{"".join(drawn)}</div>'
