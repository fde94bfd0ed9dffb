"""Learning curves as inline SVG, which needs no script and so survives in a saved notebook."""

from __future__ import annotations

from html import escape

import numpy as np
import pandas as pd

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 300, 180, 52, 12, 26, 34
_TRAINING, _VALIDATION = "#3b7dd8", "#e8772e"


def _text(x: float, y: float, text: str, anchor: str = "start", color: str = "currentColor") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{color}">{escape(text)}</text>'


def _chart(name: str, lines: dict[str, pd.Series], epochs: int) -> str:
    lines = {color: line[np.isfinite(line)] for color, line in lines.items()}
    every = pd.concat(lines.values())
    if every.empty:
        return ""
    low, high = every.min(), every.max()
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    parts = [
        f'<path d="M{_LEFT} {_TOP}V{bottom}H{right}" fill="none" stroke="#999"/>',
        _text(_LEFT, 14, name, color=_TRAINING),
        _text(right, 14, "validation" if _VALIDATION in lines else "", "end", _VALIDATION),
        _text(_LEFT - 4, _TOP + 4, f"{high:.4g}", "end"),
        _text(_LEFT - 4, bottom, f"{low:.4g}", "end"),
        _text(_LEFT, bottom + 14, "1", "middle"),
        _text(right, bottom + 14, str(epochs), "middle"),
        _text((_LEFT + right) / 2, bottom + 14, "epoch", "middle"),
    ]
    for color, line in lines.items():
        xs = _LEFT + (right - _LEFT) * (line.index - 1) / max(epochs - 1, 1)
        ys = bottom - (bottom - _TOP) * (line - low) / ((high - low) or 1)
        points = list(zip(xs.to_numpy().round(1), ys.round(1), strict=True))
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{color}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{color}"/>' for x, y in points[-40:]]
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="11" role="img">{"".join(parts)}</svg>'
    )


def learning_curves(title: str, history: pd.DataFrame) -> str:
    numbers = history.select_dtypes("number")
    charts = []
    for name in numbers:
        if name.removeprefix("val_") == name or name.removeprefix("val_") not in numbers:
            lines = {_TRAINING: numbers[name]}
            if f"val_{name}" in numbers:
                lines[_VALIDATION] = numbers[f"val_{name}"]
            charts.append(_chart(name, lines, len(history)))
    return f"<div><b>{escape(title)}</b></div><div>{''.join(charts)}</div>"
