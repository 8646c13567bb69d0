"""Looks for a sound checkpoint of the same run."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.checks import all_rules
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding, Fix, errors_in
from ckptdiff.diagnosis import Case
from ckptdiff.lineage.finder import saves_in_or_around
from ckptdiff.loaders import open_folder
from ckptdiff.verifier.examination import Examination, open_case

_MOST_FULL_CHECKS_OF_SIBLINGS = 3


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

    suspects = [name for finding in hopeless for name in finding.tensors][:8]
    options = replace(
        case.options,
        flags=frozenset(),
        weights=None,
        renames={},
        runner=None,
        source=None,
        server=None,
    )
    full_checks = 0
    for sibling in reversed(saves_in_or_around(folder)):
        try:
            other = open_folder(sibling) if sibling.name != folder.name else None
            if other is None or other.part(options.part).damage:
                continue
            candidate = open_case(other, case.reference, options)
            examination = Examination(candidate).check_structure()
            # A look at the same few tensors rules most out without reading them whole.
            if errors_in(examination.findings) or any(
                s.non_finite for s in candidate.values.scans(suspects).values()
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
