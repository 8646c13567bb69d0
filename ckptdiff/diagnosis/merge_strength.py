"""How many times an adapter's change is in each tensor of a merged model."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ckptdiff.comparison import Comparison
from ckptdiff.comparison.patterns import NEVER_BY_TRAINING
from ckptdiff.convert.lora import Merge
from ckptdiff.core.dtypes import BFLOAT16, DType, narrowest_dtype
from ckptdiff.core.tensors import Tensor, crop
from ckptdiff.diagnosis import Case
from ckptdiff.stats.projection import Projection, projections

TOLERANCE = 0.15  # quantizers shrink weights a little, and DoRA's change is not linear
_TRACE = 0.02  # of the change; less counts as none
STANDARD_ERRORS = 4
_SAMPLED_VALUES = 1 << 16


@dataclass(frozen=True)
class Measured:
    found: Projection
    noise: float  # the L2 that quantization explains
    dtype: DType  # the narrowest that the merge may have been rounded to
    exact: bool  # whether its distance from the true merge is just the formats' rounding

    @property
    def is_absent(self) -> bool:
        """Without quantization, even a small multiple of the change is told from none."""
        found = self.found
        if self.noise:
            return abs(found.strength) < margin_of(found)
        most = _TRACE + STANDARD_ERRORS * found.standard_error
        return abs(found.strength) < most and self.is_a_multiple

    @property
    def is_in(self) -> bool:
        found = self.found
        if self.noise:
            return self.exact and about_once(found)
        rounding = 1.5 * math.sqrt(found.off_if_rounded) + 1e-6 * math.sqrt(found.norm)
        near = math.sqrt(found.off) <= rounding + 0.01 * math.sqrt(found.delta)
        # Where rounding is as large as the change, the base itself is that near.
        least = 0.7 * min(found.strength_if_rounded, 1) - STANDARD_ERRORS * found.standard_error
        most = 1 + margin_of(found)
        return self.exact or (near and least <= found.strength <= most)

    @property
    def is_a_multiple(self) -> bool:
        found, step = self.found, self.dtype.half_step
        change = 0.1 * abs(found.strength) * math.sqrt(found.delta)
        return found.residual <= self.noise + change + (step + 1e-6) * math.sqrt(found.norm)


def margin_of(found: Projection) -> float:
    return TOLERANCE + STANDARD_ERRORS * found.standard_error


def about_once(found: Projection) -> bool:
    # What 16 bits would swallow is forgiven only in part, as nothing shows that they were used.
    least = max(min(found.strength_if_rounded, 1), 0.4)
    return least - margin_of(found) <= found.strength <= 1 + margin_of(found)


def measure(case: Case, comparison: Comparison, merge: Merge) -> dict[str, Measured]:
    """Tensors that were transposed, moved and the like are left to the check of all weights."""
    pairs = comparison.weights.pairs
    names = {*merge.targets, *merge.saved}.difference(case.known.differences_explained)
    gaps = comparison.gaps([name for name in pairs if name in names and name in merge.before])
    by_dtype: dict[DType, dict[str, tuple[Tensor, ...]]] = {}
    for name, gap in gaps.items():
        triple = (pairs[name].b, pairs[name].a, merge.before[name])
        match = None if gap.explained else comparison.match(name)
        shape = min(triple[0].shape, triple[2].shape)  # a table may have grown
        if triple[2].shape[1:] != triple[0].shape[1:] or not math.isfinite(gap.distance):
            continue
        if (match and match.kind in NEVER_BY_TRAINING and match.kind != "scaled") or not math.prod(
            shape
        ):
            continue
        if gap.explained and not gap.allowed and shape:  # only its strength is left to be told
            shape = (min(shape[0], _SAMPLED_VALUES // math.prod(shape[1:]) + 1), *shape[1:])
        dtype = _rounded_to(triple[0], triple[2])
        by_dtype.setdefault(dtype, {})[name] = tuple(crop(tensor, shape) for tensor in triple)
    return {
        name: Measured(
            found, gaps[name].allowed * math.sqrt(found.norm), dtype, gaps[name].explained
        )
        for dtype, triples in by_dtype.items()
        for name, found in zip(
            triples, projections(list(triples.values()), dtype, case.options.workers), strict=True
        )
        if found.delta
    }


def _rounded_to(ours: Tensor, base: Tensor) -> DType:
    if ours.rounding:
        return base.dtype if base.dtype.bits == 16 else BFLOAT16
    return narrowest_dtype(ours.values(0, 1024))
