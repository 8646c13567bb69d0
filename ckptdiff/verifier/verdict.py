"""From an examination to the result of verify."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ckptdiff.backends import Unavailable
from ckptdiff.checks.files.wrong_container import WRONG as WRONG_CONTAINER
from ckptdiff.checks.settings.refused_settings import STATE as INVALID_STATE
from ckptdiff.checks.training.strict_resume import REFUSED
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import BEHAVIOUR_CHECK, Finding, by_severity, errors_in, passes
from ckptdiff.core.results import LoadReport, Mismatch, Resume, ServerCheck, VerifyResult
from ckptdiff.diagnosis import Case, Draft, Options
from ckptdiff.diagnosis.running import runnable
from ckptdiff.diagnosis.shared_rules import PARTIAL
from ckptdiff.diagnosis.state import Server
from ckptdiff.diagnosis.view import View
from ckptdiff.model import Model
from ckptdiff.verifier.deeper import deeper_checks
from ckptdiff.verifier.examination import Examination, open_case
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
    examination = Examination(case).check_structure().check_source().check_values()
    findings = examination.check_behaviour().check_source_behaviour().findings
    resume = resume_of(case, findings)
    unloadable = case.has_found(WRONG_CONTAINER) or original.source.damage

    config = reference_config(case, checkpoint.config, options.config_edits)
    findings = _with_misfits(examination, findings, has_other_config=bool(config))
    view = _view_as_stored(case, replace(original, config=config) if config else original)
    given = reference.name if reference else None
    model_class, against, judged_by = case.known.base or (None, given, None)
    if view:
        model_class, judged_by = view.blueprint.class_name, view.backend.library
    if view and options.backend:
        against = getattr(options.backend, "name", f"<{model_class}>")
    load = _load_of(view) if view and not unloadable else None

    if data:
        from ckptdiff.verifier.data import findings_in  # its readers are slow to import

        with case.surviving("the data"):
            findings += examination.not_ignored(findings_in(case, data))
    served, of_server = _served(case, options.server, findings) if options.server else (None, [])
    every = by_severity([*findings, *examination.not_ignored(of_server)])
    _list_unchecked(case, has_errors=bool(errors_in(every)), was_served=served is not None)
    return VerifyResult(
        ok=passes(every, strict),
        findings=with_sound_copy(every, case),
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
        source=summed_up(case, findings),
        server=served,
        deeper=[] if errors_in(every) or data or served else deeper_checks(case),
    )


def _with_misfits(
    examination: Examination, findings: list[Finding], has_other_config: bool
) -> list[Finding]:
    """Adds what keeps the checkpoint from loading into MODEL, if that has another config."""
    case, reference = examination.case, examination.case.reference
    edits = case.options.config_edits if case.checkpoint.config else {}
    misfits = []
    with case.surviving("whether it loads into the --against model"):
        misfits = misfits_with_reference(examination, edits) if case.options.must_fit else []
    if reference is None or not misfits:
        return findings
    if not has_other_config:
        return [_with_own_config(f, reference) if errors_in(misfits) else f for f in findings]
    # Where MODEL's config has the same fault as the checkpoint's own, that is one cause.
    causes = {(f.rule, f.tensors) for f in examination.fixed if f.tensors}
    shared = causes & {(f.rule, f.tensors) for f in misfits}
    own = [_with_own_config(f, reference) if (f.rule, f.tensors) in shared else f for f in findings]
    return [*own, *(f for f in misfits if (f.rule, f.tensors) not in shared)]


def _view_as_stored(case: Case, original: Draft) -> View | None:
    """None if there is no model to build; the rules have said why."""
    with suppress(Unavailable):
        view = case.view_of(original)
        _ = view.blueprint
        return view
    return None


def _load_of(view: View) -> LoadReport | None:
    with suppress(Unavailable):
        if not view.blueprint.refusal:
            shapes = view.load.mismatched.items()
            mismatched = [Mismatch(n, tuple(found), tuple(wanted)) for n, (found, wanted) in shapes]
            return LoadReport(view.load.missing, view.load.unexpected, mismatched)
    return None


def _list_unchecked(case: Case, has_errors: bool, was_served: bool) -> None:
    checkpoint, options = case.checkpoint, case.options
    if options.backend and checkpoint.config:
        case.skip("its own config.json", "it was checked against the module instead")
    list_unread(case)
    if case.known.faithful_in:  # where transformers could not run it
        case.skipped = [each for each in case.skipped if each.check != BEHAVIOUR_CHECK]
    if checkpoint.format.exporter and not (has_errors or options.source):
        if not options.traced:
            check = "whether it matches the model that it was converted from"
            case.skip(check, "--source MODEL does that")
    elif not (case.known.behaviour or case.known.faithful_in or was_served):
        could_run = case.by_transformers and (case.has_model or case.is_adapter)
        if not could_run or checkpoint.only_members or case.is_diffusion_lora:
            case.skip(BEHAVIOUR_CHECK, "the model was not run")
        elif not (has_errors or options.runner):
            case.skip(BEHAVIOUR_CHECK, "the model was not run; --run does that")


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
