"""The report of compare: what was added, reshaped and cast, what trained and what stayed frozen."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Sequence

from ckptdiff.core.grouping import grouped
from ckptdiff.core.names import brief, count, fold, indices, parent, pattern
from ckptdiff.core.results import CompareResult, SettingDiff, TensorDiff
from ckptdiff.report.behaviour import likeness, side_by_side
from ckptdiff.report.outline import Outline
from ckptdiff.report.page import Page, number, shape_text
from ckptdiff.report.verdicts import findings, remarks

_MOST_LINES = 12
_MOST_MODULES = 24
_MOST_CHARACTERS = 120
_MOVERS = 5
_ORDER = (
    "changed", "reshaped", "cast", "only_a", "only_b", "close", "tied", "ignored", "rebuilt",
    "identical",
)  # fmt: skip
_NO_DIFFERENCE = {
    "tied": "stored on one side only",
    "ignored": "stored on one side only; the loader ignores such buffers",
    "rebuilt": "stored on one side only; the loader computes the same fixed table for the other",
}
_WORDS = {"only_a": "only in A", "only_b": "only in B"}


def comparison(page: Page, result: CompareResult, every_row: bool = False) -> None:
    subject = "SHAPES" if result.shapes_only else "WEIGHTS"
    tally = ", ".join(
        f"{result.counts[s]:,} {_WORDS.get(s, s)}" for s in _ORDER if s in result.counts
    )
    verdict = f"{'SAME' if result.same_weights else 'DIFFERENT'} {subject}"
    verdict += ", DIFFERENT SETTINGS" if result.settings else ""
    if result.behaviour:
        verdict += f", {likeness(result.behaviour)} BEHAVIOUR"
    page.heading(verdict, tally, "good" if result.ok and not result.settings else "warning")
    page.labelled("A", [result.a], wrap=False)
    page.labelled("B", [result.b], wrap=False)
    if result.behaviour:
        side_by_side(page, result.behaviour, every_row or isinstance(page, Outline))
    _settings(page, result.settings, every_row)
    rows = result.tensors
    having = {status: [row for row in rows if row.status == status] for status in _ORDER}
    _section(
        page,
        "Not finite",
        [r for r in rows if r.non_finite_a or r.non_finite_b],
        _non_finite,
        "error",
    )
    _section(page, "Reshaped", having["reshaped"], _reshaped)
    _patterns(page, rows)
    if every_row:
        _every_row(page, rows)
    else:
        _section(page, "Only in A", having["only_a"], lambda row: shape_text(row.shape_a))
        _section(page, "Only in B", having["only_b"], lambda row: shape_text(row.shape_b))
        _casts(page, rows)
        _movement(page, having["changed"] + having["close"], having["identical"] + having["cast"])
    page.gap()
    for status, why in _NO_DIFFERENCE.items():
        if names := [row.name for row in having[status]]:
            page.labelled(status.capitalize(), [f"{brief(names)}: {why}"])
    findings(page, result)
    remarks(page, result)


def _settings(page: Page, settings: Sequence[SettingDiff], every_row: bool) -> None:
    def shown(value: object) -> str:
        text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."

    for file, own in grouped(settings, lambda each: each.file).items():
        page.heading("Settings", file)
        for each in own if every_row else own[:_MOST_LINES]:
            values = f"{shown(each.a)} in A and {shown(each.b)} in B"
            page.paragraph(f"{each.field} is {values}: {each.effect}.")
        if len(own) > _MOST_LINES and not every_row:
            page.paragraph(f"and {len(own) - _MOST_LINES:,} more; --all lists them")


def _section(
    page: Page,
    title: str,
    rows: Sequence[TensorDiff],
    describe: Callable[[TensorDiff], str],
    style: str = "strong",
) -> None:
    lines = [
        f"{label}  {text}"
        for text, group in grouped(rows, describe).items()
        for label, _ in fold(row.name for row in group)
    ]
    if lines:
        page.heading(title, style=style)
    for line in lines[:_MOST_LINES]:
        page.paragraph(line)
    if len(lines) > _MOST_LINES:
        page.paragraph(f"and {len(lines) - _MOST_LINES:,} more; --all lists every tensor")


def _patterns(page: Page, rows: Sequence[TensorDiff]) -> None:
    """One sentence for all the tensors that share a pattern."""
    groups: dict[str, list[TensorDiff]] = {}
    for row in rows:
        if row.pattern and row.status != "cast":  # those are under Dtypes
            groups.setdefault(_moved_from(row) or row.pattern.summary, []).append(row)
    if groups:
        page.heading("Patterns", "what A's tensors are")
    for said, group in list(groups.items())[:_MOST_LINES]:
        names = [row.name for row in group]
        if len(group) == 1 and group[0].pattern:
            said = group[0].pattern.summary
        page.paragraph(f"{brief(names)} {'are' if names[1:] else 'is'} {said}.")
    if len(groups) > _MOST_LINES:
        page.paragraph(f"and {len(groups) - _MOST_LINES:,} more; --json has each tensor's")


def _moved_from(row: TensorDiff) -> str | None:
    """The layer, if the tensor came from the same place in another."""
    origin = row.pattern.origin if row.pattern else None
    if origin and indices(origin) and pattern(origin) in map(pattern, (row.name, row.name_b or "")):
        return f"those of B's layer {indices(origin)[0]}"
    return None


def _non_finite(row: TensorDiff) -> str:
    sides = ((side, bad) for side, bad in (("A", row.non_finite_a), ("B", row.non_finite_b)) if bad)
    return "; ".join(f"{s}: {b.nan:,} NaN, {b.inf:,} Inf, first at {b.first[0]}" for s, b in sides)


def _reshaped(row: TensorDiff) -> str:
    a, b = row.shape_a or (), row.shape_b or ()
    text = f"{shape_text(a)} in A, {shape_text(b)} in B"
    if row.overlap is None:
        return text
    state = "identical"
    if row.changed_values:
        state = f"changed (max abs {number(row.max_abs)}, relative L2 {number(row.rel_l2)})"
    axes = [axis for axis in range(len(a)) if a[axis] != b[axis]]
    if len(axes) > 1:
        return f"{text}: the shared block {shape_text(row.overlap)} is {state}"
    (axis,) = axes
    unit = "rows" if axis == 0 else "columns" if len(a) == 2 else f"axis {axis} entries"
    more = f"{abs(a[axis] - b[axis]):,} more in {'A' if a[axis] > b[axis] else 'B'}"
    return f"{text}: {unit} 0..{row.overlap[axis] - 1} {state}, {more}"


def _casts(page: Page, rows: Sequence[TensorDiff]) -> None:
    kinds: dict[tuple[str, str, bool], list[str]] = {}
    for row in rows:
        said = row.pattern and row.pattern.kind == "rounding" and row.status != "cast"
        if row.dtype_a and row.dtype_b and row.dtype_a != row.dtype_b and not said:
            explained = row.status == "cast" and row.changed_values is not None
            kinds.setdefault((row.dtype_a, row.dtype_b, explained), []).append(row.name)
    if kinds:
        page.heading("Dtypes")
    for (dtype_a, dtype_b, explained), names in kinds.items():
        verdict = ", equal once rounded (see --ignore-dtype)" if explained else ""
        page.paragraph(f"{dtype_a} in A, {dtype_b} in B{verdict}: {brief(names, 2)}")


def _module(row: TensorDiff) -> str:
    return parent(row.name) if row.name.endswith((".weight", ".bias")) else row.name


def _movement(page: Page, moved: Sequence[TensorDiff], still: Sequence[TensorDiff]) -> None:
    if not moved:
        return
    by_module = grouped(moved, _module)
    groups = [(label, [r for m in ms for r in by_module[m]]) for label, ms in fold(by_module)]
    page.heading("Changed", "by module, relative to B")
    table = [_module_row(label, rows) for label, rows in groups[:_MOST_MODULES]]
    page.table(("module", "tensors", "values changed", "max abs", "rel L2"), table, numeric=4)
    if len(groups) > _MOST_MODULES:
        page.paragraph(
            f"and {count(len(groups) - _MOST_MODULES, 'more module')}; --all lists every tensor"
        )
    movers = _by_movement(moved, still)
    if len(moved) > len(groups) and movers:
        page.heading("Largest movers", "by L2, relative to B or to its median matrix if larger")
        table = [
            (r.name, number(r.max_abs), number(r.l2), number(r.rel_l2), _cosine(r))
            for r in movers[:_MOVERS]
        ]
        page.table(("tensor", "max abs", "L2", "rel L2", "cosine"), table, numeric=4)
    if still:
        frozen = (row.name if _module(row) in by_module else _module(row) for row in still)
        page.heading("Unchanged", count(len(still), "tensor"))
        page.paragraph(brief(set(frozen), _MOST_LINES))


def _by_movement(moved: Sequence[TensorDiff], still: Sequence[TensorDiff]) -> list[TensorDiff]:
    """Against its own norm alone, any step of a tensor that began at zero would be the largest."""
    sized = [row for row in (*moved, *still) if row.norm_b]
    matrices = [row for row in sized if len(row.shape_b or ()) > 1] or sized
    floor = statistics.median_high(row.norm_b or 0.0 for row in matrices) if matrices else 1.0
    return sorted(
        (row for row in moved if row.l2),
        key=lambda row: -(row.l2 or 0.0) / max(row.norm_b or 0.0, floor),
    )


def _module_row(label: str, rows: list[TensorDiff]) -> tuple[str, ...]:
    values = sum(math.prod(row.shape_a or ()) for row in rows)
    share = sum(row.changed_values or 0 for row in rows) / max(values, 1)
    largest = relative = None
    if all(row.l2 is not None for row in rows):
        largest = max(row.max_abs or 0.0 for row in rows)
        norm = math.hypot(*(row.norm_b or 0.0 for row in rows))
        relative = math.hypot(*(row.l2 or 0.0 for row in rows)) / norm if norm else None
    return label, f"{len(rows):,}", f"{100 * share:.3g}%", number(largest), number(relative)


def _cosine(row: TensorDiff) -> str:
    return "-" if row.cosine is None else f"{row.cosine:.6f}"


def _every_row(page: Page, rows: Sequence[TensorDiff]) -> None:
    page.gap()
    table = [
        (
            row.name,
            row.status,
            shape_text(row.shape_b if row.shape_a is None else row.shape_a),
            "-" if row.changed_values is None else f"{row.changed_values:,}",
            *map(number, (row.max_abs, row.l2, row.rel_l2)),
            _cosine(row),
        )
        for row in rows
    ]
    page.table(
        ("tensor", "status", "shape", "changed", "max abs", "L2", "rel L2", "cosine"), table, 5
    )
