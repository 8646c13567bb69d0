"""The report of inspect."""

from __future__ import annotations

import math

from ckptdiff.core.grouping import grouped
from ckptdiff.core.names import count, fold, listing
from ckptdiff.core.results import InspectResult
from ckptdiff.core.units import size_text
from ckptdiff.report.page import Page, shape_text
from ckptdiff.report.verdicts import description, remarks


def inspection(page: Page, result: InspectResult, every_row: bool = False) -> None:
    page.heading(result.checkpoint, f"({description(result.layout, result.parts, result.step)})")
    page.gap()
    kind = f"{result.model_type}: " if result.model_type else ""
    totals = f"{count(result.parameters, 'value')} in {count(len(result.tensors), 'tensor')}"
    page.labelled("Part", [f"{result.part}, {kind}{totals}, {size_text(result.bytes)}"])
    page.labelled(
        "Dtypes", [", ".join(f"{d} {n:,}" for d, n in result.parameters_by_dtype.items())]
    )
    page.labelled("Files", [listing(result.files)])
    remarks(page, result)
    page.gap()
    by_name = {tensor.name: tensor for tensor in result.tensors}
    kinds = grouped(by_name, lambda name: (by_name[name].shape, by_name[name].dtype))
    folded = [group for names in kinds.values() for group in fold(names)]
    groups = [(name, [name]) for name in by_name] if every_row else folded
    place = {name: number for number, name in enumerate(by_name)}
    rows = []
    for label, names in sorted(groups, key=lambda group: place[group[1][0]]):
        first, copies = by_name[names[0]], len(names)
        values, size = f"{copies * math.prod(first.shape):,}", size_text(copies * first.bytes)
        rows.append((label, shape_text(first.shape), first.dtype, values, size))
    page.table(("tensor", "shape", "dtype", "values", "size"), rows, numeric=2)
