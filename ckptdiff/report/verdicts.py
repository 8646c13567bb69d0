"""The reports of verify and repair."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from ckptdiff.findings import errors_in
from ckptdiff.names import count, listing, shell_word
from ckptdiff.report.page import Page
from ckptdiff.results import RepairResult, Result, VerifyResult

LAYOUT_NAMES = {
    "trainer": "Trainer",
    "accelerate": "Accelerate",
    "pretrained": "model folder",
    "torch": "PyTorch file",
    "safetensors": "safetensors file",
    "lightning": "Lightning",
    "opacus": "Opacus",
    "peft": "PEFT adapter",
    "zero": "DeepSpeed ZeRO",
    "dcp": "distributed checkpoint",
    "memory": "in memory",
    "dtensor": "per-rank DTensors",
}
_RESUME = {
    "yes": "training can go on from it",
    "partly": "training can go on from it, with the losses named above",
    "weights-only": "from the weights only: no optimizer was saved",
    "no": "not as it is",
}


def description(layout: str, parts: Sequence[str], step: int | None) -> str:
    facts = [LAYOUT_NAMES.get(layout, layout), *(parts if parts[1:] else ())]
    return ", ".join(facts if step is None else [*facts, f"step {step:,}"])


def verification(page: Page, result: VerifyResult, repeated: Sequence[str] = ()) -> None:
    """`repeated` are the user's own options that a repair needs too."""
    errors = errors_in(result.findings)
    warned = any(finding.severity == "warning" for finding in result.findings)
    kinds = {finding.fix.kind if finding.fix else "advice" for finding in errors}
    if not errors:
        verdict, style = ("OK, WITH WARNINGS", "warning") if warned else ("OK", "good")
    elif all(finding.rule.startswith("data-") for finding in errors):
        verdict, style = "THE DATA DOES NOT FIT", "error"
    elif kinds == {"lossless"}:
        verdict, style = "BROKEN, REPAIRABLE", "error"
    else:
        verdict, style = (
            "BROKEN" if "advice" in kinds else "BROKEN, REPAIRABLE WITH A FLAG",
            "error",
        )
    what = description(result.layout, result.parts, result.step)
    page.heading(verdict, f"{result.checkpoint} ({what})", style)
    findings(page, result)
    page.labelled("Next", _next_command(result, repeated), wrap=False)
    page.labelled("Resume", [_RESUME[result.resume]] if result.resume else [])
    footer(page, result)
    if result.model_class:
        source = f" from {result.against}" if result.against else ""
        page.labelled(
            "Checked",
            [f"as {result.model_class}{source}, on transformers {result.transformers_version}"],
        )


def _next_command(result: VerifyResult, repeated: Sequence[str]) -> list[str]:
    fixes = [
        finding.fix
        for finding in result.findings
        if finding.fix and finding.fix.kind != "advice" and finding.severity != "note"
        if finding.fix.kind == "lossless" or finding.severity == "error"
    ]
    if not fixes or result.layout == "memory":
        return []
    flags = list(dict.fromkeys(flag for fix in fixes for flag in fix.flags))
    name = os.path.basename(os.path.abspath(result.checkpoint))
    name = re.sub(r"\.(safetensors|pt|pth|bin|ckpt)$", "", name)
    ending = "" if result.model_class or os.path.isdir(result.checkpoint) else ".safetensors"
    words = ["ckptdiff", "repair", _argument(result.checkpoint)]
    words += ["--against", _argument(result.against)] if result.against else []
    words += [*repeated, *flags, "-o", _argument(f"{name}-fixed{ending}")]
    # As a comment, so that the whole line can be pasted.
    return [
        f"{' '.join(map(shell_word, words))}   # "
        f"{'changes values: see above' if flags else 'loses nothing'}"
    ]


def _argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def repairs(page: Page, result: RepairResult) -> None:
    target = f"{result.checkpoint} -> {result.output}" if result.output else result.checkpoint
    if result.dry_run:
        outcome = "would verify" if result.ok else "errors would remain"
        page.heading("DRY RUN", f"{target} (nothing written; {outcome})")
    elif result.output is None:
        page.heading("NOT REPAIRED", f"{target} (nothing written)", "error")
    elif not result.ok:
        remain = count(len(errors_in(result.findings)), "error remains", "errors remain")
        page.heading("PARTLY REPAIRED", f"{target} ({remain})", "warning")
    else:
        verdict = "REPAIRED" if result.applied else "COPIED"
        page.heading(
            verdict, f"{target} (verified on transformers {result.transformers_version})", "good"
        )
    for finding in result.applied:
        page.heading("would fix" if result.dry_run else "fixed", finding.rule, "good")
        page.paragraph(finding.message)
        if finding.fix:
            page.paragraph(f"{'To do' if result.dry_run else 'Done'}: {finding.fix.summary}.")
    findings(page, result)
    if result.not_carried:
        page.labelled("Left out", [listing(result.not_carried, 12)])
    footer(page, result)


def findings(page: Page, result: Result) -> None:
    for finding in result.findings:
        if finding.severity != "note":
            page.heading(finding.severity, finding.rule, finding.severity)
            page.paragraph(finding.message)
            if fix := finding.fix:
                label = f"Fix with {' '.join(fix.flags)}" if fix.flags else "Fix"
                page.paragraph(f"{'Advice' if fix.kind == 'advice' else label}: {fix.summary}.")
    page.gap()


def footer(page: Page, result: Result) -> None:
    notes = [finding for finding in result.findings if finding.severity == "note"]
    page.labelled("Asked", [f.message for f in notes if f.rule == "requested-change"])
    page.labelled("Harmless", [f.message for f in notes if f.rule != "requested-change"])
    remarks(page, result)


def remarks(page: Page, result: Result) -> None:
    page.labelled("Info", result.notices)
    page.labelled("Skipped", [f"{skipped.check}: {skipped.reason}" for skipped in result.skipped])
