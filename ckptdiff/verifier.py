"""Runs the rules over a checkpoint, in order, making each fix on a draft as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ckptdiff.checkpoint import Checkpoint, Config, is_optimizer
from ckptdiff.checks import FIRST_VALUE_CHECK, all_rules, checks, rules_of
from ckptdiff.checks.damaged_files import found_while_reading
from ckptdiff.checks.resume_files import PARTIAL
from ckptdiff.checks.wrong_container import WRONG as WRONG_CONTAINER
from ckptdiff.diagnosis import Case, Diagnosis, Options
from ckptdiff.errors import CkptdiffError, DamagedFile, NotACheckpoint
from ckptdiff.expected import Unavailable, library_version
from ckptdiff.expected.config_edits import without
from ckptdiff.findings import SEVERITIES, Finding, Fix, errors_in, passes
from ckptdiff.loaders import open_folder
from ckptdiff.loaders.reference import Reference
from ckptdiff.loaders.runs import is_numbered, numbered_folders
from ckptdiff.names import count, listing
from ckptdiff.preflight import Data, check_data
from ckptdiff.results import LoadReport, Mismatch, Resume, VerifyResult

_MOST_FULL_CHECKS_OF_SIBLINGS = 3


@dataclass
class Examination:
    case: Case
    found: list[Diagnosis] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return by_severity([diagnosis.finding for diagnosis in self.found])

    @property
    def mended(self) -> list[Finding]:
        return [diagnosis.finding for diagnosis in self.found if diagnosis.mended]

    @property
    def unmended(self) -> list[Diagnosis]:
        return [diagnosis for diagnosis in self.found if not diagnosis.mended]

    def check_structure(self) -> Examination:
        return self._run(lambda order: order < FIRST_VALUE_CHECK)

    def check_values(self) -> Examination:
        if self.case.options.shapes_only:
            self.case.skip("values", "--shapes-only")
            return self
        return self._run(lambda order: order >= FIRST_VALUE_CHECK)

    def _run(self, wanted: Callable[[int], bool]) -> Examination:
        for check in checks():
            names = {rule.name for rule in rules_of(check)}
            ignored = check.ORDER >= FIRST_VALUE_CHECK and names <= self.case.options.ignore
            if wanted(check.ORDER) and not ignored:
                while not self._attempt(check, ", ".join(sorted(names))):
                    pass
        return self

    def _attempt(self, check: Any, rules: str) -> bool:
        """False if it met a damaged file, and is worth running again on the others."""
        case = self.case
        try:
            for diagnosis in check.check(case):
                self._take(diagnosis)
        except DamagedFile as damage:
            if not any(d.finding.evidence.get("file") == damage.file for d in self.found):
                self.found.append(found_while_reading(damage))
            if case.set_aside(damage.file):
                case.skip(f"the values in {damage.file}", "it is damaged")
                return False
            case.skip(rules, f"{damage.file} is damaged")
        except Unavailable as reason:
            if case.has_model:
                case.skip(rules, str(reason))
            elif not (case.is_adapter or is_optimizer(case.part_name)):
                case.skip("names and shapes", str(reason))
        return True

    def _take(self, diagnosis: Diagnosis) -> None:
        case, finding = self.case, diagnosis.finding
        case.settled.update(diagnosis.settles)
        if finding.rule in case.options.ignore:
            case.settled.update(case.model_names(finding.tensors))
        elif diagnosis.mended or all(finding != known.finding for known in self.found):
            case.draft = diagnosis.mended or case.draft
            self.found.append(diagnosis)


def by_severity(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def open_case(
    checkpoint: Checkpoint, reference: Reference | None, options: Options, *, own_config_first: bool
) -> Case:
    """verify holds a checkpoint against MODEL; repair builds on the checkpoint's own config."""
    own = checkpoint.config
    part = checkpoint.part(options.part)
    if not (part.tensors or part.damage or checkpoint.owns_folder or own or reference):
        raise NotACheckpoint(f"{checkpoint.location} holds no tensors")
    if is_optimizer(options.part or checkpoint.parts[0]):
        return Case(checkpoint, None, None, options, foreign_config=False)
    if reference is None or (own is not None and own_config_first):
        return Case(checkpoint, own, reference, options, foreign_config=False)
    config = _with_own_task(reference.config, own)
    return Case(checkpoint, config, reference, options, foreign_config=own is not None)


def _with_own_task(base: Config, own: Config | None) -> Config:
    """A fine-tune that gave its base model another head is held against the base with that head."""
    if not own or own.get("model_type") != base.get("model_type") or not own.get("architectures"):
        return base
    if own["architectures"] == base.get("architectures"):
        return base
    task = ("architectures", "id2label", "label2id", "num_labels", "_num_labels")
    return {k: v for k, v in base.items() if k not in task} | {k: own[k] for k in task if k in own}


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
    if errors_in(findings):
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


def with_sound_copy(findings: list[Finding], case: Case) -> list[Finding]:
    """Where values are lost for good, point to a checkpoint of the same run that has them."""
    lost = {name for name, rule in all_rules().items() if rule.loses_values}
    hopeless = [
        finding
        for finding in errors_in(findings)
        if finding.rule in lost and finding.fix and finding.fix.kind == "advice"
    ]
    sound = _sound_sibling(case, hopeless) if hopeless else None
    if sound is None:
        return findings
    step = f" (step {sound.step:,})" if sound.step is not None else ""
    fix = Fix("advice", f"use {sound.location}{step}, the newest sound checkpoint of this run")
    return [
        replace(f, fix=fix, evidence={**f.evidence, "sound_copy": sound.location})
        if f in hopeless
        else f
        for f in findings
    ]


def _sound_sibling(case: Case, hopeless: list[Finding]) -> Checkpoint | None:
    folder = case.checkpoint.folder
    run = folder.parent if is_numbered(folder) else folder
    suspects = [name for finding in hopeless for name in finding.tensors][:8]
    options = replace(case.options, flags=frozenset(), weights=None, renames={})
    full_checks = 0
    for sibling in reversed(numbered_folders(run) if run else []):
        try:
            other = open_folder(sibling) if sibling.name != folder.name else None
            if other is None or other.part(options.part).damage:
                continue
            candidate = open_case(other, case.reference, options, own_config_first=True)
            examination = Examination(candidate).check_structure()
            # A look at the same few tensors rules most out without reading them whole.
            if errors_in(examination.findings) or any(
                s.non_finite for s in candidate.scans(suspects).values()
            ):
                continue
            if not errors_in(examination.check_values().findings):
                return other
        except CkptdiffError:
            continue
        full_checks += 1
        if full_checks == _MOST_FULL_CHECKS_OF_SIBLINGS:
            break
    return None
