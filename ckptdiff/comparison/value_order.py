"""Whether quantized values can be the nearest steps to a source's, however small the distance.

Rounding never reverses the order of two values that share a scale. An export of slightly different
weights, such as the base model of a light fine-tune, does so wherever a step lies between them.
"""

from __future__ import annotations

import numpy as np

from ckptdiff.comparison.gaps import Pair, as_quantized
from ckptdiff.convert.quantized.grid import Scaled
from ckptdiff.core.tensors import Computed, Tensor

_RUN = 16  # the fewest neighbours that share a scale in the usual formats
_SAMPLED_VALUES = 1 << 15
_MOST_TENSORS = 64
# These choose several values at once from a table, and not the nearest step for each.
_FROM_A_TABLE = ("IQ1", "IQ2", "IQ3")


def out_of_order(pairs: dict[str, Pair]) -> list[str]:
    """Among a sample of the quantized tensors, those that plain rounding cannot have made."""
    testable = {}
    for name, (source, copy) in pairs.items():
        # A quantized source may be a sibling, so it too must have kept the original's order.
        if source.rounding and not (_shares_scales(source) and _shares_scales(copy)):
            continue
        ours, theirs = as_quantized(copy, source) if copy.shape == source.shape else (copy, source)
        if _shares_scales(ours):
            testable[name] = theirs, ours
    sample = list(testable)[:: len(testable) // _MOST_TENSORS + 1]
    return [name for name in sample if _reverses_order(*testable[name])]


def formats_without_order(pairs: dict[str, Pair]) -> list[str]:
    """Those of the copy that the test does not apply to, whatever their layout."""
    names = {b.rounding.name for a, b in pairs.values() if b.rounding and b.rounding != a.rounding}
    return sorted(name for name in names if name.startswith(_FROM_A_TABLE))


def _shares_scales(tensor: Tensor) -> bool:
    """Whether each run of neighbours has one scale. A view may have cut or turned the runs."""
    if not (isinstance(tensor, Computed) and tensor.rounding and tensor.shape[1:] and tensor.numel):
        return False
    # With act-order, an index gives each column its scale.
    indexes = (p for p in tensor.pieces if p.shape == tensor.shape[-1:] and p.dtype.bits > 8)
    if any(p.dtype.kind == "int" and (np.diff(p.values()) < 0).any() for p in indexes):
        return False
    if isinstance(tensor, Scaled):
        scales_in_a_row = tensor.pieces[1].shape[-1]
        return tensor.shape[-1] % (_RUN * scales_in_a_row) == 0
    group, nearest = tensor.rounding.group, not tensor.rounding.name.startswith(_FROM_A_TABLE)
    return nearest and group > 0 and group % _RUN == tensor.shape[-1] % _RUN == 0


def _reverses_order(source: Tensor, quantized: Tensor) -> bool:
    stop = min(source.numel, _SAMPLED_VALUES)
    ours, theirs = (t.values(0, stop).reshape(-1, _RUN) for t in (quantized, source))
    # Equal values of a 16-bit source may have been unequal in the copy that was quantized.
    order = np.lexsort((ours, theirs))
    ordered = np.take_along_axis(ours, order, axis=1)
    return bool((ordered[:, 1:] < ordered[:, :-1]).any())
