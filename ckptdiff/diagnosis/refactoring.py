"""A refactoring in words: its rules, or its possibilities with the flags that choose each."""

from __future__ import annotations

from collections.abc import Mapping

from ckptdiff.comparison.refactoring import Renaming
from ckptdiff.comparison.refactoring.layers import Layer, Pair
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import brief, count, flag, listing, pattern
from ckptdiff.core.renames import rules_for
from ckptdiff.diagnosis.rule import Rule, undecided

RENAMED = Rule(
    "key-renamed",
    "error",
    "Missing and unexpected tensors pair off: they are stored under other names.",
    "A module moved or was renamed between library versions, or a parameter has an old spelling "
    "such as `gamma` or `weight_g` where the loader does not translate it. The pairs must agree in "
    "shape, layer number and ending, and have no rival. Two heads that merely share a shape do not "
    "pair. Against a module of your own or its state dict, any refactoring counts: every layer "
    "must pair off by its shapes, and by kept names, surroundings or numbers among equals.",
    "repair renames them. Where layers could change places it does not, and the finding gives the "
    "`--rename` flags of each possibility.",
)

_MOST_POSSIBILITIES = 6
_MOST_SHOWN = 8
_MOST_FLAGS = 200


def in_rules(new_names: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    rules = rules_for(new_names)
    shown = [
        f"{old.removeprefix('^') or 'everything'} -> {new or 'the top level'}"
        for old, new in rules.items()
    ]
    return listing(shown, _MOST_SHOWN), rules


def doubts(found: Renaming) -> str:
    """Sentences on why the renaming is not certain."""
    said = [
        f"{brief(map(_path, old), 4)} could each be any of {brief(map(_path, new), 4)}."
        for old, new in found.open[:2]
    ]
    if found.open[2:]:
        said.append(f"So it is in {count(len(found.open) - 2, 'more group')} of layers.")
    if found.objection:
        said.append(f"It may be another model instead: {found.objection}.")
    if found.unpaired:
        said.append(f"It may be another model: {brief(map(_path, found.unpaired))} did not pair.")
    return " ".join(said)


def each_possibility(found: Renaming, stored: Mapping[str, str]) -> tuple[Fix, Config]:
    """The fix and its evidence. `stored` maps the names in the file to those that were paired."""
    possibilities = found.possibilities(_MOST_POSSIBILITIES + 1)
    every = len(possibilities) <= _MOST_POSSIBILITIES
    steps, listed = {}, list[dict[str, str]]()
    for pairing in possibilities if every else possibilities[:2]:
        new_names = found.new_names(pairing)
        rules = rules_for({name: new_names.get(now, now) for name, now in stored.items()})
        flags = " ".join(flag("--rename", f"{old}={new}") for old, new in rules.items())
        if len(rules) > _MOST_FLAGS:
            flags = f"the {len(rules):,} rules of evidence.readings[{len(listed)}] in --json"
        history = _history(pairing, possibilities) or "only the names changed"
        if rules and history not in steps:
            steps[history] = f"repair with {flags}"
            listed.append(rules)
    if not every:
        steps["they pair in another way"] = "exchange the new names in those flags"
    if found.objection or found.unpaired or not found.open:
        steps["not"] = "build the module as it was trained"
    return undecided(steps), {"readings": listed}


def _history(pairing: list[Pair], possibilities: list[list[Pair]]) -> str:
    """What sets this pairing apart from the others."""
    agreed = set(pairing).intersection(*possibilities)
    many = len(pairing) - len(agreed) > 4
    moves: dict[tuple[str, str], str] = {}
    differing = sorted(set(pairing) - agreed, key=lambda pair: pair[0].place)
    for old, new in ((_path(old), _path(new)) for old, new in differing):
        alike = (pattern(old), pattern(new))  # one block speaks for the others
        moves.setdefault(alike if many else (old, new), f"{old} is now {new}")
    return listing(list(moves.values()), _MOST_SHOWN)


def _path(layer: Layer) -> str:
    return ".".join(layer.path) or "the model itself"
