from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ckptdiff.core.findings import Severity
from ckptdiff.core.names import WRAPPERS, count, listing, unwrapped, without_segments
from ckptdiff.diagnosis import Case, Draft, Effects, Rule, lossless

WRAPPER = Rule(
    "wrapper-prefix",
    "error",
    "Tensor names contain the name of a wrapper around the model.",
    "DDP adds `module`, torch.compile `_orig_mod`, Opacus `_module`, and Lightning the attribute's "
    "name. from_pretrained then loads a randomly initialised model without raising. Only whole "
    "segments count, at any depth, and a real submodule called `module` is left alone. It is a "
    "warning where no config confirms it, or where the loader happens to tolerate the prefix.",
    "repair removes the segments, unless the wrapper has tensors of its own that may be trained, "
    "such as a temperature or a second model. If the model does not need those, say so with "
    "`--drop`.",
)

_MAX_PREFIX_SEGMENTS = 3
_FOR_TRAINING = ("v_head", "value_head", "frozen_head", "ref_model")  # beside a policy


def check(case: Case) -> Effects:
    draft = case.draft
    if not case.has_model:
        new_names = {name: without_segments(name, WRAPPERS) for name in draft.tensors}
        while new_names and all(name.startswith("module.") for name in new_names.values()):
            new_names = {old: new.removeprefix("module.") for old, new in new_names.items()}
        effect = "The model without its wrapper will not find them."
        yield from _report(case, new_names, effect, "warning")
    elif new_names := _checked_names(case):
        effect = case.view.unless_strict(
            "from_pretrained does not recognise them, and leaves those weights random without "
            "raising an error."
        )
        yield from _report(case, new_names, effect, "error")
    elif new_names := _without_doubled_prefix(case):
        effect = "This from_pretrained tolerates it; load_state_dict and 4.x do not."
        yield from _report(case, new_names, effect, "warning")


def _without_doubled_prefix(case: Case) -> dict[str, str]:
    """Lightning's usual `model.` on top of the model's own."""
    prefix, names = case.blueprint.body, case.draft.tensors
    doubled = [
        any(n.startswith(2 * prefix) for n in each) for each in (names, case.blueprint.shapes)
    ]
    if doubled != [True, False] or not all(name.startswith(prefix) for name in names):
        return {}
    new_names = {name: name.removeprefix(prefix) for name in names}
    return new_names if _unplaced(case, case.draft, new_names) <= case.view.not_loaded else {}


def _checked_names(case: Case) -> dict[str, str]:
    """New names for tensors that do not load, each confirmed by asking the loader again."""
    draft, strays = case.draft, case.view.not_loaded
    strays = strays | (case.view.unpacked.pieces if strays else set())
    outer = {name: unwrapped(name) for name in strays}
    new_names = {old: new for old, new in outer.items() if old != new}
    inner = {old: without_segments(new, ["module"]) for old, new in outer.items()}
    if inner != outer:  # `module` in mid-name: a wrapped child, or a real one
        before, after = (_unplaced(case, draft, names) for names in (outer, inner))
        new_names |= {old: inner[old] for old in before - after}
    unplaced = _unplaced(case, draft, new_names)
    if 2 * len(unplaced) <= len(draft.tensors):
        return new_names
    current = {name: new_names.get(name, name) for name in draft.tensors}
    best, fewest = new_names, len(unplaced) // 2
    for prefix in _dominant_prefixes(list(current.values())):
        if not all(current[name].startswith(prefix) for name in current.keys() - unplaced):
            continue  # a wrapper covers the whole model; this is one module that moved
        trial = {old: new.removeprefix(prefix) for old, new in current.items()}
        # The loader drops one base-model prefix by itself; go on to the model's exact names.
        exact = all(n in case.blueprint.shapes for n in trial.values())
        if (left := len(_unplaced(case, draft, trial))) < fewest or (left == fewest and exact):
            best, fewest = trial, left
    return best


def _unplaced(case: Case, draft: Draft, new_names: dict[str, str]) -> set[str]:
    """The tensors, by their present names, that would still not load."""
    free = draft.free_renames(new_names)
    strays = case.view_of(draft.renamed(free) if free else draft).not_loaded
    return {name for name in draft.tensors if free.get(name, name) in strays}


def _dominant_prefixes(names: list[str]) -> Iterator[str]:
    """Prefixes of nearly all names. With two models in one file, neither is the obvious one."""
    names = [name for name in names if name.partition(".")[0] not in _FOR_TRAINING]
    for depth in range(1, _MAX_PREFIX_SEGMENTS + 1):
        split = (name.split(".", depth) for name in names)
        prefixes = Counter(".".join(parts[:-1]) + "." for parts in split if len(parts) > depth)
        for prefix, number in prefixes.most_common(1):
            if number >= 0.75 * len(names):
                yield prefix


def _report(case: Case, new_names: dict[str, str], effect: str, severity: Severity) -> Effects:
    free = case.draft.free_renames(new_names)
    if not free:
        return
    removed: dict[str, None] = {}
    for old, new in free.items():
        removed |= dict.fromkeys(Counter(old.split(".")) - Counter(new.split(".")))
    origins = {**WRAPPERS, "module": "DDP or DataParallel"}
    segments = listing([f"{s}. ({origins[s]})" if s in origins else f"{s}." for s in removed])
    old, new = next(iter(free.items()))
    if (
        case.checkpoint.keeps_layout
        and "optimizer" in case.checkpoint.parts
        and removed.keys() - origins.keys()
    ):
        effect += " Once repaired it resumes into the bare model, no longer into your own wrapper."
    witness = (
        "the loader then recognises every name"
        if case.has_model
        else "only wrappers give those names, and no value is touched"
    )
    yield WRAPPER.found(
        f"{len(free):,} of {count(len(case.draft.tensors), 'name')} carry the extra segment "
        f"{segments}, such as {old} for {new}. {effect}",
        lossless(
            f"remove {listing([f'{s}.' for s in removed])} from {count(len(free), 'name')}", witness
        ),
        tensors=free,
        severity=severity,
        fixed=case.draft.renamed(free),
        segments=list(removed),
    )
