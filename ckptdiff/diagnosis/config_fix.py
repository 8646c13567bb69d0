"""Correcting the config: the commonest fix, and one that several rules share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import replace

from ckptdiff.core.config_edits import Edits, flat_fields
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import flag, listing
from ckptdiff.core.results import SettingDiff
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.corroboration import other_configs
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.rule import advice, lossless
from ckptdiff.loaders.side_files import CHAT_TEMPLATE

_OFTEN_DIFFER = re.compile(r"rope_theta$|_act$|activation(_function)?$|attention_heads$|n_head$")


def shown(value: object) -> str:
    return json.dumps(value)


def as_flags(edits: Edits) -> str:
    return " ".join(flag("--set", f"{field}={shown(value)}") for field, value in edits.items())


def as_facts(differences: Iterable[SettingDiff]) -> list[str]:
    """What A has in place of B's settings."""
    return [f"{each.field} is {shown(each.a)}, not {shown(each.b)}" for each in differences]


def as_corrections(case: Case, edits: Edits) -> str:
    fields = case.blueprint.fields
    said = [f"{f} should be {shown(v)}, not {shown(fields.get(f))}" for f, v in edits.items()]
    return listing(said, 6)


def own_config_agrees(case: Case, edits: Edits) -> bool:
    """Checked against another model, the checkpoint's own config may be right already."""
    stated = case.checkpoint.config or {}
    own = case.fields_of(stated) | flat_fields(stated) if case.foreign_config else {}
    return case.foreign_config and all(own.get(field) == value for field, value in edits.items())


def config_fix(
    case: Case, edits: Edits, witness: str, *, casts_doubt: bool = False
) -> tuple[Fix, Draft]:
    """`casts_doubt` is for a fault that taking another model's config would also explain."""
    fixed = case.draft.with_config(edits)
    if own_config_agrees(case, edits):
        return advice("load it with its own config.json, which says so already"), fixed
    caveat = None
    if casts_doubt:
        fixed = replace(fixed, config_in_doubt=True)
        caveat = None if any(other_configs(case)) else _shapeless_fields(case)
    changes = listing([f"{field} to {shown(value)}" for field, value in edits.items()], 6)
    return lossless(f"set {changes} in the config", witness, caveat, edits_config=True), fixed


def _shapeless_fields(case: Case) -> str:
    usual = [field for field in case.blueprint.fields if _OFTEN_DIFFER.search(field)]
    examples = f", such as {listing(usual[:3])}," if usual else ""
    return (
        f"if the config is another model's, fields that change no shape{examples} may be wrong "
        "too; they are unchecked"
    )


def in_words(differences: list[SettingDiff]) -> str:
    """What B has in place of A's settings, and the effect of the first."""
    facts = [
        f"{each.field} is {shown(each.b):.80}, not {shown(each.a):.80}"
        if each.file != CHAT_TEMPLATE
        else f"it has {'no' if each.b is None else 'another'} chat template"
        for each in differences
    ]
    return f"{listing(facts)}: {differences[0].effect}"
