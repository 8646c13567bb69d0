"""Results as text: the verdict first, then one cause at a time, then what to do next."""

from ckptdiff.report.comparison import comparison
from ckptdiff.report.explanation import explanation
from ckptdiff.report.history import timeline
from ckptdiff.report.inspection import inspection
from ckptdiff.report.rules import rule_list
from ckptdiff.report.verdicts import repairs, verification

__all__ = [
    "comparison",
    "explanation",
    "inspection",
    "repairs",
    "rule_list",
    "timeline",
    "verification",
]
