"""Whether one model is a copy of another, up to what their formats' rounding explains."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ckptdiff.comparator.decoding import as_real_values
from ckptdiff.comparator.pairing import Side, pair
from ckptdiff.comparator.ties import is_head, is_vocabulary_matrix
from ckptdiff.containers.recipes import Unread
from ckptdiff.core.dtypes import BY_NAME
from ckptdiff.core.tensors import Cast, Computed, Strided, Tensor, crop, transposed
from ckptdiff.judges import Environment
from ckptdiff.stats import Scan, Tolerance, Workers, differences, equal_values
from ckptdiff.stats.difference import comparable
from ckptdiff.stats.row_errors import row_errors

_TWO_16_BIT_COPIES = 0.0025  # each rounded from one original, and neither from the other
_FLOAT32_SUMS = 1e-6
_SAMPLED_VALUES = 1 << 16
_NARROW = (BY_NAME["bfloat16"], BY_NAME["float16"])


@dataclass
class Paired:
    """Two models' real values, under the names of `theirs`."""

    ours: Side
    theirs: Side
    pairs: dict[str, tuple[Tensor, Tensor]]
    labels: dict[str, str]  # what `ours` stores each under
    only_ours: dict[str, Tensor]
    only_theirs: dict[str, Tensor]
    tied: dict[str, str] = field(default_factory=dict)  # what `ours` lacks, and uses instead
    # Tables of which only the rows that both have are paired: how many each side has.
    rows: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Gap:
    distance: float  # relative L2
    explained: bool
    allowed: float = 0.0  # the distance that quantization explains
    bad_rows: int = 0  # if only these are beyond it
    first_bad: tuple[int, ...] = ()
    worst_row: float = 0.0
    scan: Scan | None = None


def paired(ours: Side, theirs: Side, environment: Environment) -> Paired:
    ours, theirs = as_real_values(ours, theirs)
    pairing = pair(theirs, ours, environment)
    result = Paired(ours, theirs, {}, {}, pairing.only_b, pairing.only_a)
    for name, (stored, tensor) in pairing.pairs.items():
        result.pairs[name] = (tensor, theirs.tensors[name])
        result.labels[name] = ours.labels.get(stored, stored)
    _pair_tied_heads(result)
    for name, (a, b) in result.pairs.items():
        if is_vocabulary_matrix(name, b) and a.shape != b.shape and a.shape[1:] == b.shape[1:]:
            shape = min(a.shape, b.shape)
            result.pairs[name] = (crop(a, shape), crop(b, shape))
            result.rows[name] = (a.shape[0], b.shape[0])
    return result


def _pair_tied_heads(result: Paired) -> None:
    """A side that stores one of two tied tables uses it for both."""
    tables = {n: p for n, p in result.pairs.items() if is_vocabulary_matrix(n, p[1])}
    for side, alone in enumerate((result.only_ours, result.only_theirs)):
        for name, tensor in list(alone.items()):
            twins = [
                n for n, p in tables.items() if p[side].shape == tensor.shape and "pos" not in n
            ]
            if (
                is_vocabulary_matrix(name, tensor)
                and (is_head(name) or "embed_tokens" in name)
                and twins
            ):
                a, b = tables[twins[0]]
                result.pairs[name] = (a, tensor) if side else (tensor, b)
                result.labels[name] = name
                result.tied |= {name: twins[0]} if side else {}
                del alone[name]


def is_measurable(ours: Tensor, theirs: Tensor) -> bool:
    unread = isinstance(ours, Unread) or isinstance(theirs, Unread)
    return ours.shape == theirs.shape and comparable(ours, theirs) and not unread


def gaps_of(found: Paired, names: Collection[str], workers: Workers) -> dict[str, Gap]:
    pairs = {name: found.pairs[name] for name in names if is_measurable(*found.pairs[name])}
    quantized = {
        name: _as_quantized(*p)
        for name, p in pairs.items()
        if (p[0].rounding or p[1].rounding) and p[0].numel
    }
    gaps = {}
    for name, sums in zip(quantized, row_errors(list(quantized.values()), workers), strict=True):
        distance, allowed = (
            math.sqrt(each / (sums.norm or 1)) for each in (sums.gap, sums.allowed)
        )
        few = sums.gap <= sums.allowed or 8 * sums.bad_rows < quantized[name][0].shape[0]
        gaps[name] = Gap(
            distance,
            sums.explained or _rounded_before_an_offset(*pairs[name]),
            allowed,
            sums.bad_rows * few,
            sums.first_bad,
            sums.worst_row,
            sums.scan if quantized[name][0] is pairs[name][0] and pairs[name][0].rounding else None,
        )
    plain = {name: both for name, both in pairs.items() if name not in quantized}
    measured = differences(list(plain.values()), Tolerance(), workers)
    for (name, (ours, theirs)), gap in zip(plain.items(), measured, strict=True):
        distance = gap.l2 / (gap.norm_b or 1) if gap.measured else math.nan
        cast = not gap.changed or (ours.dtype != theirs.dtype and gap.cast)
        gaps[name] = Gap(distance, cast or _rounded_on_the_way(ours, theirs, distance))
    return {name: gaps[name] for name in pairs}


def _as_quantized(ours: Tensor, theirs: Tensor) -> tuple[Tensor, Tensor]:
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
    half_a_step = 2.0 ** -(theirs.dtype.format.mantissa_bits + 1) if theirs.dtype in _NARROW else 0
    return np.allclose(x, y, half_a_step, 2 * step) or any(
        np.allclose(x, dtype.round(y), step, 2 * step) for dtype in _NARROW
    )


def _of_one_original(a: Tensor, b: Tensor) -> bool:
    """A float16 copy has more bits than a bfloat16 one, and nearly always rounds to it."""
    fine, coarse = (
        t.values(0, _SAMPLED_VALUES)
        for t in sorted((a, b), key=lambda t: t.dtype.name, reverse=True)
    )
    rounded = _NARROW[0].round(fine)
    return bool((rounded != fine).any() and (rounded == coarse).mean() > 0.85)


def _rounded_on_the_way(ours: Tensor, theirs: Tensor, distance: float) -> bool:
    if not (ours.dtype.kind == theirs.dtype.kind == "float" and ours.dtype.bits > 8):
        return False
    if distance <= _FLOAT32_SUMS and isinstance(theirs, Computed):
        return True
    mixed = ours.dtype.bits == theirs.dtype.bits == 16 and ours.dtype != theirs.dtype
    if mixed and distance <= _TWO_16_BIT_COPIES and _of_one_original(ours, theirs):
        return True
    through = (Cast(Cast(theirs, dtype), ours.dtype) for dtype in _NARROW)
    return any(equal_values(ours, copy) for copy in through)
