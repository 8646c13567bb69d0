"""Compares two tensors and scans the first of them, in one read of each."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ckptdiff.core.dtypes import Array
from ckptdiff.core.tensors import Tensor
from ckptdiff.stats.difference import range_difference, worth_compiling
from ckptdiff.stats.jobs import Range, Workers
from ckptdiff.stats.scan import Scan, Scanner
from ckptdiff.stats.sums import Difference, Tolerance


def differences_and_scans(
    pairs: Sequence[tuple[Tensor, Tensor]], workers: Workers
) -> list[tuple[Difference, Scan]]:
    results = [(Difference(), Scan())] * len(pairs)
    work = partial(_both, compiled=worth_compiling(pairs))
    for index, (difference, scan) in workers.run(work, pairs, "comparing"):
        results[index] = (results[index][0] + difference, results[index][1] + scan)
    return results


def _both(part: Range, compiled: bool) -> tuple[Difference, Scan]:
    first = _Tapped(part.tensors[0], compiled)
    tapped = Range((first, part.tensors[1]), part.start, part.stop)
    return range_difference(tapped, Tolerance(), compiled), first.scanner.result()


class _Tapped(Tensor):
    """Shows a scanner whatever is read through it."""

    def __init__(self, base: Tensor, compiled: bool) -> None:
        super().__init__(base.dtype, base.shape)
        self._base = base
        self.scanner = Scanner(base.dtype, compiled)

    def read_into(self, start: int, out: Array) -> None:
        self._base.read_into(start, out)
        self.scanner.add(out.view(self.dtype.numpy), start // self.dtype.itemsize)
