from __future__ import annotations

import os

from ckptdiff.comparator import Side
from ckptdiff.comparator.pairing import pair
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice
from ckptdiff.diagnosis.base_weights import weights_of
from ckptdiff.loaders.weight_sets import weight_sets
from ckptdiff.stats import equal_values

SAME = Rule(
    "same-as-base",
    "warning",
    "The weights equal those of the `--against` model.",
    "If this is meant to be a fine-tune, the training is not in it: an adapter was never merged, "
    "or the wrong object was saved. It is checked only if MODEL's weights are on the local disk.",
    "None. Look for an adapter, or for the run's checkpoints.",
)


def check(case: Case) -> Effects:
    folder = case.reference.folder if case.reference else None
    if (
        folder is None
        or case.is_adapter
        or case.beside
        or case.options.repairing
        or case.draft.source.damage
    ):
        return
    sets = weight_sets(folder, None)
    if not sets or os.path.realpath(folder.path) == os.path.realpath(case.checkpoint.folder.path):
        return
    base, ours = case.reference and weights_of(case.reference, values=True), case.draft.tensors
    if not base:
        yield Skipped("whether the weights equal MODEL's", "its values are not on this machine")
        return
    pairing = pair(Side(ours), Side(base.tensors), case.options.environment)
    pairs = sorted(((ours[n], t) for n, (_, t) in pairing.pairs.items()), key=lambda p: p[0].numel)
    if not pairs or not all(equal_values(a, b, rounded=True) for a, b in pairs):
        return
    # A new head on a frozen base is training too; a tied copy is not.
    if all(
        any(equal_values(t, b, rounded=True) for _, b in pairs) for t in pairing.only_a.values()
    ):
        yield SAME.found(
            f"All {len(pairs):,} tensors equal those of {folder.path}. "
            "If this is meant to be a fine-tune, the training is not in it.",
            advice("look for an adapter that was never merged, or for the run's checkpoints"),
        )
