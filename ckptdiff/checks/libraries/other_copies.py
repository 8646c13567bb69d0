"""Second copies of the weights that some loaders take in their place: variants, and an EMA."""

from __future__ import annotations

import re

import numpy as np

from ckptdiff.core.checkpoint import is_optimizer
from ckptdiff.core.names import brief, unwrapped
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Known, Rule, Skipped, advice
from ckptdiff.diagnosis.damage import report
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, MAIN_MODEL, needs
from ckptdiff.diagnosis.shared_rules import COMPETING, NON_FINITE
from ckptdiff.loaders.weight_sets import VARIANT, read_weight_set, variants
from ckptdiff.stats import equal_values

EMA = Rule(
    "ema-mismatch",
    "warning",
    "A file's EMA has other shapes than its model.",
    "The model was resized, or given a new head, after the average was started. timm loads the EMA "
    "by default, and then raises.",
    "None. Load the model itself, as timm does with `use_ema=False`.",
)

LAGS = Rule(
    "ema-lags",
    "warning",
    "A file's EMA is still close to the initial weights.",
    "Its decay is too slow for the number of steps, or it was never updated. It shows in the "
    "norms' weights, which start at 1, so only in a model that was trained from scratch.",
    "None. Evaluate the model itself; next time lower the decay, or warm it up.",
)

_LEAST_MOVE, _LAGGING = 1e-3, 0.25  # of a norm's weights from 1; the average's share of that
_OF_A_DTYPE = re.compile(r"(fp|bf|float)(16|32)")


@needs(MAIN_MODEL, INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    yield from _averages(case)
    if case.checkpoint.owns_folder and not case.has_found(NON_FINITE):
        yield from _variants(case)


def _averages(case: Case) -> Effects:
    own = {unwrapped(name): tensor for name, tensor in case.checkpoint.part().tensors.items()}
    for name in case.checkpoint.parts[1:]:
        if "ema" in name.lower() and not is_optimizer(name):
            average = {unwrapped(n): t for n, t in case.checkpoint.part(name).tensors.items()}
            if apart := [n for n, t in average.items() if n in own and t.shape != own[n].shape]:
                yield EMA.found(
                    f"{name} does not load: it has other shapes than the model in {brief(apart)}.",
                    advice("load the model itself, and not its average"),
                    part=name,
                )
            elif not case.options.shapes_only and (share := _share(own, average)) < _LAGGING:
                yield LAGS.found(
                    f"{name} has made {share:.0%} of the model's way from the initial weights, "
                    "going by the norms. Whatever evaluates it gets an almost untrained model.",
                    advice("load the model itself, and not its average; next time lower the decay"),
                    part=name,
                )


def _share(own: dict[str, Tensor], average: dict[str, Tensor]) -> float:
    """How far the average's norms are from 1, beside the model's."""
    shares = []
    for name in own.keys() & average.keys():
        is_vector = own[name].numel == max(own[name].shape, default=0) > 1
        if is_vector and name.endswith("weight") and own[name].dtype.kind == "float":
            ours, theirs = (np.abs(s[name].values(0, 4096) - 1).mean() for s in (own, average))
            shares += [theirs / ours] if _LEAST_MOVE < ours < 0.5 else []
    return float(np.median(shares)) if len(shares) > 1 else 1.0


def _variants(case: Case) -> Effects:
    folder, part = case.checkpoint.folder, case.draft.source
    taken = {part.index_name, *(file.path for file in part.files)}
    for name in variants(folder):
        match = VARIANT.fullmatch(name)
        label = match and (match[1] or match[2])
        if name in taken or not (label and _OF_A_DTYPE.fullmatch(label)):
            continue
        other = read_weight_set(folder, name)
        if not all(file.source.at_hand for file in other.files):
            yield Skipped(f"the variant {label}", "it would have to be downloaded")
            continue
        yield Known(compared_copies=[other])
        effect = f" from_pretrained reads it with variant={label!r}."
        if other.damage:
            if other.damage[0].kind != "lfs-pointer":  # a clone need not fetch every variant
                yield report(other.damage[:1], effect, "warning")
            continue
        own = {unwrapped(n): t for n, t in case.checkpoint.part().tensors.items()}
        theirs = {unwrapped(n): t for n, t in other.tensors.items() if unwrapped(n) in own}
        # Of two narrow dtypes, neither is the other rounded.
        theirs = {
            n: t
            for n, t in theirs.items()
            if t.dtype == own[n].dtype or t.dtype.bits != own[n].dtype.bits
        }
        if stale := [n for n, t in theirs.items() if not equal_values(t, own[n], rounded=True)]:
            yield COMPETING.found(
                f"{name} is not the same weights in another dtype: it differs in {brief(stale)}."
                f"{effect} It may be from before the last training.",
                advice(f"save the model again with variant={label!r}, or delete that file"),
                severity="warning",
            )
