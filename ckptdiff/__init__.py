"""fsck and diff for model weights. The names in `__all__` are the whole public API."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ckptdiff.errors import CkptdiffError

if TYPE_CHECKING:
    from ckptdiff.api import compare, explain, inspect, repair, rules, timeline, verify
    from ckptdiff.assertions import assert_same_weights
    from ckptdiff.callback import VerifyCallback, verify_saved
    from ckptdiff.findings import Finding, Fix, Skipped
    from ckptdiff.results import (
        CompareResult,
        InspectResult,
        LoadReport,
        RepairResult,
        RulesResult,
        TensorDiff,
        VerifyResult,
    )
    from ckptdiff.run_results import ExplainResult, TimelineResult

__version__ = "0.1.0"
__all__ = [
    "CkptdiffError",
    "CompareResult",
    "ExplainResult",
    "Finding",
    "Fix",
    "InspectResult",
    "LoadReport",
    "RepairResult",
    "RulesResult",
    "Skipped",
    "TensorDiff",
    "TimelineResult",
    "VerifyCallback",
    "VerifyResult",
    "assert_same_weights",
    "compare",
    "explain",
    "inspect",
    "repair",
    "rules",
    "timeline",
    "verify",
    "verify_saved",
]
_HOMES = dict.fromkeys(("Finding", "Fix", "Skipped"), "findings")
_HOMES |= dict.fromkeys(("ExplainResult", "TimelineResult"), "run_results")
_HOMES |= dict.fromkeys(("VerifyCallback", "verify_saved"), "callback")
_HOMES["assert_same_weights"] = "assertions"


def __getattr__(name: str) -> Any:
    # On demand, so that `ckptdiff --help` does not wait for numpy.
    if name not in __all__:
        raise AttributeError(f"module 'ckptdiff' has no attribute {name!r}")
    module = _HOMES.get(name, "api" if name.islower() else "results")
    return getattr(importlib.import_module(f"ckptdiff.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
