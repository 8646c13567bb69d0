"""Runs the rules over a checkpoint, in order, making each fix on a draft as it goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ckptdiff.checkpoint import Checkpoint, Config, is_optimizer
from ckptdiff.checks import FIRST_VALUE_CHECK, checks, rules_of
from ckptdiff.checks.damaged_files import found_while_reading
from ckptdiff.diagnosis import Case, Diagnosis, Options
from ckptdiff.errors import DamagedFile, NotACheckpoint
from ckptdiff.expected import Unavailable
from ckptdiff.findings import SEVERITIES, Finding
from ckptdiff.loaders.reference import Reference
from ckptdiff.verifier.doubts import beyond_doubt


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
            for diagnosis in beyond_doubt(check.check, case):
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
