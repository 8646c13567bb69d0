"""From an examination to the result of verify."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckptdiff.checkpoint import Checkpoint
from ckptdiff.checks.refused_settings import STATE as INVALID_STATE
from ckptdiff.checks.resume_files import PARTIAL
from ckptdiff.checks.wrong_container import WRONG as WRONG_CONTAINER
from ckptdiff.diagnosis import Case, Options
from ckptdiff.expected import Unavailable, library_version
from ckptdiff.expected.config_edits import without
from ckptdiff.findings import Finding, errors_in, passes
from ckptdiff.loaders.reference import Reference
from ckptdiff.loaders.runs import numbered_folders
from ckptdiff.names import count, listing
from ckptdiff.preflight import Data, check_data
from ckptdiff.results import LoadReport, Mismatch, Resume, VerifyResult
from ckptdiff.verifier.examination import Examination, by_severity, open_case
from ckptdiff.verifier.siblings import with_sound_copy


def verify(
    checkpoint: Checkpoint,
    reference: Reference | None,
    options: Options,
    *,
    strict: bool = False,
    data: Data | None = None,
) -> VerifyResult:
    case = open_case(checkpoint, reference, options, own_config_first=False)
    original = case.draft
    findings = Examination(case).check_structure().check_values().findings
    checked = (case.part_name, "optimizer" if case.part_name == "model" else None)
    if others := [name for name in checkpoint.parts if name not in checked]:
        case.skip(f"the values of {listing(others)}", "choose a part with --part")
    if checkpoint.owns_folder and (inner := numbered_folders(checkpoint.folder)):
        case.skip(
            f"the {count(len(inner), 'checkpoint')} inside it", "ckptdiff timeline checks them"
        )
    unloadable = any(finding.rule == WRONG_CONTAINER.name for finding in findings)
    if case.foreign_config:
        findings = by_severity([*findings, *_own_config_faults(checkpoint, case, findings)])
    load = None
    model_class, against = case.checked_as or (None, reference.name if reference else None)
    try:
        view = case.view_of(original)
        model_class = view.blueprint.class_name
        if not (unloadable or original.source.damage or view.blueprint.refusal):
            mismatched = [
                Mismatch(n, tuple(f), tuple(e)) for n, (f, e) in view.load.mismatched.items()
            ]
            load = LoadReport(view.load.missing, view.load.unexpected, mismatched)
    except Unavailable:
        pass  # the rules have said why
    resume = _resume(case, findings)
    if data:
        findings = by_severity([*findings, *check_data(case, data)])
    return VerifyResult(
        ok=passes(findings, strict),
        findings=with_sound_copy(findings, case),
        skipped=case.skipped,
        notices=checkpoint.notices,
        checkpoint=checkpoint.location,
        layout=checkpoint.layout,
        parts=checkpoint.parts,
        step=checkpoint.step,
        against=against,
        model_class=model_class,
        transformers_version=library_version("transformers"),
        load=load,
        resume=resume,
    )


def _resume(case: Case, findings: list[Finding]) -> Resume | None:
    if case.training.writer is None or case.part_name != "model":
        return None
    if errors_in(findings) or any(finding.rule == INVALID_STATE.name for finding in findings):
        return "no"
    if "optimizer" not in case.checkpoint.parts:
        return "weights-only"
    return "partly" if any(finding.rule == PARTIAL.name for finding in findings) else "yes"


def _own_config_faults(
    checkpoint: Checkpoint, case: Case, known: list[Finding]
) -> Iterator[Finding]:
    """Fitting MODEL is no help to someone who loads the folder with the config that is in it."""
    incidental = ("_name_or_path", "transformers_version", "use_cache")
    assert case.reference and checkpoint.config
    if without(checkpoint.config, incidental) == without(case.reference.config, incidental):
        return
    options = replace(case.options, shapes_only=True)
    own = open_case(checkpoint, case.reference, options, own_config_first=True)
    rules = {finding.rule for finding in known}
    for finding in errors_in(Examination(own).check_structure().findings):
        if finding.rule not in rules:
            message = f"With its own config.json instead of MODEL's: {finding.message}"
            yield replace(finding, severity="warning", message=message)
