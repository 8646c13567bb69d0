from __future__ import annotations

from ckptdiff.core.names import brief, count, unwrapped
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.loaders.state_dicts import model_of
from ckptdiff.stats import equal_values

DUPLICATE = Rule(
    "key-duplicate",
    "error",
    "Two stored tensors claim the same place in the model.",
    "They differ only in a prefix or a spelling that the loader translates, or one name is in two "
    "shards. The loader takes one without a warning. If their values are equal this is a note.",
    "repair drops the spare copy when the values are equal. Otherwise you must choose: move the "
    "wrong one out of the way with `--rename`.",
)


def check(case: Case) -> Effects:
    yield from _across_shards(case)
    view, tensors = case.view, case.draft.tensors
    claims: dict[str, list[str]] = {}
    for name in tensors:
        if name not in view.converted and name not in view.unpacked.pieces:
            place = view.load.model_name(name)
            if name in view.not_loaded:  # its unwrapped name may be taken
                place = view.load.model_name(unwrapped(name))
            if place in view.found:
                claims.setdefault(place, []).append(name)
    # The name that the model itself uses goes first, and is the one kept.
    groups = [
        [name for *_, name in sorted((n != place, n in view.not_loaded, n) for n in names)]
        for place, names in claims.items()
        if len(names) > 1
    ]
    readable = [group for group in groups if all(map(case.values.readable, group))]
    equal = [g for g in readable if all(equal_values(tensors[g[0]], tensors[n]) for n in g[1:])]
    if spare := {name for group in equal for name in group[1:]}:
        yield DUPLICATE.found(
            f"{brief(spare)} only repeats values that are stored under another name.",
            lossless(
                f"drop {count(len(spare), 'spare copy', 'spare copies')}", "their values are equal"
            ),
            tensors=spare,
            severity="note",
            fixed=case.draft.without_tensors(spare),
        )
    if rivals := [group for group in groups if group not in equal]:
        compared = any(group in readable for group in rivals)
        names = [name for group in rivals for name in group]
        more = f" So do {count(len(rivals) - 1, 'more pair')}." if rivals[1:] else ""
        yield DUPLICATE.found(
            f"{' and '.join(rivals[0])} stand for the same weight"
            f"{', with different values' if compared else ''}.{more} The loader takes one "
            f"silently.",
            advice("decide which is right, and move the other away with --rename"),
            tensors=names,
            severity="error" if compared else "warning",
            settles=(view.load.model_name(name) for name in names if name in view.not_loaded),
        )


def _across_shards(case: Case) -> Effects:
    part = case.draft.source
    if part.index_name is None or part.damage or case.options.shapes_only:
        return
    # A part may show its tensors under other names than the files have, as an adapter's does.
    copies: dict[str, list[Tensor]] = {}
    for file in part.files:
        for name, tensor in model_of(file).tensors.items():
            copies.setdefault(name, []).append(tensor)
    differing = [
        name
        for name, (first, *others) in copies.items()
        if not all(equal_values(first, other) for other in others)
    ]
    if differing:
        yield DUPLICATE.found(
            f"{brief(differing)} is stored in more than one shard, with different values. The "
            "loader takes the last, whatever the index says.",
            advice("the shards come from different saves; collect those of one save"),
            tensors=differing,
            blocks_repair=True,
        )
