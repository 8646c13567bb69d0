"""Pairs two checkpoints' tensors and says how each pair differs."""

from ckptdiff.comparator.pairing import Side
from ckptdiff.comparator.rows import Settings, compare_sides, is_same
from ckptdiff.comparator.unneeded import excuse_unneeded

__all__ = ["Settings", "Side", "compare_sides", "excuse_unneeded", "is_same"]
