"""fsck and diff for model weights. The names in `__all__` are the whole public API."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.forks import make_forks_wait_for_imports
from ckptdiff.core.results import Result

if TYPE_CHECKING:
    from ckptdiff.api import compare, explain, inspect, repair, rules, timeline, trace, verify
    from ckptdiff.core.findings import Finding, Fix, Skipped
    from ckptdiff.core.results import (
        CompareResult,
        InspectResult,
        LoadReport,
        RepairResult,
        RulesResult,
        TensorDiff,
        VerifyResult,
    )
    from ckptdiff.core.run_results import ExplainResult, TimelineResult, TraceResult, WatchResult
    from ckptdiff.integrations.assertions import assert_same_weights
    from ckptdiff.integrations.callback import VerifyCallback, verify_saved
    from ckptdiff.integrations.watch import watch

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
    "TraceResult",
    "VerifyCallback",
    "VerifyResult",
    "WatchResult",
    "assert_same_weights",
    "compare",
    "explain",
    "inspect",
    "repair",
    "rules",
    "timeline",
    "trace",
    "verify",
    "verify_saved",
    "watch",
]
_HOMES = dict.fromkeys(("Finding", "Fix", "Skipped"), "core.findings")
_HOMES |= dict.fromkeys(
    ("ExplainResult", "TimelineResult", "TraceResult", "WatchResult"), "core.run_results"
)
_HOMES |= dict.fromkeys(("VerifyCallback", "verify_saved"), "integrations.callback")
_HOMES |= {"assert_same_weights": "integrations.assertions", "watch": "integrations.watch"}


def __getattr__(name: str) -> object:
    # On demand, so that `ckptdiff --help` does not wait for numpy.
    if name not in __all__:
        raise AttributeError(f"module 'ckptdiff' has no attribute {name!r}")
    module = _HOMES.get(name, "api" if name.islower() else "core.results")
    return getattr(importlib.import_module(f"ckptdiff.{module}"), name)


def _render(result: Result, form: str) -> str:
    return str(getattr(importlib.import_module("ckptdiff.report"), form)(result))


Result.render = _render
make_forks_wait_for_imports()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
