"""The report of explain."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptdiff.report.page import Page
from ckptdiff.report.verdicts import findings, footer

if TYPE_CHECKING:
    from ckptdiff.core.run_results import ExplainResult


def explanation(page: Page, result: ExplainResult) -> None:
    if result.ok:
        page.heading("EXPLAINED", f"against {result.against}" if result.against else "", "good")
    else:
        page.heading("NOT RECOGNISED", style="warning")
        page.paragraph(
            "ckptdiff finds no cause for this error. It knows failed loads, sizes and indices "
            "beyond a table, DDP's unused parameters, per-sample gradients, the search for a batch "
            "size, unreadable files, and what vLLM and llama.cpp refuse in them."
        )
    findings(page, result)
    page.labelled("Observed", result.observed)
    page.labelled("Inferred", result.inferred)
    footer(page, result)
