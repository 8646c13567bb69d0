"""What one tensor's values look like: NaN and Inf, the largest magnitude, all the same."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ckptdiff.dtypes import Array, DType
from ckptdiff.stats.jobs import Range, Workers
from ckptdiff.tensors import Shape, Tensor

_POSITIONS_KEPT = 5


@dataclass(frozen=True)
class NonFinite:
    nan: int = 0
    inf: int = 0
    first: tuple[int, ...] = ()  # flat positions

    def __bool__(self) -> bool:
        return bool(self.first)

    def __add__(self, later: NonFinite) -> NonFinite:
        if not later:
            return self
        first = (self.first + later.first)[:_POSITIONS_KEPT]
        return NonFinite(self.nan + later.nan, self.inf + later.inf, first)

    def positions(self, shape: Shape) -> list[list[int]]:
        return [[int(i) for i in np.unravel_index(flat, shape)] for flat in self.first]

    @staticmethod
    def of(values: Array, start: int) -> NonFinite:
        finite = np.isfinite(values)
        if finite.all():
            return NonFinite()
        bad = np.flatnonzero(~finite)
        nan = int(np.count_nonzero(np.isnan(values)))
        return NonFinite(nan, bad.size - nan, tuple(start + int(i) for i in bad[:_POSITIONS_KEPT]))


@dataclass(frozen=True)
class Scan:
    count: int = 0
    non_finite: NonFinite = NonFinite()
    max_abs: float = 0.0  # among the finite values
    constant: float | None = None  # the value, if there is only one

    def __add__(self, later: Scan) -> Scan:
        if not self.count:
            return later
        return Scan(
            self.count + later.count,
            self.non_finite + later.non_finite,
            max(self.max_abs, later.max_abs),
            self.constant if self.constant == later.constant else None,
        )


def scans(tensors: Sequence[Tensor], workers: Workers) -> list[Scan]:
    results = [Scan()] * len(tensors)
    for index, scan in workers.run(_scan_range, [(tensor,) for tensor in tensors], "scanning"):
        results[index] += scan
    return results


def _scan_range(part: Range) -> Scan:
    dtype = part.tensors[0].dtype
    total = Scan()
    largest_bits = count = 0
    for start, (raw,) in part.chunks():
        # Once values are known to vary, an ordinary chunk only needs its largest magnitude.
        if total.count and total.constant is None and (bits := _largest_bits(dtype, raw)):
            largest_bits, count = max(largest_bits, bits), count + raw.size
        else:
            total += scan_chunk(dtype, raw, start)
    return total + Scan(count, max_abs=_value_of(dtype, largest_bits)) if count else total


def scan_chunk(dtype: DType, raw: Array, start: int) -> Scan:
    if dtype.kind == "opaque":
        return Scan(raw.size)
    if bits := _largest_bits(dtype, raw):
        # The magnitude is not zero, so equal values have equal bits.
        same = raw[0] == raw[-1] == raw[raw.size // 2] and bool((raw == raw[0]).all())
        constant = float(dtype.decode(raw[:1])[0]) if same else None
        return Scan(raw.size, NonFinite(), _value_of(dtype, bits), constant)
    return reference_scan(dtype, raw, start)


def reference_scan(dtype: DType, raw: Array, start: int) -> Scan:
    values = dtype.decode(raw)
    with np.errstate(all="ignore"):
        non_finite = NonFinite() if dtype.kind == "int" else NonFinite.of(values, start)
        finite = values[np.isfinite(values)] if non_finite else values
        if not finite.size:
            return Scan(raw.size, non_finite)
        if dtype.kind == "complex":
            return Scan(raw.size, non_finite, float(np.abs(finite).max()))
        low, high = finite.min(), finite.max()
    constant = float(low) if low == high and not non_finite else None
    return Scan(raw.size, non_finite, max(-float(low), float(high)) + 0.0, constant)


@cache
def _bit_limits(dtype: DType) -> tuple[np.dtype[np.integer], np.dtype[np.integer], int, int] | None:
    """Signed and unsigned views, the sign bit, and the bits of the largest finite value."""
    if dtype.kind != "float" or dtype.name.endswith(("fnuz", "fnu")):
        return None
    signed, unsigned = np.dtype(f"i{dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    if dtype.bits == 8:
        finite = np.isfinite(dtype.decode(np.arange(128, dtype=np.uint8)))
        largest = int(np.flatnonzero(finite)[-1])
    else:
        largest = int(dtype.encode(np.array([dtype.format.largest])).view(unsigned)[0])
    return signed, unsigned, 1 << (dtype.bits - 1), largest


def _largest_bits(dtype: DType, raw: Array) -> int:
    """The bits of the largest magnitude, or 0 if the chunk needs the reference's closer look.

    Floats order like their bits: as signed integers the maximum is the largest positive value,
    as unsigned ones the most negative. Integer maxima are several times faster than decoding.
    """
    limits = _bit_limits(dtype)
    if limits is None:
        return 0
    signed, unsigned, sign, largest = limits
    top = np.maximum.reduce
    bits = max(int(top(raw.view(signed))), int(top(raw.view(unsigned))) - sign)
    return bits if bits <= largest else 0


def _value_of(dtype: DType, bits: int) -> float:
    return float(dtype.decode(np.array([bits], f"u{dtype.itemsize}").view(dtype.numpy))[0])
