"""Compares a quantized tensor with its original by rows: one bad row hides in the total."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ckptdiff.core.dtypes import FLOAT32, Array
from ckptdiff.core.rounding import SLACK, WHOLE_TENSOR, Rounding, usual_peak
from ckptdiff.core.tensors import Tensor
from ckptdiff.stats.jobs import Range, Workers
from ckptdiff.stats.scan import Scan, Scanner, scans

_BLOCK_VALUES = 1 << 19  # large enough that threads seldom meet at the GIL
_ROW_SLACK = 3.0
_ROWS_KEPT = 5


@dataclass(frozen=True)
class RowErrors:
    """Sums of squares."""

    gap: float = 0.0
    norm: float = 0.0  # the original's
    allowed: float = 0.0
    bad_rows: int = 0
    first_bad: tuple[int, ...] = ()
    worst_row: float = 0.0  # of the bad ones, in relative L2
    scan: Scan = Scan()  # of the first tensor

    def __add__(self, later: RowErrors) -> RowErrors:
        return RowErrors(
            self.gap + later.gap,
            self.norm + later.norm,
            self.allowed + later.allowed,
            self.bad_rows + later.bad_rows,
            (self.first_bad + later.first_bad)[:_ROWS_KEPT],
            max(self.worst_row, later.worst_row),
            self.scan + later.scan,
        )

    @property
    def explained(self) -> bool:
        return self.gap <= self.allowed and not self.bad_rows


def row_errors(pairs: Sequence[tuple[Tensor, Tensor]], workers: Workers) -> list[RowErrors]:
    """Outliers coarsen their neighbours. That is worked out only for the pairs that need it."""
    results = [RowErrors()] * len(pairs)
    for index, found in workers.run(partial(_measure, peak=None), pairs, "comparing"):
        results[index] += found
    for index, (pair, found) in enumerate(zip(pairs, results, strict=True)):
        if not found.explained and found.gap < 0.5 * found.norm:
            work = partial(_measure, peak=scans(pair[1:], workers)[0].max_abs)
            results[index] = sum(
                (r for _, r in workers.run(work, [pair], "comparing")), RowErrors()
            )
    return results


def blocks_of(part: Range) -> Iterator[tuple[int, list[Array]]]:
    """The rows that begin in this range, a few at a time: the first one's number, and values."""
    shape = part.tensors[0].shape
    width = shape[-1] if shape and shape[-1] <= _BLOCK_VALUES else 1
    step = _BLOCK_VALUES // width
    first, stop = (-(-edge // width) for edge in (part.start, part.stop))
    for row in range(first, stop, step):
        start, end = row * width, min(row + step, stop) * width
        values = (t.values(start, end).astype(np.float32, copy=False) for t in part.tensors)
        yield row, [each.reshape(-1, width) for each in values]


def row_squares(values: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", values, values), np.float64)


def _measure(part: Range, peak: float | None) -> RowErrors:
    ours = part.tensors[0]
    roundings = [tensor.rounding for tensor in part.tensors if tensor.rounding]
    # A 16-bit partner has its own rounding.
    usual = sum(r.error**2 for r in roundings) + sum(
        2.0**-18 for t in part.tensors if t.dtype.bits == 16 and len(ours.shape) > 1
    )
    floor = sum(rounding.absolute**2 for rounding in roundings)
    total, scanner = RowErrors(), Scanner(FLOAT32, compiled=False)
    with np.errstate(all="ignore"):
        for row, (x, y) in blocks_of(part):
            scanner.add(x.reshape(-1), row * x.shape[1])
            gaps, norms = row_squares(np.subtract(x, y, out=x)), row_squares(y)
            allowed = usual * norms + floor * y.shape[1]
            if peak is not None:
                allowed = np.maximum(
                    allowed, sum(_coarsened(y, r, peak, ours.numel) for r in roundings)
                )
            # A short row's error scatters more.
            slack = _ROW_SLACK * (1 + 4 / y.shape[1])
            bad = np.flatnonzero(gaps > slack**2 * np.maximum(allowed, usual * norms.mean()))
            first = tuple((row + bad[:_ROWS_KEPT]).tolist())
            worst = float(
                np.sqrt((gaps[bad] / np.maximum(norms[bad], norms.mean())).max(initial=0))
            )
            total += RowErrors(
                gaps.sum(), norms.sum(), SLACK**2 * allowed.sum(), len(bad), first, worst
            )
    return replace(total, scan=scanner.result())


def _coarsened(values: Array, rounding: Rounding, peak: float, count: int) -> Array:
    """Each row's squared error, if the format's steps follow the largest value of each group."""
    rows, width = values.shape
    if rounding.group == WHOLE_TENSOR:
        return np.full(rows, width * (rounding.error / usual_peak(count) * peak) ** 2)
    peaks = np.maximum.reduceat(np.abs(values), np.arange(0, width, rounding.group), axis=1)
    factor = rounding.error / usual_peak(rounding.group)
    return np.asarray(row_squares(peaks) * width / peaks.shape[1] * factor**2)
