"""Whether one tensor is a copy of another, up to what their formats' rounding explains."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptdiff.containers.recipes import Unread
from ckptdiff.core.dtypes import BFLOAT16, HALF_PRECISION
from ckptdiff.core.tensors import Cast, Computed, Strided, Tensor, crop, transposed
from ckptdiff.stats import Scan, Tolerance, Workers, differences, equal_values
from ckptdiff.stats.difference import comparable
from ckptdiff.stats.row_errors import row_errors

FLOAT32_SUMS = 1e-6  # the distance of two sums that were taken in different orders
_TWO_16_BIT_COPIES = 0.0025  # each rounded from one original, and neither from the other
_SAMPLED_VALUES = 1 << 16


class Pair(NamedTuple):
    a: Tensor
    b: Tensor

    @property
    def is_quantized(self) -> bool:
        return bool(self.a.rounding or self.b.rounding)

    @property
    def is_calibrated(self) -> bool:
        """Whether a quantizer of this format may also move weights on purpose."""
        return any(each.rounding and each.rounding.calibrated for each in self)

    @property
    def is_one_format(self) -> bool:
        """Rounding a quantized tensor to its own format changes nothing, so it explains nothing."""
        return self.is_quantized and self.a.rounding == self.b.rounding

    @property
    def is_measurable(self) -> bool:
        unread = any(isinstance(each, Unread) for each in self)
        return self.a.shape == self.b.shape and comparable(*self) and not unread

    @property
    def first_rows(self) -> Pair:
        if self.a.numel <= _SAMPLED_VALUES or self.a.shape != self.b.shape:
            return self
        height, *rest = self.a.shape
        shape = (max(_SAMPLED_VALUES * height // self.a.numel, 1), *rest)
        return Pair(crop(self.a, shape), crop(self.b, shape))


@dataclass(frozen=True)
class Gap:
    distance: float  # relative L2
    explained: bool
    allowed: float = 0.0  # the distance that quantization explains
    bad_rows: int = 0  # if only these are beyond it
    first_bad: tuple[int, ...] = ()
    worst_row: float = 0.0
    scan: Scan | None = None  # of B's values, if they were decoded on the way


def gaps_of(pairs: dict[str, Pair], workers: Workers) -> dict[str, Gap]:
    pairs = {name: each for name, each in pairs.items() if each.is_measurable}
    quantized = {
        n: as_quantized(p.b, p.a) for n, p in pairs.items() if p.is_quantized and p.a.numel
    }
    gaps = {}
    for name, sums in zip(quantized, row_errors(list(quantized.values()), workers), strict=True):
        distance, allowed = (
            math.sqrt(each / (sums.norm or 1)) for each in (sums.gap, sums.allowed)
        )
        few = sums.gap <= sums.allowed or 8 * sums.bad_rows < quantized[name][0].shape[0]
        a, b = pairs[name]
        explained = sums.explained or _rounded_before_an_offset(b, a)
        gaps[name] = Gap(
            distance,
            not distance if pairs[name].is_one_format else explained,
            allowed,
            sums.bad_rows if few else 0,
            sums.first_bad,
            sums.worst_row,
            sums.scan if quantized[name][0] is b and b.rounding else None,
        )
    plain = {name: (b, a) for name, (a, b) in pairs.items() if name not in quantized}
    measured = differences(list(plain.values()), Tolerance(), workers)
    for (name, (ours, theirs)), gap in zip(plain.items(), measured, strict=True):
        distance = gap.l2 / (gap.norm_b or 1) if gap.measured else math.nan
        cast = not gap.changed or (ours.dtype != theirs.dtype and gap.cast)
        gaps[name] = Gap(distance, cast or _rounded_on_the_way(ours, theirs, distance))
    return {name: gaps[name] for name in pairs}


def went_through_16_bits(copy: Tensor, original: Tensor) -> bool:
    """Whether the copy has the original's values in half precision, whatever its own dtype."""
    once = [Cast(original, dtype) for dtype in HALF_PRECISION]
    twice = [Cast(each, other) for each, other in zip(once, HALF_PRECISION[::-1], strict=True)]
    return any(equal_values(copy, Cast(each, copy.dtype)) for each in (*once, *twice))


def as_quantized(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
    """Scales are shared along the stored rows, which for a Conv1D layer are the model's columns."""
    if (
        isinstance(ours, Strided)
        and ours.strides == (1, ours.shape[0])
        and ours.base.shape == ours.shape[::-1]
    ):
        return ours.base, transposed(theirs)
    return ours, theirs


def _rounded_before_an_offset(ours: Tensor, theirs: Tensor) -> bool:
    if not (ours.rounding and (step := ours.rounding.absolute) and ours.numel <= _SAMPLED_VALUES):
        return False
    x, y = ours.values(), theirs.values()
    # The source itself may be a narrower copy of what was converted.
    half_a_step = theirs.dtype.half_step if theirs.dtype in HALF_PRECISION else 0
    return np.allclose(x, y, half_a_step, 2 * step) or any(
        np.allclose(x, dtype.round(y), step, 2 * step) for dtype in HALF_PRECISION
    )


def _of_one_original(a: Tensor, b: Tensor) -> bool:
    """A float16 copy has more bits than a bfloat16 one, and nearly always rounds to it."""
    fine, coarse = (
        t.values(0, _SAMPLED_VALUES)
        for t in sorted((a, b), key=lambda t: t.dtype.name, reverse=True)
    )
    rounded = BFLOAT16.round(fine)
    return bool((rounded != fine).any() and (rounded == coarse).mean() > 0.85)


def _rounded_on_the_way(ours: Tensor, theirs: Tensor, distance: float) -> bool:
    if not (ours.dtype.is_plain_float and theirs.dtype.kind == "float"):
        return False
    if distance <= FLOAT32_SUMS and isinstance(theirs, Computed):
        return True
    mixed = ours.dtype.bits == theirs.dtype.bits == 16 and ours.dtype != theirs.dtype
    if mixed and distance <= _TWO_16_BIT_COPIES and _of_one_original(ours, theirs):
        return True
    if went_through_16_bits(ours, theirs):
        return True
    # Gemma's norms compute with one more than is stored, and quantizers round that sum.
    if len(ours.shape) != 1 or ours.numel > _SAMPLED_VALUES:
        return False
    x, y = ours.values(), theirs.values()
    return any(np.array_equal(x, each.round(each.round(y + 1) - 1)) for each in HALF_PRECISION)
