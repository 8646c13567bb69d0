"""The reports of verify and repair."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from ckptdiff.core import formats
from ckptdiff.core.files import free_name
from ckptdiff.core.findings import (
    Finding,
    errors_in,
    evidence_in,
    failures_in,
    serious_in,
    settings_to_keep,
)
from ckptdiff.core.names import as_argument, command_line, count, listing, option
from ckptdiff.core.results import RepairResult, Result, VerifyResult
from ckptdiff.report.behaviour import on_its_own, run_in_short
from ckptdiff.report.page import Page

_WEIGHT_ENDING = re.compile(r"\.(safetensors|bin|ckpt|pth?(\.tar)?)$")
RESUME = {
    "yes": "training can be resumed from it",
    "partly": "training can be resumed from it, with the losses named above",
    "weights-only": "from the weights only: no optimizer was saved",
    "no": "will fail until it is repaired",
}


def description(layout: str, parts: Sequence[str], step: int | None) -> str:
    facts = [formats.BY_NAME[layout].label, *(parts if parts[1:] else ())]
    return ", ".join(facts if step is None else [*facts, f"step {step:,}"])


def verification(
    page: Page, result: VerifyResult, repeated: Sequence[str] = (), every_note: bool = False
) -> None:
    """`repeated` are the user's own options that a repair needs too."""
    verdict, style = _verdict(result)
    what = f"{result.checkpoint} ({description(result.layout, result.parts, result.step)})"
    source = f" from {result.against}" if result.against else ""
    checked = (
        [f"as {result.model_class}{source}, on {result.judged_by}"] if result.model_class else []
    )
    if verdict == "OK" and not every_note:
        page.heading(verdict, ", checked ".join([what, *checked]), style, whole=True)
        _in_short(page, result, repeated)
        return
    page.heading(verdict, what, style)
    findings(page, result)
    step = next_step(result, repeated)
    page.labelled("Next", step, wrap=False)
    page.labelled("Deeper", [] if step else deeper(result, repeated), wrap=False)
    for label, text in _answers(result).items():
        page.labelled(label, [text])
    on_its_own(page, result.behaviour, result.against)
    footer(page, result, every_note)
    page.labelled("Checked", checked)


def _verdict(result: VerifyResult) -> tuple[str, str]:
    """With its style."""
    errors = errors_in(result.findings)
    if result.error:
        return "NOT FULLY CHECKED", "warning"
    if not errors:
        is_undecided = result.server and result.server.same is None
        return (
            ("OK, BUT THE SERVER IS UNDECIDED", "warning")
            if is_undecided and result.ok
            else without_errors(result)
        )
    if all(finding.rule.startswith("data-") for finding in errors):
        return "THE DATA DOES NOT FIT", "error"
    if all(finding.rule.startswith("server-") for finding in errors):
        return "THE SERVER DIFFERS", "error"
    kinds = {finding.fix.kind if finding.fix else "advice" for finding in errors}
    if kinds == {"lossless"}:
        return "BROKEN, REPAIRABLE", "error"
    return "BROKEN" if "advice" in kinds else "BROKEN, REPAIRABLE WITH A FLAG", "error"


def without_errors(result: Result) -> tuple[str, str]:
    if not any(finding.severity == "warning" for finding in result.findings):
        return "OK", "good"
    return (
        ("FAILED: STRICT, WITH WARNINGS", "error")
        if result.exit_code == 1
        else ("OK, WITH WARNINGS", "warning")
    )


def _answers(result: VerifyResult) -> dict[str, str]:
    """To the further questions, by their labels."""
    found = {"Verdict": result.source.summary} if result.source else {}
    if server := result.server:
        found["Server"] = f"{server.model}, at {server.url}: {server.summary}"
    if result.resume:
        unchecked = result.resume in ("yes", "partly") and not result.model_class
        proviso = ", if it fits your model: that was not checked" if unchecked else ""
        found["Resume"] = RESUME[result.resume] + proviso
    return found


def _in_short(page: Page, result: VerifyResult, repeated: Sequence[str]) -> None:
    """Three lines at most, none of them wrapped."""
    answers = _answers(result) | (
        {"Run": run_in_short(result.behaviour, result.against)} if result.behaviour else {}
    )
    # The first has a line of its own, and any others share one.
    for group in filter(None, ([*answers][:1], [*answers][1:])):
        said = (answers[n] if n == group[0] else f"{n.lower()}: {answers[n]}" for n in group)
        page.labelled(group[0], ["; ".join(said)], wrap=False)
    unchecked = listing(list(dict.fromkeys(each.check for each in result.skipped)), 3)
    clauses = [f"not checked: {unchecked}" if unchecked else "nothing"]
    if result.ignored:
        clauses.append(f"ignored: {', '.join(dict.fromkeys(f.rule for f in result.ignored))}")
    clauses += [f"settings from {result.settings_file}"] if result.settings_file else []
    notes = len(result.findings) + len(result.notices)
    more = f"--all shows {count(notes, 'note') if notes else 'why'}"
    page.labelled(
        "Skipped", ["; ".join([*clauses, more] if notes or result.skipped else clauses)], wrap=False
    )
    page.labelled("Deeper", deeper(result, repeated)[:1] if len(answers) < 2 else [], wrap=False)


