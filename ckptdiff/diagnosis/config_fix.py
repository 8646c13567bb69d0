"""Correcting the config: the commonest fix, and one that several rules share."""

from __future__ import annotations

import json
from typing import Any

from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.rule import advice, lossless
from ckptdiff.expected.config_edits import Edits, flat_fields
from ckptdiff.findings import Fix
from ckptdiff.names import flag, listing


def shown(value: Any) -> str:
    return json.dumps(value)


def as_flags(edits: Edits) -> str:
    return " ".join(flag("--set", f"{field}={shown(value)}") for field, value in edits.items())


def own_config_agrees(case: Case, edits: Edits) -> bool:
    """Held against another model, the checkpoint's own config may be right already."""
    own = flat_fields(case.checkpoint.config or {})
    return case.foreign_config and all(own.get(field) == value for field, value in edits.items())


def config_fix(case: Case, edits: Edits) -> tuple[Fix, Draft]:
    mended = case.draft.with_config(edits)
    if own_config_agrees(case, edits):
        return advice("load it with its own config.json, which says so already"), mended
    changes = listing([f"{field} to {shown(value)}" for field, value in edits.items()], 6)
    return lossless(f"set {changes} in the config"), mended
