"""fsck and diff for model weights. The names in `__all__` are the whole public API."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ckptdiff.errors import CkptdiffError

if TYPE_CHECKING:
    from ckptdiff.api import compare, inspect, repair, rules, verify
    from ckptdiff.findings import Finding
    from ckptdiff.results import CompareResult, InspectResult, RepairResult, VerifyResult

__version__ = "0.1.0"
__all__ = [
    "CkptdiffError",
    "CompareResult",
    "Finding",
    "InspectResult",
    "RepairResult",
    "VerifyResult",
    "compare",
    "inspect",
    "repair",
    "rules",
    "verify",
]


def __getattr__(name: str) -> Any:
    # On demand, so that `ckptdiff --help` does not wait for numpy.
    if name not in __all__:
        raise AttributeError(f"module 'ckptdiff' has no attribute {name!r}")
    module = "api" if name.islower() else "findings" if name == "Finding" else "results"
    return getattr(importlib.import_module(f"ckptdiff.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
