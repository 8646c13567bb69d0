"""One self-contained page. The template escapes all text, and the script sets only text."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from ckptdiff.core.results import CompareResult, Result, TensorDiff, VerifyResult
from ckptdiff.core.run_results import TimelineResult
from ckptdiff.report import figures
from ckptdiff.report.outline import Block
from ckptdiff.report.page import printable, shape_text

_TEMPLATES = Path(__file__).parent / "templates"


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )


def fragment(blocks: Sequence[Block]) -> str:
    """The report alone, without a script or a style sheet, for a notebook."""
    return _environment().get_template("blocks.html").render(blocks=blocks)


def html(blocks: Sequence[Block], result: Result) -> str:
    script = (_TEMPLATES / "table.js").read_text("utf-8")
    # What precedes the first table or list of changes is the verdict; the figures come after it.
    verdict, behaviour = len(blocks), None
    if isinstance(result, CompareResult):
        behaviour = result.behaviour
        verdict = 3 + (1 + 2 * len(behaviour.causes) if behaviour else 0)
    elif isinstance(result, VerifyResult) and result.behaviour:
        behaviour = result.behaviour.against
    verdict = next(
        (n for n, block in enumerate(blocks[:verdict]) if block.kind == "table"), verdict
    )
    return (
        _environment()
        .get_template("page.html")
        .render(
            verdict=blocks[:verdict],
            details=[block for block in blocks[verdict:] if block.kind != "plot"],
            curves=figures.curves(result) if isinstance(result, TimelineResult) else [],
            errors=figures.error_by_depth(behaviour.modules) if behaviour else None,
            size=(figures.WIDTH, figures.HEIGHT),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **_tensors(result),
        )
    )


def _tensors(result: Result) -> dict[str, object]:
    """The heat map, and the table's columns and rows."""
    values: list[tuple[str, float | str]]
    rows: list[list[object]]
    if isinstance(result, CompareResult):
        title = "Change by layer (relative L2)"
        values = [(r.name, _change(r)) for r in result.tensors]
        columns = ["status", "shape", "values changed", "max abs", "rel L2", "cosine"]
        rows = [
            [
                r.name,
                r.status,
                _shapes(r),
                r.changed_values,
                *map(_rounded, (r.max_abs, r.rel_l2, r.cosine)),
            ]
            for r in result.tensors
        ]
    else:
        faults = [(n, f) for f in result.findings for n in f.tensors if f.severity != "note"]
        title, values = "Findings by layer", [(name, f.rule) for name, f in faults]
        columns = ["severity", "rule"]
        rows = [[name, f.severity, f.rule] for f in result.findings for name in f.tensors]
        if isinstance(result, TimelineResult):
            moved = result.moved
            title = "Movement by layer, over the run (relative L2)"
            values = [*moved.items(), *values]
            rules = {name: f.rule for name, f in reversed(faults)}
            columns = ["finding", "moved"]
            rows = [[n, rules.get(n, ""), _rounded(moved.get(n))] for n in {**moved, **rules}]
    table = {
        "columns": ["tensor", *columns],
        "rows": [[printable(str(r[0])), *r[1:]] for r in rows],
    }
    return {"heat_title": title, "heat": figures.heat_map(values), "table": table}


def _change(row: TensorDiff) -> float | str:
    if row.non_finite_a or row.non_finite_b:
        return "not finite"
    if row.status in ("identical", "tied", "ignored", "rebuilt"):
        return 0.0
    distance = _rounded(row.rel_l2)
    return row.status if distance is None or row.status == "reshaped" else distance


def _shapes(row: TensorDiff) -> str:
    return " / ".join(
        dict.fromkeys(shape_text(s) for s in (row.shape_a, row.shape_b) if s is not None)
    )


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and abs(value) < 1e308 else None
