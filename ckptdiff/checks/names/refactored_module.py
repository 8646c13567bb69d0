"""A module of the user's own, whose code was rearranged after the checkpoint was saved."""

from __future__ import annotations

from ckptdiff.comparison.refactoring import Renaming, infer
from ckptdiff.core.checkpoint import is_optimizer
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case, Diagnosis, Effects, lossless
from ckptdiff.diagnosis.needs import UNPAIRED_NAMES, needs
from ckptdiff.diagnosis.refactoring import RENAMED, doubts, each_possibility, in_rules


def check(case: Case) -> Effects:
    """Before the checks that take a shifted index for a lost layer."""
    if (found := _inferred(case)) is None or found.unpaired:
        return
    if not found.is_sure:
        yield from _ask(case, found)
        return
    names = _in_draft(case, found.new_names())
    moved = {old: new for old, new in names.items() if old != new}
    if not moved or case.draft.free_renames(moved) != moved:
        return
    fixed = case.draft.renamed(moved)
    if case.view_of(fixed).load.fits:
        shown, rules = in_rules(names)
        yield RENAMED.found(
            f"{_opening(case, len(moved))} The renaming is {shown}.",
            lossless(
                f"rename {count(len(moved), 'tensor')}",
                "every layer pairs off by its shapes, and kept names, surroundings or numbers "
                "tell equal ones apart",
                _caveat(case, names),
            ),
            tensors=moved,
            fixed=fixed,
            new_names=moved,
            rules=rules,
        )


@needs(UNPAIRED_NAMES)
def check_partly(case: Case) -> Effects:
    """After those checks: some layers pair off, and others came or went."""
    if (found := _inferred(case)) and found.unpaired:
        yield from _ask(case, found)


def _inferred(case: Case) -> Renaming | None:
    view = case.view
    if view.has_config:
        return None
    if not ((case.missing and case.unexpected) or len(case.mismatched) > 1):
        return None
    old = {
        view.load.model_name(name): tensor.shape
        for name, tensor in case.draft.tensors.items()
        if "_extra_state" not in name
    }
    new = {name: s for name, s in case.blueprint.shapes.items() if "_extra_state" not in name}
    return infer(old, new)


def _in_draft(case: Case, new_names: dict[str, str]) -> dict[str, str]:
    """A name that the module's own hook translates may stay."""
    known = {name: case.view.load.model_name(name) for name in case.draft.tensors}
    return {n: n if new_names.get(now, now) == now else new_names[now] for n, now in known.items()}


def _ask(case: Case, found: Renaming) -> list[Diagnosis]:
    new_names = found.new_names(found.possibilities(1)[0])
    names = _in_draft(case, new_names)
    moved = {old: new for old, new in names.items() if old != new}
    if not moved or case.draft.free_renames(moved) != moved:
        return []
    # --rename comes before every other fix, so it must speak of the names as they are stored.
    stored = case.draft.source.tensors
    before = stored if len(stored) == len(names) else names
    fix, evidence = each_possibility(found, dict(zip(before, case.model_names(names), strict=True)))
    return [
        RENAMED.found(
            f"{_opening(case, len(moved))} {doubts(found)}",
            fix,
            tensors=moved,
            settles=(*case.model_names(moved), *moved.values()),
            blocks_repair=True,
            **evidence,
        )
    ]


def _opening(case: Case, moved: int) -> str:
    return (
        f"The model has other names for {count(moved, 'tensor')}, as after a refactoring, so "
        f"{case.view.backend.call} raises."
    )


def _caveat(case: Case, names: dict[str, str]) -> str | None:
    parts = [part for part in case.checkpoint.parts if part != case.part_name]
    said = []
    if others := [part for part in parts if not is_optimizer(part)]:
        said.append(f"the names in {listing(others)} stay as they are; see --part")
    wanted = set(names.values())
    in_model = [name for name in case.blueprint.shapes if name in wanted]
    if len(others) < len(parts) and in_model != list(names.values()):
        said.append("the optimizer knows its parameters by their order, which may have changed")
    return "; ".join(said) or None