def next_step(result: VerifyResult, repeated: Sequence[str] = ()) -> list[str]:
    return _next_for_export(result) or _next_command(result, repeated)


def deeper(result: VerifyResult, repeated: Sequence[str] = ()) -> list[str]:
    return [
        command_line("verify", *check.arguments, *repeated, comment=check.question)
        for check in result.deeper
    ]


def _next_for_export(result: VerifyResult) -> list[str]:
    if (source := result.source) is None or result.live:
        return []
    checkpoint, base = as_argument(result.checkpoint), option("--against", source.name)
    if source.adapter and evidence_in(result.findings, "merge_again"):
        merge = ["repair", as_argument(source.adapter), *base, "--merge-adapter"]
        return [command_line(*merge, *settings_to_keep(result.findings), *_output(result, "fixed"))]
    if evidence_in(result.findings, "tokenizer_from"):
        return [command_line("repair", checkpoint, *base, *_output(result, "fixed"))]
    if evidence_in(result.findings, "can_run"):
        sources = [*option("--source", source.name), *option("--adapter", source.adapter)]
        return [command_line("verify", checkpoint, *sources, "--run")]
    return []


def merge_command(result: VerifyResult) -> list[str]:
    """For an adapter whose base has to be set up first, which a merge does by itself."""
    if not evidence_in(result.findings, "merge_sets_up"):
        return []
    words = ["repair", as_argument(result.checkpoint), *option("--against", result.against)]
    words += ["--merge-adapter", *_output(result, "merged")]
    return [command_line(*words, comment="resizes the base and merges")]


def _output(result: VerifyResult, suffix: str) -> list[str]:
    name = os.path.basename(os.path.abspath(result.checkpoint))
    name = name.removesuffix(formats.BY_NAME[result.layout].ending or "")
    return option("-o", free_name(f"{name}-{suffix}"))


def _next_command(result: VerifyResult, repeated: Sequence[str]) -> list[str]:
    """Only fixes with evidence: pasted as it stands, it must leave the model no worse."""
    serious = serious_in(result.findings)
    fixes = [
        finding.fix
        for finding in serious
        if finding.fix and finding.fix.witness
        if finding.fix.kind == "lossless" or finding.severity == "error"
    ]
    blocked = evidence_in(serious, "blocks_repair")
    if not fixes or blocked or result.live or failures_in(result.skipped):
        return []
    flags = list(dict.fromkeys(flag for fix in fixes for flag in fix.flags))
    name = os.path.basename(os.path.abspath(result.checkpoint))
    match = _WEIGHT_ENDING.search(name)
    name = name[: match.start()] if match else name
    ending = ""
    # A state dict as MODEL, or timm's training file, gives the copy no config for a folder.
    by_state_dict = _WEIGHT_ENDING.search((result.against or "").removesuffix(".index.json"))
    has_config = result.model_class and not (result.judged_by or "").startswith("timm")
    if by_state_dict or not (has_config or os.path.isdir(result.checkpoint)):
        ending = match[0] if match else ".safetensors"
    words = ["repair", as_argument(result.checkpoint), *option("--against", result.against)]
    words += ["--run"] if result.behaviour or {"--text", "--device"} & {*repeated} else []
    words += [*repeated, *flags, *option("-o", free_name(f"{name}-fixed", ending))]
    if any(finding.fix not in fixes for finding in errors_in(serious)):
        promise = "fixes only a part: see above"
    elif flags:
        promise = "changes values: see above"
    elif any(fix.caveat for fix in fixes):
        promise = "keeps every value; see the caveat above"
    elif bool(match) != bool(ending) and result.parts[1:]:
        promise = f"loses nothing of the model; leaves out {listing(result.parts[1:])}"
    else:
        promise = "loses nothing"
    return [command_line(*words, comment=promise)]


