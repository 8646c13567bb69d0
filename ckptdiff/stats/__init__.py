"""Statistics of tensors too large to hold: small jobs over ranges, with results that merge."""

from ckptdiff.stats.difference import differences, equal_values
from ckptdiff.stats.jobs import Workers
from ckptdiff.stats.non_finite import NonFinite
from ckptdiff.stats.scan import Scan, scans
from ckptdiff.stats.sums import Difference, Tolerance

__all__ = [
    "Difference",
    "NonFinite",
    "Scan",
    "Tolerance",
    "Workers",
    "differences",
    "equal_values",
    "scans",
]
