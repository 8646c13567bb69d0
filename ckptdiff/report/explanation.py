"""The report of explain."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptdiff.core.findings import serious_in
from ckptdiff.report.page import Page
from ckptdiff.report.verdicts import deeper, findings, footer, merge_command, next_step

if TYPE_CHECKING:
    from ckptdiff.core.run_results import ExplainResult


def explanation(page: Page, result: ExplainResult) -> None:
    if result.ok:
        page.heading("EXPLAINED", f"against {result.against}" if result.against else "", "good")
    elif serious_in(result.findings):
        page.heading("NOT RECOGNISED", f"but {result.checkpoint} has a fault", "warning")
    else:
        page.heading("NOT RECOGNISED", style="warning")
        page.paragraph(
            "ckptdiff finds no cause for this error. It knows failed loads, sizes and indices "
            "beyond a table, DDP's unused parameters, per-sample gradients, the search for a batch "
            "size, unreadable files, and what vLLM and llama.cpp refuse in them."
            + (
                " With --checkpoint CKPT it looks for a cause in the files."
                if not result.checkpoint
                else ""
            )
        )
    findings(page, result)
    if (files := result.verified) and not result.live:
        is_open = not (result.ok and any(f.severity == "error" for f in result.findings))
        page.labelled(
            "Next",
            next_step(files) or merge_command(files) or (deeper(files)[:1] if is_open else []),
            wrap=False,
        )
    page.labelled("Observed", result.observed)
    page.labelled("Inferred", result.inferred)
    footer(page, result)
