"""The names of a classifier's classes."""

from __future__ import annotations

import re

from ckptdiff.backends import Blueprint
from ckptdiff.core.config_edits import Edits
from ckptdiff.diagnosis.config_fix import as_flags

_MOST_IN_A_FLAG = 20


def has_classes(blueprint: Blueprint) -> bool:
    return re.search("Classif|Detection|Segmentation", blueprint.class_name) is not None


def is_made_up(names: list[str]) -> bool:
    return all(name == f"LABEL_{number}" for number, name in enumerate(names))


def reordered(names: list[str], others: list[str]) -> str | None:
    """The first class that has another name, if the two have the same names in all."""
    ours, theirs = ([name.casefold() for name in each] for each in (names, others))
    if ours == theirs or sorted(ours) != sorted(theirs):
        return None
    first = next(n for n, name in enumerate(ours) if name != theirs[n])
    return f"class {first} is {names[first]!r} in id2label, but {others[first]!r}"


def as_edit(names: list[str]) -> Edits:
    return {"id2label": {str(number): name for number, name in enumerate(names)}}


def naming(names: list[str]) -> str:
    short = len(names) <= _MOST_IN_A_FLAG
    return f"repair with {as_flags(as_edit(names)) if short else '--set id2label=...'}"
