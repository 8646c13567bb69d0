"""A rule's documentation, and what it hands back when it finds its cause."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType

from ckptdiff.core.findings import Finding, Fix, Severity
from ckptdiff.core.names import natural_sorted
from ckptdiff.diagnosis.draft import Draft


@dataclass(frozen=True)
class Diagnosis:
    finding: Finding
    # The draft with the fix made. Absent if there is none, or if it needs a flag not given.
    fixed: Draft | None
    # Names that this finding accounts for, so that no later rule reports them again.
    settles: tuple[str, ...]
    # The side files at fault. An output without them does not inherit the finding.
    about_files: tuple[str, ...]
    # Unless it is fixed, any copy would silently settle a question that is the user's.
    blocks_repair: bool


@dataclass(frozen=True)
class Rule:
    """Its texts become `ckptdiff rules` and docs/rules.md."""

    name: str
    severity: Severity
    summary: str
    explanation: str
    fix: str
    loses_values: bool = False  # so another checkpoint of the run is worth looking for
    may_be_trained_so: bool = False  # its warning is of a setting that training is free to change

    def found(
        self,
        message: str,
        fix: Fix | None = None,
        *,
        tensors: Iterable[str] = (),
        severity: Severity | None = None,
        fixed: Draft | None = None,
        settles: Iterable[str] = (),
        about_files: Iterable[str] = (),
        blocks_repair: bool = False,
        part: str | None = None,
        **evidence: object,
    ) -> Diagnosis:
        names = tuple(natural_sorted(set(tensors)))
        files = tuple(about_files)
        evidence |= {"files": files} if files else {}
        evidence |= {"blocks_repair": True} if blocks_repair and not fixed else {}
        evidence |= {"part": part} if part else {}
        finding = Finding(self.name, severity or self.severity, message, names, evidence, fix, part)
        return Diagnosis(finding, fixed, tuple(settles), files, blocks_repair)


def rules_in(module: ModuleType) -> list[Rule]:
    return [value for value in vars(module).values() if isinstance(value, Rule)]


def lossless(
    summary: str, witness: str, caveat: str | None = None, edits_config: bool = False
) -> Fix:
    """`witness` is the clause that shows it. A fix that has none is a guess: see `undecided`."""
    return Fix("lossless", summary, witness=witness, caveat=caveat, edits_config=edits_config)


def undecided(possibilities: Mapping[str, str]) -> Fix:
    """Several histories leave these files. Each comes with what to do, such as a flag to give."""
    return advice("; ".join(f"if {history}, {step}" for history, step in possibilities.items()))


def unless_trained_so(step: str) -> Fix:
    """For a setting that training is free to change."""
    return undecided({"it was trained so": "nothing needs to be done", "not": step})


def lossy(summary: str, *flags: str, witness: str | None = None) -> Fix:
    """Only with a `witness` that the model is no worse for it is it offered as the next step."""
    return Fix("lossy", summary, flags, witness)


def advice(summary: str) -> Fix:
    return Fix("advice", summary)
