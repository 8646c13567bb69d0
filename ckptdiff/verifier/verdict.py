"""From an examination to the result of verify."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from ckptdiff.backends import Unavailable
from ckptdiff.checks.files.wrong_container import WRONG as WRONG_CONTAINER
from ckptdiff.checks.settings.refused_settings import STATE as INVALID_STATE
from ckptdiff.checks.training.strict_resume import REFUSED
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding, errors_in, passes
from ckptdiff.core.results import LoadReport, Mismatch, Resume, ServerCheck, VerifyResult
from ckptdiff.diagnosis import Case, Options
from ckptdiff.diagnosis.running import runnable
from ckptdiff.diagnosis.shared_rules import PARTIAL
from ckptdiff.diagnosis.state import Server
from ckptdiff.model import Model
from ckptdiff.verifier.deeper import deeper_checks
from ckptdiff.verifier.examination import Examination, by_severity, open_case
from ckptdiff.verifier.reference import misfits_with_reference, reference_config
from ckptdiff.verifier.siblings import with_sound_copy
from ckptdiff.verifier.source import summed_up
from ckptdiff.verifier.unread import list_unread

if TYPE_CHECKING:
    from ckptdiff.preflight import Data


def verify(
    checkpoint: Checkpoint,
    reference: Model | None,
    options: Options,
    *,
    strict: bool = False,
    data: Data | None = None,
) -> VerifyResult:
    case = open_case(checkpoint, reference, options)
    original = case.draft
    examination = (
        Examination(case).check_structure().check_source().check_values().check_behaviour()
    )
    findings = examination.check_source_behaviour().findings
    unloadable = any(finding.rule == WRONG_CONTAINER.name for finding in findings)
    resume = resume_of(case, findings)
    edits = options.config_edits if checkpoint.config else {}
    misfits = []
    with case.surviving("whether it loads into the --against model"):
        misfits = misfits_with_reference(examination, edits) if options.must_fit else []
    if config := reference_config(case, checkpoint.config, options.config_edits):
        original = replace(original, config=config)
        # Where MODEL's config has the same fault as the checkpoint's own, that is one cause.
        causes = {(f.rule, f.tensors) for f in examination.mended if f.tensors}
        shared = causes & {(f.rule, f.tensors) for f in misfits}
        findings = [
            _with_own_config(f, reference) if reference and (f.rule, f.tensors) in shared else f
            for f in findings
        ]
        findings = by_severity(
            [*findings, *(f for f in misfits if (f.rule, f.tensors) not in shared)]
        )
    elif reference and errors_in(misfits):
        findings = [_with_own_config(finding, reference) for finding in findings]
    load = None
    given = reference.name if reference else None
    model_class, against, judged_by = case.known.base or (None, given, None)
    try:
        view = case.view_of(original)
        model_class, judged_by = view.blueprint.class_name, view.backend.library
        against = (
            getattr(options.backend, "name", f"<{model_class}>") if options.backend else against
        )
        if not (unloadable or original.source.damage or view.blueprint.refusal):
            mismatched = [
                Mismatch(n, tuple(f), tuple(e)) for n, (f, e) in view.load.mismatched.items()
            ]
            load = LoadReport(view.load.missing, view.load.unexpected, mismatched)
    except Unavailable:
        pass  # the rules have said why
    if data:
        from ckptdiff.verifier.data import findings_in  # its readers are slow to import

        with case.surviving("the data"):
            of_data = findings_in(case, data)
            examination.ignored += [f for f in of_data if f.rule in options.ignore]
            findings = by_severity(
                [*findings, *(f for f in of_data if f.rule not in options.ignore)]
            )
    served = None
    if options.server:
        served, of_server = _served(case, options.server, findings)
        examination.ignored += [f for f in of_server if f.rule in options.ignore]
        findings = by_severity([*findings, *(f for f in of_server if f.rule not in options.ignore)])
    if options.backend and checkpoint.config:
        case.skip("its own config.json", "it was checked against the module instead")
    list_unread(case)
    if case.known.faithful_in:  # where transformers could not run it
        case.skipped = [each for each in case.skipped if each.check != "behaviour"]
    if checkpoint.format.exporter and not (errors_in(findings) or options.source):
        case.skip(
            "whether it matches the model that it was converted from", "--source MODEL does that"
        )
    elif case.known.behaviour is not None or case.known.faithful_in or served:
        pass
    elif (
        not (case.by_transformers and (case.has_model or case.is_adapter))
        or checkpoint.only_members
        or case.is_diffusion_lora
    ):
        case.skip("behaviour", "the model was not run")
    elif not (errors_in(findings) or options.runner):
        case.skip("behaviour", "the model was not run; --run does that")
    return VerifyResult(
        ok=passes(findings, strict),
        findings=with_sound_copy(findings, case),
        skipped=case.skipped,
        ignored=examination.ignored,
        notices=[
            *checkpoint.notices,
            *(options.source.notices if options.source else ()),
            *sorted(case.known.notices),
        ],
        behaviour=case.known.behaviour,
        checkpoint=checkpoint.location,
        layout=checkpoint.format.name,
        parts=checkpoint.parts,
        step=checkpoint.step,
        against=against,
        model_class=model_class,
        transformers_version=case.options.environment.version("transformers"),
        judged_by=judged_by,
        load=load,
        resume=resume,
        live=any(each.live for each in (case.stored, reference, options.source) if each)
        or bool(options.backend and options.backend.live),
        source=summed_up(case, [f for f in findings if not (served and f in of_server)]),
        server=served,
        deeper=[] if errors_in(findings) or data or served else deeper_checks(case),
    )


def _served(
    case: Case, server: Server, findings: list[Finding]
) -> tuple[ServerCheck | None, list[Finding]]:
    """An export stands for its source, which is what training made."""
    from ckptdiff.serving import check_server

    source, is_export = case.options.source, case.checkpoint.format.exporter is not None
    try:
        model = source.standard() if source and is_export else runnable(case)
        base = case.adapter.base if case.is_adapter else (source and source.base) or case.reference
        base = base if base and base.weights(values=False) else None
        checked = check_server(server, model, base)
    except (Unavailable, CkptdiffError) as reason:
        if not errors_in(findings):
            lead_in = (
                "--server needs to run the model here, but "
                if isinstance(reason, Unavailable)
                else ""
            )
            raise CkptdiffError(f"{lead_in}{reason}") from reason
        case.skip("the server", str(reason), failed=True)
        return None, []
    case.skipped += checked.skipped
    return checked.result, checked.findings


def resume_of(case: Case, findings: list[Finding]) -> Resume | None:
    """Whether training can be resumed from it. timeline asks this too."""
    if case.part_name != "model":
        return None
    if case.checkpoint.format is formats.LIGHTNING and "optimizer" not in case.checkpoint.parts:
        return "no" if errors_in(findings) else "weights-only"
    if case.training.writer is None:
        return None
    if errors_in(findings) or any(f.rule in (INVALID_STATE.name, REFUSED.name) for f in findings):
        return "no"
    if "optimizer" not in case.checkpoint.parts:
        return "weights-only"
    return "partly" if any(finding.rule == PARTIAL.name for finding in findings) else "yes"


def _with_own_config(finding: Finding, reference: Model) -> Finding:
    """Editing MODEL's config makes a sound copy, though not one that loads into MODEL."""
    fix = finding.fix
    if fix is None or not fix.edits_config or finding.severity != "error":
        return finding
    caveat = f"the copy will load with a config of its own, and not into {reference.name}"
    return replace(finding, fix=replace(fix, caveat="; ".join(filter(None, [caveat, fix.caveat]))))
