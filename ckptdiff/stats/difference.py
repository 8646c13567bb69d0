"""Streams pairs of tensors through the fastest kernel that is exact for them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ckptdiff.stats.jobs import Range, Workers
from ckptdiff.stats.sums import Difference, Tolerance, reference_difference
from ckptdiff.tensors import Tensor

__all__ = ["Difference", "Tolerance", "differences", "equal_values"]

# Below this many values numpy finishes before a kernel is compiled.
_WORTH_COMPILING = 4_000_000


def differences(
    pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, workers: Workers
) -> list[Difference]:
    """One result for each pair; the two tensors of a pair have the same shape."""
    compiled = sum(a.numel for a, _ in pairs) >= _WORTH_COMPILING
    work = partial(range_difference, tolerance=tolerance, compiled=compiled)
    results = [Difference()] * len(pairs)
    for index, difference in workers.run(work, pairs, "comparing"):
        results[index] += difference
    return results


def equal_values(a: Tensor, b: Tensor) -> bool:
    """Stops at the first chunk that differs, so asking about unrelated tensors is cheap."""
    if a.shape != b.shape or not comparable(a, b):
        return False
    if a.identity() == b.identity():
        return True
    for start, (raw_a, raw_b) in Range((a, b), 0, a.units).chunks():
        if a.dtype == b.dtype and raw_a.tobytes() == raw_b.tobytes():
            continue
        if reference_difference((a.dtype, b.dtype), raw_a, raw_b, start, Tolerance()).changed:
            return False
    return True


def comparable(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype or "opaque" not in (a.dtype.kind, b.dtype.kind)


def range_difference(part: Range, tolerance: Tolerance, compiled: bool) -> Difference:
    types = (part.tensors[0].dtype, part.tensors[1].dtype)
    running = None
    if compiled:
        from ckptdiff.stats.kernels import RunningSums  # loads LLVM

        running = RunningSums.start(types, tolerance)
    total = Difference()
    for start, (a, b) in part.chunks():
        done = running.add(a, b) if running else 0
        if done < a.size:
            total += reference_difference(types, a[done:], b[done:], start + done, tolerance)
    return total + running.result() if running else total
