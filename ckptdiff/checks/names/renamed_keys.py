from __future__ import annotations

from itertools import pairwise

from ckptdiff.core.config_edits import leaf
from ckptdiff.core.grouping import grouped
from ckptdiff.core.names import OLD_SPELLINGS, brief, count, indices, parent, pattern
from ckptdiff.diagnosis import Case, Effects, lossless
from ckptdiff.diagnosis.needs import UNPAIRED_NAMES, needs
from ckptdiff.diagnosis.refactoring import RENAMED

# The segments that the stored name has, and those that the model has in their place.
Change = tuple[str, str]


@needs(UNPAIRED_NAMES)
def check(case: Case) -> Effects:
    pairs = _trusted(_pairs(case))
    view = case.view
    prefix = case.blueprint.body
    wanted = {
        stored: new
        for old, target in pairs.items()
        for stored in view.stored_as(old)
        if (new := _follow(stored, old, target, stored in view.converted))
    }
    wanted = view.with_pieces(wanted)
    # transformers 4 refuses a mixture of names with and without the base model's prefix.
    unprefixed = not any(name.startswith(prefix) for name in set(view.tensors) - set(wanted))
    spellings = [wanted, {old: new.removeprefix(prefix) for old, new in wanted.items()}]
    for names in spellings[:: -1 if unprefixed and len(wanted) < len(view.tensors) else 1]:
        free = case.draft.free_renames(names)
        if not free:
            return
        fixed = case.draft.renamed(free)
        after = case.view_of(fixed)
        placed = not after.not_loaded.intersection(free.values())
        if (
            placed
            and after.misfits < view.misfits
            and after.load.mismatched == view.load.mismatched
        ):
            old, new = next(iter(free.items()))
            yield RENAMED.found(
                f"{count(len(free), 'tensor')} stored under other names than the model's: "
                f"{brief(free, 2)}. For one, {old} should be {new}. "
                + _repeated_segment(old, new)
                + view.unless_strict(
                    "from_pretrained skips them and initialises those weights at random."
                ),
                lossless(
                    f"rename {count(len(free), 'tensor')}",
                    "each pair agrees in shape, layer and ending, and has no rival",
                ),
                tensors=free,
                fixed=fixed,
                new_names=free,
            )
            return


def _repeated_segment(old: str, new: str) -> str:
    repeated = [a for a, b in pairwise(old.split(".")) if a == b and f"{a}.{a}." not in new]
    return f"The segment {repeated[0]} is repeated. " if repeated else ""


def _follow(stored: str, old: str, target: str, converted: bool) -> str | None:
    """A piece of a stacked tensor moves with its module and keeps its own ending."""
    if not converted:
        return target
    home = parent(old) + "."
    return parent(target) + "." + stored.removeprefix(home) if stored.startswith(home) else None


def _pairs(case: Case) -> dict[str, str]:
    """Unexpected and missing names that are each other's single best match."""
    view, shapes = case.view, case.blueprint.shapes
    by_kind = grouped(case.missing, _kind_and_layer)
    scores: dict[tuple[str, str], int] = {}
    for old in case.unexpected:
        stored = view.stored_as(old)
        if not stored:
            continue
        shape = None if stored[0] in view.converted else list(view.unpacked.headers[stored[0]][1])
        for new in by_kind.get(_kind_and_layer(old), ()):
            if shape in (None, shapes[new]):
                scores[old, new] = _likeness(old, new)
    best: dict[str, list[tuple[str, str]]] = {}
    for pair, score in scores.items():
        for key in (f"<{pair[0]}", f">{pair[1]}"):
            top = scores[best[key][0]] if key in best else -1
            if score >= top:
                best[key] = [pair] if score > top else [*best[key], pair]
    return {o: n for o, n in scores if best[f"<{o}"] == [(o, n)] == best[f">{n}"]}


def _modern(name: str) -> str:
    new = OLD_SPELLINGS.get(leaf(name))
    return f"{parent(name)}.{new}" if new else name


def _kind_and_layer(name: str) -> tuple[str, tuple[int, ...]]:
    return leaf(_modern(name)), tuple(indices(name))


def _change(old: str, new: str) -> tuple[list[str], list[str], int]:
    """The segments that differ, on each side, and how many agree at the end."""
    ours, theirs = _modern(old).split("."), _modern(new).split(".")
    ending = 0
    while ours and theirs and ours[-1] == theirs[-1]:
        ours, theirs, ending = ours[:-1], theirs[:-1], ending + 1
    while ours and theirs and ours[0] == theirs[0]:
        ours, theirs = ours[1:], theirs[1:]
    return ours, theirs, ending


def _likeness(old: str, new: str) -> int:
    ours, theirs, ending = _change(old, new)
    return 100 * ending - len(ours) - len(theirs)


def _trusted(pairs: dict[str, str]) -> dict[str, str]:
    """Keep changes that only add, drop or reorder levels, or that move a family of modules."""
    families: dict[Change, set[str]] = {}
    trusted = {}
    changes = {old: _change(old, new) for old, new in pairs.items()}
    for old, (ours, theirs, ending) in changes.items():
        if ending > 1:
            families.setdefault((".".join(ours), ".".join(theirs)), set()).add(parent(pairs[old]))
    for old, (ours, theirs, ending) in changes.items():
        nesting = set(ours) <= set(theirs) or set(theirs) <= set(ours)
        family = families.get((".".join(ours), ".".join(theirs)), set())
        layered = any(map(indices, family)) and len({pattern(module) for module in family}) > 1
        if (nesting and (ending > 1 or not ours + theirs)) or (ending > 1 and layered):
            trusted[old] = pairs[old]
    return trusted
