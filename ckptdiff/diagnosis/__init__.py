"""What checks work with: the case under examination, and the draft that their fixes rewrite."""

from collections.abc import Callable

from ckptdiff.core.findings import Skipped
from ckptdiff.diagnosis.case import Case, Options
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.effects import Effects, Known
from ckptdiff.diagnosis.rule import Diagnosis, Rule, advice, lossless, lossy, rules_in, undecided

Check = Callable[[Case], Effects]

__all__ = [
    "Case",
    "Check",
    "Diagnosis",
    "Draft",
    "Effects",
    "Known",
    "Options",
    "Rule",
    "Skipped",
    "advice",
    "lossless",
    "lossy",
    "rules_in",
    "undecided",
]
