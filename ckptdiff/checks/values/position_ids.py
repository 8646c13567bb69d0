from __future__ import annotations

import numpy as np

from ckptdiff.core.names import brief
from ckptdiff.core.tensors import InMemory
from ckptdiff.diagnosis import Case, Effects, Rule, lossless

BLENDED = Rule(
    "position-ids-blended",
    "warning",
    "A buffer of position numbers holds fractions.",
    "A merge or an average treated it as weights. Loaders that read it cut 40.99999 to 40, so some "
    "tokens get their neighbour's position. Current transformers ignores the buffer.",
    "repair restores the whole numbers.",
)

_MOST_POSITIONS = 1 << 20


def check(case: Case) -> Effects:
    whole = {}
    for name, tensor in case.draft.tensors.items():
        is_float = name.endswith("position_ids") and tensor.dtype.kind == "float"
        if is_float and tensor.numel <= _MOST_POSITIONS and case.values.readable(name):
            stored, right = tensor.array(), np.arange(tensor.numel).reshape(tensor.shape)
            if (stored < right).any() and np.allclose(stored, right, rtol=0, atol=0.25):
                whole[name] = InMemory(right)
    if whole:
        yield BLENDED.found(
            f"{brief(whole)} was blended like weights, and some positions are just below a whole "
            "number. Loaders that read it give those tokens the position before.",
            lossless("restore the whole numbers", "each value is next to its own position"),
            tensors=whole,
            fixed=case.draft.with_tensors(whole),
        )
