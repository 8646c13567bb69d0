from __future__ import annotations

import os

from ckptdiff.diagnosis import Case, Effects, Rule, Skipped, advice
from ckptdiff.diagnosis.needs import KNOWN_FORMAT, ONE_MODEL, needs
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


@needs(KNOWN_FORMAT, ONE_MODEL)
def check(case: Case) -> Effects:
    if not case.reference or case.is_adapter or case.options.source or case.options.repairing:
        return
    folder = case.reference.folder
    itself = os.path.realpath(folder.path) == os.path.realpath(case.checkpoint.folder.path)
    if case.draft.source.damage or itself or not weight_sets(folder, None):
        return
    if not (comparison := case.with_reference):
        yield Skipped(
            "whether the weights equal the --against model's", "its values are not on this machine"
        )
        return
    found = comparison.weights
    pairs = sorted(found.pairs.values(), key=lambda pair: pair.a.numel)
    if not pairs or found.rows or not all(equal_values(a, b, rounded=True) for a, b in pairs):
        return
    # A new head on a frozen base is training too; a tied copy is not.
    if all(any(equal_values(t, a, rounded=True) for a, _ in pairs) for t in found.only_b.values()):
        yield SAME.found(
            f"All {len(comparison.pairing.pairs):,} tensors equal those of {folder.path}. "
            "If this is meant to be a fine-tune, the training is not in it.",
            advice("look for an adapter that was never merged, or for the run's checkpoints"),
        )
