"""Runs the rules over a checkpoint, in order, making each fix on a draft as it goes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckptdiff.backends import Unavailable
from ckptdiff.checks import (
    BEHAVIOUR,
    FILES,
    FIT,
    SERVING,
    SIDE_FILES,
    SOURCE,
    SOURCE_BEHAVIOUR,
    VALUES,
    rules_of,
)
from ckptdiff.checks.settings.unbuildable_model import INVALID
from ckptdiff.convert.quantized import unpack
from ckptdiff.convert.trainers import translate
from ckptdiff.core.checkpoint import Checkpoint, is_optimizer
from ckptdiff.core.config_edits import flat_fields, without
from ckptdiff.core.errors import CkptdiffError, DamagedFile, NotACheckpoint
from ckptdiff.core.findings import (
    BEHAVIOUR_CHECK,
    VALUES_CHECK,
    Finding,
    Skipped,
    by_severity,
    errors_in,
)
from ckptdiff.diagnosis import Case, Check, Diagnosis, Effects, Known, Options, advice
from ckptdiff.diagnosis.config_fix import as_flags
from ckptdiff.diagnosis.damage import found_while_reading
from ckptdiff.diagnosis.shared_rules import UNCHECKED
from ckptdiff.model import Model
from ckptdiff.verifier.doubts import skip_if_hub_cache_incomplete
from ckptdiff.verifier.unproven_fixes import (
    Objection,
    Step,
    objection_to,
    objection_to_borrowed_config,
)


@dataclass
class Examination:
    case: Case
    found: list[Diagnosis] = field(default_factory=list)
    ignored: list[Finding] = field(default_factory=list)
    _default_fixes: list[Step] = field(default_factory=list)
    _objection: Objection | None = None

    @property
    def findings(self) -> list[Finding]:
        return by_severity([diagnosis.finding for diagnosis in self.found])

    @property
    def fixed(self) -> list[Finding]:
        return [diagnosis.finding for diagnosis in self.found if diagnosis.fixed]

    @property
    def unfixed(self) -> list[Diagnosis]:
        return [diagnosis for diagnosis in self.found if not diagnosis.fixed]

    def check_structure(self) -> Examination:
        return self._run(FILES)._fit_with_evidence()._run(SIDE_FILES)

    def _fit_with_evidence(self) -> Examination:
        """A fix that the values do not bear out becomes a question, and the rest is found anew."""
        case = self.case
        start = case.draft, case.known, list(case.skipped), list(self.found), list(self.ignored)
        self._default_fixes = []
        self.check_fit()
        if any(diagnosis.blocks_repair for diagnosis in self.unfixed):
            return self  # the user has a question to answer already
        with case.surviving("the evidence for the fixes"), suppress(DamagedFile, Unavailable):
            self._objection = objection_to(case, self._default_fixes)
        if self._objection:
            case.draft, case.known, case.skipped, self.found, self.ignored = start
            self.check_fit()
        return self

    def check_borrowed_config(self) -> None:
        """For an output that will be a model folder."""
        with suppress(DamagedFile, Unavailable):
            unfixed = [each.finding for each in self.unfixed if not each.blocks_repair]
            if asked := objection_to_borrowed_config(self.case, unfixed):
                self.found = [asked.question if d.finding == asked.to else d for d in self.found]

    def check_fit(self) -> Examination:
        return self._run(FIT)

    def check_source(self) -> Examination:
        """Before the values, as it scans some of them on the way."""
        case = self.case
        if case.options.source is None:
            return self
        if case.draft.source.damage or not case.draft.tensors:
            case.skip(f"whether it is {case.options.source.name}", "its weights cannot be read")
            return self
        skipped, found, ignored = len(case.skipped), len(self.found), len(self.ignored)
        self._run(SOURCE)
        findings = [*(each.finding for each in self.found[found:]), *self.ignored[ignored:]]
        case.known |= Known(
            not_compared=[each.check for each in case.skipped[skipped:]],
            unlike_source=bool(errors_in(findings)),
        )
        return self

    def check_values(self) -> Examination:
        if self.case.options.shapes_only:
            self.case.skip(VALUES_CHECK, "--shapes-only")
            return self
        return self._run(VALUES)

    def check_behaviour(self) -> Examination:
        """A fault that the files show has its finding; running the model would only repeat it."""
        if self.case.options.runner and self.case.checkpoint.only_members:
            self.case.skip(BEHAVIOUR_CHECK, "ckptdiff runs one transformers model at a time")
        if self.case.options.runner and self.case.foreign_format:
            self.case.skip(BEHAVIOUR_CHECK, "transformers cannot load this format", failed=True)
        if self.case.options.runner is None or self.case.checkpoint.only_members:
            return self
        if not any(d.finding.severity == "error" and not d.about_files for d in self.unfixed):
            return self._run(BEHAVIOUR)
        if not self.case.options.source:
            self.case.skip(BEHAVIOUR_CHECK, "the model was not run, as it has errors")
        return self

    def check_source_behaviour(self) -> Examination:
        return self._run(SOURCE_BEHAVIOUR if self.case.options.source else ())._run(SERVING)

    def _run(self, checks: Iterable[Check]) -> Examination:
        for check in checks:
            while not self._attempt(check):
                pass
        return self

    def _attempt(self, check: Check) -> bool:
        """False if it met a damaged file, and is worth running again on the others."""
        case = self.case
        rules = ", ".join(sorted(rule.name for rule in rules_of(check)))
        try:
            with case.surviving(rules):
                self.apply(skip_if_hub_cache_incomplete(check, case))
        except DamagedFile as damage:
            if not any(d.finding.evidence.get("file") == damage.file for d in self.found):
                self.found.append(found_while_reading(damage))
            if affected := case.values.read_from(damage.file):
                case.known |= Known(unreadable=affected)
                case.skip(f"the values in {damage.file}", "it is damaged")
                return False
            case.skip(rules, f"{damage.file} is damaged")
        except Unavailable as reason:
            if case.has_model:
                case.skip(rules, str(reason))
            elif not (case.is_adapter or is_optimizer(case.part_name) or self._said_unchecked):
                case.skip("names and shapes", str(reason))
        return True

    @property
    def _said_unchecked(self) -> bool:
        said = any(map(self.case.has_found, (UNCHECKED, INVALID)))
        checkpoint = self.case.checkpoint
        return (
            said
            or checkpoint.format.exporter is not None
            or checkpoint.only_members
            or self.case.foreign_format is not None
            or self.case.is_diffusion_lora
        )

    def apply(self, effects: Effects) -> None:
        for effect in effects:
            if isinstance(effect, Known):
                self.case.known |= effect
            elif isinstance(effect, Skipped):
                self.case.skip(effect.check, effect.reason, effect.failed)
            else:
                self._take(_unless_it_undoes_a_request(self.case, effect))

    def not_ignored(self, findings: list[Finding]) -> list[Finding]:
        """For findings from outside the checks. Those that --ignore hides go to `ignored`."""
        hidden = self.case.options.ignore
        self.ignored += [finding for finding in findings if finding.rule in hidden]
        return [finding for finding in findings if finding.rule not in hidden]

    def _take(self, diagnosis: Diagnosis) -> None:
        if self._objection and self._objection.to == diagnosis.finding:
            diagnosis = self._objection.question
        case, finding = self.case, diagnosis.finding
        case.known |= Known(settled=diagnosis.settles)
        if finding.rule in case.options.ignore:
            case.known |= Known(settled=case.model_names(finding.tensors))
            if finding not in self.ignored:
                self.ignored.append(finding)
        elif diagnosis.fixed or all(finding != known.finding for known in self.found):
            by_default = finding.fix and not finding.fix.flags and finding.severity != "note"
            if diagnosis.fixed and by_default:
                self._default_fixes.append(Step(finding, case.draft, diagnosis.fixed))
            case.draft = diagnosis.fixed or case.draft
            faulty = () if diagnosis.fixed else diagnosis.about_files
            case.known |= Known(rules=[finding.rule], faulty_files=faulty)
            case.known |= Known(has_errors=finding.severity == "error")
            self.found.append(diagnosis)


def _unless_it_undoes_a_request(case: Case, diagnosis: Diagnosis) -> Diagnosis:
    finding, fixed = diagnosis.finding, diagnosis.fixed
    if not (fixed and finding.fix) or finding.fix.flags or not case.options.config_edits:
        return diagnosis
    before, after = (flat_fields(draft.config or {}) for draft in (case.draft, fixed))
    undone = {
        field: value
        for field, value in case.options.config_edits.items()
        if field in before and before[field] == value != after.get(field)
    }
    if not undone:
        return diagnosis
    fix = advice(f"the weights do not allow {as_flags(undone)}; leave it out")
    settles = (*diagnosis.settles, *finding.tensors, *case.model_names(finding.tensors))
    return Diagnosis(replace(finding, fix=fix), None, settles, diagnosis.about_files, True)


def open_case(checkpoint: Checkpoint, reference: Model | None, options: Options) -> Case:
    """Under the config that from_pretrained would use: the checkpoint's own, else MODEL's."""
    if options.backend is None and options.part in (None, "model"):
        other = reference or options.source
        is_trusted = reference is not None or other is None
        translate(checkpoint, other.config if other else None, is_trusted, options.config_edits)
    own = checkpoint.config
    part = checkpoint.part(options.part)
    if not (part.tensors or part.damage or checkpoint.owns_folder or own or reference):
        raise NotACheckpoint(f"{checkpoint.location} holds no tensors")
    if is_optimizer(options.part or checkpoint.parts[0]):
        return Case(checkpoint, None, None, options, foreign_config=False)
    config = own or (
        reference.config or None if reference and not checkpoint.only_members else None
    )
    if config is None and options.source and not unpack(part.tensors, {}, ()).packed:
        config = without(options.source.config, ("quantization_config",)) or None
    case = Case(checkpoint, config, reference, options, foreign_config=False)
    if options.source and checkpoint.not_a_model:
        raise CkptdiffError(f"{checkpoint.location} is {checkpoint.not_a_model}")
    if options.source and case.is_adapter:
        raise CkptdiffError(
            f"{checkpoint.location} is an adapter, and --source is for a whole model; give its "
            "base with --against"
        )
    if options.model_class and config is None and not case.is_adapter:
        raise CkptdiffError(
            f"--class {options.model_class}: it takes a transformers class, and needs a config; "
            "give one with --against"
        )
    return case
