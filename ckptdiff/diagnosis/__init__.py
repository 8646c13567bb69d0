"""What rules work with: the case under examination, and the draft that their fixes rewrite."""

from ckptdiff.diagnosis.case import Case, Options
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.rule import Diagnosis, Rule, advice, lossless, lossy, undecided

__all__ = [
    "Case",
    "Diagnosis",
    "Draft",
    "Options",
    "Rule",
    "advice",
    "lossless",
    "lossy",
    "undecided",
]
