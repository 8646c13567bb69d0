"""Streams pairs of tensors through the fastest kernel that is exact for them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from functools import partial

from ckptdiff.core.dtypes import DType
from ckptdiff.core.tensors import Tensor
from ckptdiff.stats import jit
from ckptdiff.stats.feed import Chunks, unhandled_chunks
from ckptdiff.stats.jobs import Range, Workers
from ckptdiff.stats.sums import Difference, Tolerance, reference_difference

__all__ = ["Difference", "Tolerance", "differences", "equal_values"]

# Below this many values numpy finishes before a kernel is compiled.
_WORTH_COMPILING = 4_000_000
# Larger temporaries would leave the cache, and come fresh from the operating system each time.
_REFERENCE_VALUES = 15_000


def differences(
    pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, workers: Workers
) -> list[Difference]:
    """One result for each pair; the two tensors of a pair have the same shape."""
    work = partial(range_difference, tolerance=tolerance, compiled=worth_compiling(pairs))
    results = [Difference()] * len(pairs)
    for index, difference in workers.run(work, pairs, "comparing"):
        results[index] += difference
    return results


def worth_compiling(pairs: Sequence[tuple[Tensor, Tensor]]) -> bool:
    return sum(a.numel for a, _ in pairs) >= _WORTH_COMPILING


def equal_values(a: Tensor, b: Tensor, rounded: bool = False) -> bool:
    """Stops at the first chunk that differs, so asking about unrelated tensors is cheap."""
    if a.shape != b.shape or not comparable(a, b):
        return False
    if a.identity() == b.identity():
        return True
    for start, (raw_a, raw_b) in Range((a, b), 0, a.units).chunks():
        if a.dtype == b.dtype and raw_a.tobytes() == raw_b.tobytes():
            continue
        found = reference_difference((a.dtype, b.dtype), raw_a, raw_b, start, Tolerance())
        if found.changed and not (rounded and found.cast):
            return False
    return True


def equal_after_a_cast(a: Tensor, b: Tensor) -> bool:
    """Whether either is the other, rounded to its own dtype."""
    return equal_values(a, b, rounded=True) or equal_values(b, a, rounded=True)


def comparable(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype or "opaque" not in (a.dtype.kind, b.dtype.kind)


def range_difference(part: Range, tolerance: Tolerance, compiled: bool) -> Difference:
    types = (part.tensors[0].dtype, part.tensors[1].dtype)
    running = _RunningSums(types, tolerance)
    total = Difference()
    for start, (a, b) in running.left_over(part) if compiled else part.chunks():
        for first in range(0, a.size, _REFERENCE_VALUES):
            piece = slice(first, first + _REFERENCE_VALUES)
            total += reference_difference(types, a[piece], b[piece], start + first, tolerance)
    return total + running.result()


class _RunningSums:
    """The sums over one range, kept where a kernel can add to them without the GIL."""

    def __init__(self, types: tuple[DType, DType], tolerance: Tolerance) -> None:
        self._types = types
        self._tolerant = bool(tolerance)
        self._in_float32 = types[0] == types[1] and types[0].kind == "float" and not tolerance
        self._sums = (ctypes.c_double * 10)(*[0.0] * 8, tolerance.atol, tolerance.rtol)

    def left_over(self, part: Range) -> Chunks:
        """Adds all that a kernel can take; the rest is the reference's."""
        first = jit.kernel(
            "float32" if self._in_float32 else "float64", self._types, self._tolerant
        )
        for start, (a, b) in unhandled_chunks(first, part, self._sums):
            done = 0
            if self._in_float32 and (wide := jit.kernel("float64", self._types, False)):
                done = a.size - a.size % wide.step
                if done and not wide.call(jit.address(a), jit.address(b), done, self._sums):
                    done = 0
            yield start + done, [a[done:], b[done:]]

    def result(self) -> Difference:
        squares_a, squares_b, squares_gap, dot, changed, far, uncast, max_abs = self._sums[:8]
        norm_a, norm_b = math.sqrt(squares_a), math.sqrt(squares_b)
        return Difference(
            changed=int(changed),
            max_abs=max_abs,
            l2=math.sqrt(squares_gap),
            norm_a=norm_a,
            norm_b=norm_b,
            cosine=dot / norm_a / norm_b if norm_a and norm_b else 0.0,
            close=not (far if self._tolerant else changed),
            cast=not uncast,
        )
