"""An error's text beside what verify finds in the checkpoint. Where both speak, the files win."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.core.findings import errors_in
from ckptdiff.core.results import VerifyResult
from ckptdiff.core.run_results import ExplainResult
from ckptdiff.diagnosis import advice
from ckptdiff.diagnosis.shared_rules import UNCHECKED
from ckptdiff.explainer.small_files import raises
from ckptdiff.explainer.text import cleaned, unwrapped_lines

_MOST_NAMES = 50
_IN_THE_CALL = advice(
    "the files are sound, so the call that loads them gives that size: leave the argument out, or "
    "start a new head on purpose with ignore_mismatched_sizes=True"
)


def beside_verify(text: ExplainResult, files: VerifyResult, error: str) -> ExplainResult:
    errors = errors_in(files.findings)
    warnings = [
        finding
        for finding in files.findings
        if finding.severity == "warning" and finding.rule != UNCHECKED.name
    ]
    found = {finding.rule for finding in (*errors, *warnings)}
    explained = {name for finding in errors for name in finding.tensors}
    sentence = unwrapped_lines(cleaned(error))
    causes = [each.rule for each in (*errors, *warnings) if raises(each, sentence)]
    kept = [
        finding
        for finding in text.findings
        if finding.rule not in found
        if not ((errors or causes) and finding.evidence.get("from_wording"))
        if not (finding.tensors and explained.issuperset(finding.tensors))
    ]
    if not errors:  # the config has those values already
        kept = [replace(f, fix=_IN_THE_CALL) if f.fix and f.fix.edits_config else f for f in kept]
    inferred = list(text.inferred)
    named = any(
        name in error for each in (*errors, *warnings) for name in each.tensors[:_MOST_NAMES]
    )
    if causes:
        named = True
        inferred.append(f"This is the error that {causes[0]} leads to.")
    if found and not (text.ok or named):
        inferred.append("Nothing in the text ties those findings to this error.")
    said = f"show {', '.join(sorted(found))}, as described above" if found else "show no fault"
    unchecked = (
        f"Of {files.checkpoint}: {f.message}" for f in files.findings if f.rule == UNCHECKED.name
    )
    return replace(
        text,
        ok=text.ok or named,
        findings=[*errors, *kept, *warnings],
        observed=[*text.observed, f"The files of {files.checkpoint} {said}.", *unchecked],
        inferred=inferred,
        notices=[*text.notices, *files.notices],
        skipped=[*text.skipped, *(each for each in files.skipped if each not in text.skipped)],
        checkpoint=files.checkpoint,
        verified=files,
    )
