"""Pairs two checkpoints' tensors and says how each pair differs."""

from ckptdiff.comparator.pairing import Side
from ckptdiff.comparator.rows import Settings, compare_sides, is_same

__all__ = ["Settings", "Side", "compare_sides", "is_same"]