def repairs(page: Page, result: RepairResult) -> None:
    target = f"{result.checkpoint} -> {result.output}" if result.output else result.checkpoint
    if result.dry_run:
        problem = "not fully checked" if result.error else "errors would remain"
        outcome = "would verify" if result.ok else problem
        page.heading("DRY RUN", f"{target} (nothing written; {outcome})")
    elif result.output is None:
        page.heading(
            "NOT REPAIRED", f"{target} (nothing written; what is left to do is below)", "error"
        )
    elif not result.ok:
        remain = count(len(errors_in(result.findings)), "error remains", "errors remain")
        page.heading("PARTLY REPAIRED", f"{target} ({remain})", "warning")
    else:
        merged = evidence_in(result.applied, "merged")
        verdict, style = "MERGED" if merged else "REPAIRED" if result.applied else "COPIED", "good"
        checked = f"verified on {result.judged_by}"
        if result.model_class is None:
            checked = "its files and values are sound; it was not checked against any model"
        if result.fits_model is False:
            verdict, style = "WRITTEN, BUT DOES NOT FIT THE MODEL", "warning"
        elif any(f.fix and (f.fix.caveat or not result.model_class) for f in result.applied):
            verdict, style = f"{verdict}, WITH A CAVEAT", "warning"
        elif merged and any(finding.severity == "warning" for finding in result.findings):
            verdict, style = "MERGED, WITH WARNINGS", "warning"
        page.heading(verdict, f"{target} ({checked})", style)
    for finding in result.applied:
        if finding.rule == "requested-change":
            page.heading("to change" if result.dry_run else "changed", "as you asked", "good")
        else:
            page.heading("would fix" if result.dry_run else "fixed", _title(finding), "good")
        page.paragraph(finding.message)
        if finding.fix:
            page.paragraph(f"{'To do' if result.dry_run else 'Done'}: {finding.fix.summary}.")
            if finding.fix.witness and finding.rule != "requested-change":
                page.paragraph(f"Evidence: {finding.fix.witness}.")
    findings(page, result)
    if result.loss_after is not None:
        before = (
            "it could not be run" if result.loss_before is None else f"{result.loss_before:.2f}"
        )
        page.labelled("Loss", [f"{result.loss_after:.2f}; before, {before}"])
    if result.not_carried:
        page.labelled("Left out", [listing(result.not_carried, 12)])
    footer(page, result)


def findings(page: Page, result: Result) -> None:
    for finding in result.findings:
        if finding.severity != "note":
            page.heading(finding.severity, _title(finding), finding.severity)
            page.paragraph(finding.message)
            if fix := finding.fix:
                label = f"Fix with {' '.join(fix.flags)}" if fix.flags else "Fix"
                page.paragraph(f"{'Advice' if fix.kind == 'advice' else label}: {fix.summary}.")
                page.verbatim("\n".join(finding.evidence.get("lines") or ()).splitlines())
                if fix.caveat:
                    page.paragraph(f"Caveat: {fix.caveat}.")
    page.gap()


def _title(finding: Finding) -> str:
    place = "/".join(filter(None, (getattr(finding, "path", None), finding.part)))
    place = getattr(finding, "where", place)
    return f"{finding.rule}, in {place}" if place else finding.rule


# What does no harm here may be the very cause in another release or program.
_NOTE_LABELS = {"requested-change": "Asked", "cache-off": "Slow", "adapter-base-setup": "To load"}
_NOTE_LABELS |= dict.fromkeys(
    ("version-dependent", "format-metadata-missing", "tokenizer-truncates", "adapter-unexported"),
    "Versions",
)


def footer(page: Page, result: Result, every_note: bool = True) -> None:
    notes = [finding for finding in result.findings if finding.severity == "note"]
    shown = ("Asked", "Slow", *(("To load", "Versions", "Harmless") if every_note else ()))
    for label in shown:
        own = (f for f in notes if _NOTE_LABELS.get(f.rule, "Harmless") == label)
        page.labelled(label, [f"{f.part}: {f.message}" if f.part else f.message for f in own])
    if folded := sum(_NOTE_LABELS.get(f.rule, "Harmless") not in shown for f in notes):
        page.labelled(
            "Notes",
            [f"{folded:,} hidden (harmless, or about other library versions); --all shows them"],
        )
    remarks(page, result)


def remarks(page: Page, result: Result) -> None:
    used = [f"the settings in {result.settings_file} were used"] if result.settings_file else []
    page.labelled("Info", [*used, *result.notices])
    failures = failures_in(result.skipped)
    page.labelled("Failed", [f"could not check {each.check}: {each.reason}" for each in failures])
    page.labelled("Skipped", [f"{s.check}: {s.reason}" for s in result.skipped if not s.failed])
    page.labelled("Ignored", [f"{f.severity} {_title(f)}: {f.message}" for f in result.ignored])
