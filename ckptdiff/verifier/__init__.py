"""Runs the rules over a checkpoint."""

from ckptdiff.verifier.examination import Examination, open_case
from ckptdiff.verifier.reference import misfits_with_reference
from ckptdiff.verifier.siblings import with_sound_copy
from ckptdiff.verifier.source import open_original
from ckptdiff.verifier.verdict import verify

__all__ = [
    "Examination",
    "misfits_with_reference",
    "open_case",
    "open_original",
    "verify",
    "with_sound_copy",
]
