from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import brief, flag, is_under, numbered_children, pattern, ranges
from ckptdiff.diagnosis import Case, Diagnosis, Draft, Effects, Rule, advice, undecided
from ckptdiff.diagnosis.config_fix import as_flags
from ckptdiff.diagnosis.corroboration import save_proves_tensors_lost
from ckptdiff.diagnosis.needs import EVERY_NAME, needs

GAP = Rule(
    "numbering-gap",
    "error",
    "The numbers of layers or experts skip some.",
    "A layer was pruned without renumbering, or tensors were lost. The loader initialises a "
    "skipped layer at random, and stacks experts in sorted order without looking at their numbers, "
    "so tokens are routed to the wrong ones.",
    "None by default: the names do not show whether a layer was pruned or lost. The finding gives "
    "the `--rename` and `--set` flags that close the gap and keep the order.",
)


@needs(EVERY_NAME)
def check(case: Case) -> Effects:
    view = case.view
    stored = list(view.unpacked.headers)
    gaps: dict[str, dict[str, set[int]]] = {}
    for path, numbers in numbered_children(stored).items():
        if max(numbers) >= len(numbers):
            gaps.setdefault(pattern(path), {})[path] = numbers
    if not gaps or not (view.converted or case.missing):
        return
    provided = numbered_children(view.found)
    expected = numbered_children(case.missing)
    for lists in gaps.values():
        members = {path: [n for n in stored if is_under(n, path)] for path in lists}
        broken = {}
        for path, numbers in lists.items():
            loaded = [view.load.model_name(name) for name in members[path]]
            # Stacking removes the number from the name; a list that stays one keeps it.
            homes = {
                view.qualified(name).rsplit(".", member.count(".") - path.count("."))[0]
                for name, member in zip(loaded, members[path], strict=True)
            }
            skipped = {
                n for home in homes for n in expected.get(home, set()) - provided.get(home, set())
            }
            if len(set(loaded)) < len(loaded) or any(n < max(numbers) for n in skipped - numbers):
                broken[path] = homes
        if broken:
            yield _report(case, {path: lists[path] for path in broken}, members, broken)


def _report(
    case: Case,
    lists: dict[str, set[int]],
    members: dict[str, list[str]],
    homes: dict[str, set[str]],
) -> Diagnosis:
    path, numbers = next(iter(lists.items()))
    absent = [n for n in range(min(max(numbers), 100_000)) if n not in numbers]
    view = case.view
    stacked = bool(view.converted.intersection(members[path]))
    effect = (
        "The loader stacks them in sorted order, whatever their numbers."
        if stacked and len({view.load.model_name(n) for n in members[path]}) < len(numbers)
        else view.unless_strict("from_pretrained initialises what is skipped at random.")
    )
    places = {*lists, *(home for found in homes.values() for home in found)}
    misfits = (*case.missing, *case.unexpected, *filter(view.stored_as, case.mismatched))
    in_question = [n for n in misfits if any(is_under(view.qualified(n), p) for p in places)]
    if not stacked:
        in_question = [name for name in in_question if name not in case.mismatched]
    return GAP.found(
        f"{brief(lists)} has the numbers {ranges(numbers)}, and no {ranges(absent)}. {effect}",
        _possibilities(case, lists, stacked),
        tensors=view.stored_or_own(in_question)
        or [n for n in members[path] if is_under(n, f"{path}.{max(numbers)}")],
        settles=in_question,
        absent=absent[:100],
    )


def _possibilities(case: Case, lists: dict[str, set[int]], stacked: bool) -> Fix:
    if stacked:
        return advice(
            "the router knows each expert by its number; restore those with --rename, or use "
            "another copy"
        )
    # Closing the gap keeps the order. Moving the last layer into it would not.
    moves = {
        f"{path}.{old}": f"{path}.{new}"
        for path, numbers in lists.items()
        for new, old in enumerate(sorted(numbers))
        if old != new
    }
    renamed = case.draft.renamed(
        {
            name: new + name.removeprefix(old)
            for old, new in moves.items()
            for name in case.draft.tensors
            if is_under(name, old)
        }
    )
    edits = _count_edits(case, renamed, next(iter(lists.values())))
    if edits is None or save_proves_tensors_lost(case, renamed.with_config(edits)):
        return advice("they were lost; use another copy")
    flags = [flag("--rename", f"{old}={new}") for old, new in moves.items()]
    step = f"repair with {' '.join([*flags, as_flags(edits)]).strip()}"
    return undecided({"they were left out on purpose": step, "not": "use another copy"})


def _count_edits(case: Case, renamed: Draft, kept: set[int]) -> Config | None:
    """What the config must say once the gap is closed; None if nothing makes it fit."""
    view = case.view_of(renamed)
    if not view.load.missing:
        return {}
    try:
        options = view.model.solve(
            dict(view.found), view.load.missing, sorted(case.known.settled)
        ).options
    except Unavailable:
        return None
    if len(options) != 1:
        return None
    fields = case.blueprint.fields
    counts = [fields.get(field) for field in options[0]]
    # A list with an entry for each layer loses the entries of those that are gone.
    return options[0] | {
        field: [entries[number] for number in sorted(kept)]
        for field, entries in fields.items()
        if "layer" in field and isinstance(entries, list) and len(entries) in counts
        if max(kept) < len(entries) and entries != entries[:1] * len(entries)
    }
