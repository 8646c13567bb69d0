from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ckptdiff import verifier
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding, by_severity, errors_in, passes
from ckptdiff.core.results import VerifyResult
from ckptdiff.diagnosis import Options
from ckptdiff.model import Model, reference_for
from ckptdiff.several.parts import chosen, joined, summed_up
from ckptdiff.verifier.members import options_for_member, refuse_edits

if TYPE_CHECKING:
    from ckptdiff.preflight import Data


def verify(
    checkpoint: Checkpoint,
    reference: Model | None,
    options: Options,
    strict: bool,
    data: Data | None,
) -> VerifyResult:
    asked = options.part
    checkpoint, part = chosen(checkpoint, asked)
    options = replace(options, part=part)
    if not checkpoint.members:
        reference = reference_for(checkpoint, reference)
        return verifier.verify(checkpoint, reference, options, strict=strict, data=data)
    refuse_edits(checkpoint, options)
    if data and checkpoint.only_members:
        raise CkptdiffError(
            f"--data needs one model; choose it with --part {min(checkpoint.members)}"
        )
    whole = verifier.verify(checkpoint, reference, options, strict=strict, data=data)
    parts = {}
    for name, opener in checkpoint.members.items():
        member = opener()
        own = reference_for(member, reference, inside=True)
        parts[name] = verifier.verify(member, own, options_for_member(options), strict=strict)
    result = summed_up(whole, parts, None if checkpoint.only_members else "model")
    results = [each for each in (whole, *parts.values()) if each.model_class]
    return replace(
        result,
        parts=checkpoint.every_part,
        model_class=joined(each.model_class for each in results),
        judged_by=joined(each.judged_by for each in results),
        resume="no" if result.resume and errors_in(result.findings) else result.resume,
        deeper=[] if errors_in(result.findings) else result.deeper,
    )


def with_findings(
    result: VerifyResult, more: list[Finding], options: Options, strict: bool
) -> VerifyResult:
    """Those that came to light while its inputs were chosen."""
    shown = [finding for finding in more if finding.rule not in options.ignore]
    return replace(
        result,
        ok=result.ok and passes(shown, strict),
        findings=by_severity([*result.findings, *shown]),
        ignored=[*result.ignored, *(finding for finding in more if finding not in shown)],
    )
