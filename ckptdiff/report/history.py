"""The report of timeline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckptdiff.core import formats
from ckptdiff.core.findings import errors_in
from ckptdiff.core.names import count
from ckptdiff.report.figures import loss_series, steps_of
from ckptdiff.report.page import Page, number
from ckptdiff.report.verdicts import RESUME, findings, footer, without_errors

if TYPE_CHECKING:
    from ckptdiff.core.run_results import TimelineResult, TimelineRow

_PLOT_ROWS = 5
_MARGIN = 14


def timeline(page: Page, result: TimelineResult) -> None:
    rows = result.checkpoints
    verdict, style = without_errors(result)
    if errors_in(result.findings):
        verdict, style = f"{sum(not row.ok for row in rows):,} OF {len(rows):,} BROKEN", "error"
    layout = formats.BY_NAME.get(result.layout, formats.UNKNOWN).label
    page.heading(verdict, f"{result.run} ({layout}, {count(len(rows), 'checkpoint')})", style)
    findings(page, result)
    page.labelled(
        "Good", [f"{result.last_good} is the last good checkpoint" if result.last_good else "none"]
    )
    ways = [RESUME[result.resume]] if result.resume in ("no", "partly", "weights-only") else []
    page.labelled("Resume", [*filter(None, [result.resume_with]), *ways], wrap=False)
    page.gap()
    page.table(
        ("checkpoint", "verdict", "step", "loss", "lr", "moved"),
        [
            (
                row.name,
                row_verdict(row),
                "-" if row.step is None else f"{row.step:,}",
                *map(number, (row.loss, row.learning_rate, row.distance)),
            )
            for row in rows
        ],
        numeric=4,
    )
    page.plot("Loss", "in the order logged", _plot(loss_series(result), page.width))
    placed = zip(steps_of(result), rows, strict=True)
    moves = [(step, row.distance) for step, row in placed if row.distance is not None]
    page.plot("Drift", "relative distance from the checkpoint before", _plot(moves, page.width))
    page.gap()
    footer(page, result)


def row_verdict(row: TimelineRow) -> str:
    word = "BROKEN" if not row.ok else "warning" if row.rules else "ok"
    return f"{word}: {row.rules[0]}{' +' if row.rules[1:] else ''}" if row.rules else word


def _plot(points: Sequence[tuple[int, float]], width: int) -> list[str]:
    """A column for each point, or for the largest of several; `!` is a value that is not finite."""
    finite = [value for _, value in points if math.isfinite(value)]
    if len(points) < 2 or not finite:
        return []
    room = min(width - _MARGIN - 2, 72)
    stride = -(-len(points) // room)
    groups = [points[start : start + stride] for start in range(0, len(points), stride)]
    spacing = max(min(room // len(groups), 6), 1)
    low, high = min(finite), max(finite)
    grid = [[" "] * (spacing * len(groups)) for _ in range(_PLOT_ROWS)]
    axis, last_step = ["-"] * len(grid[0]), points[0][0]
    for column, group in enumerate(groups):
        values = [value for _, value in group]
        if all(map(math.isfinite, values)):
            share = (high / 2 - max(values) / 2) / (high / 2 - low / 2 or 1)
            grid[round(share * (_PLOT_ROWS - 1))][column * spacing] = "*"
        else:
            grid[0][column * spacing] = "!"
        for step, _ in group:
            axis[column * spacing] = "<" if step < last_step else axis[column * spacing]
            last_step = step
    labels = [number(high), *[""] * (_PLOT_ROWS - 2), number(low)]
    lines = [
        f"{label:>{_MARGIN - 4}} |{''.join(row)}" for label, row in zip(labels, grid, strict=True)
    ]
    span = f"step {points[0][0]:,} to {last_step:,}" + (
        "; < marks a step back" if "<" in axis else ""
    )
    return [*lines, f"{'':>{_MARGIN - 4}} +{''.join(axis)}", f"{'':>{_MARGIN - 2}}{span}"]
