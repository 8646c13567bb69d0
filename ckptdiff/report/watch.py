"""The report of watch. It shares the terminal with the user's own output, so it names itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptdiff.core.findings import errors_in
from ckptdiff.core.names import command_line, count
from ckptdiff.report.page import Page
from ckptdiff.report.verdicts import findings, remarks

if TYPE_CHECKING:
    from ckptdiff.core.run_results import ScriptFinding, WatchResult


def as_it_arises(finding: ScriptFinding) -> str:
    page, place = Page(width=100, colour=False), f", at {finding.where}" if finding.where else ""
    page.heading(f"ckptdiff: {finding.severity}", finding.rule + place)
    page.paragraph(finding.message)
    page.paragraph(f"Advice: {finding.fix.summary}." if finding.fix else "")
    return page.text()


def watched(page: Page, result: WatchResult, in_short: bool = False) -> None:
    """`in_short` leaves out the findings, which were shown as they arose."""
    errors = len(errors_in(result.findings))
    warnings = sum(finding.severity == "warning" for finding in result.findings)
    found = [count(n, noun) for n, noun in ((errors, "error"), (warnings, "warning")) if n]
    verdict = " and ".join(found) or ("NOT FULLY CHECKED" if result.error else "OK")
    if verdict == "OK" and result.command_exit_code:
        verdict = "the command failed, and no cause was seen"
    seen = f"{count(len(result.saves), 'save')} and {count(len(result.loads), 'load')} were watched"
    page.heading(
        f"ckptdiff: {verdict}", seen, "error" if errors else "warning" if found else "good"
    )
    if not in_short:
        findings(page, result)
    if result.next:
        command = command_line(*result.next, comment="is the loaded checkpoint itself broken?")
        page.labelled("Next", [command], wrap=False)
    remarks(page, result)
