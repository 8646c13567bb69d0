"""How much of an adapter's change a tensor holds.

Quantization noise can be many times that change and hide it from any distance. But noise is
unrelated to the change, so it drops out of the projection onto it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np

from ckptdiff.core.dtypes import Array, DType
from ckptdiff.core.tensors import Tensor
from ckptdiff.stats.jobs import Range, Workers
from ckptdiff.stats.row_errors import blocks_of


@dataclass(frozen=True)
class Projection:
    """Dot products. `moved` is the tensor less the base, and `delta` the adapter's change."""

    delta: float = 0.0
    along: float = 0.0  # moved with delta
    moved: float = 0.0
    off: float = 0.0  # of the tensor less the exact merge
    norm: float = 0.0  # of the base
    # The same for the exact merge, had it been made in the given dtype.
    along_if_rounded: float = 0.0
    off_if_rounded: float = 0.0
    # The variance that the residual gives `along`, row by row.
    scatter: float = 0.0

    def __add__(self, other: Projection) -> Projection:
        return Projection(
            *(float(a + b) for a, b in zip(astuple(self), astuple(other), strict=True))
        )

    @property
    def strength(self) -> float:
        return self.along / self.delta if self.delta else 1.0

    @property
    def strength_if_rounded(self) -> float:
        return self.along_if_rounded / self.delta if self.delta else 1.0

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.scatter) / self.delta if self.delta else 0.0

    @property
    def residual(self) -> float:
        """The L2 that no multiple of the adapter explains."""
        return math.sqrt(max(self.moved - (self.along**2 / self.delta if self.delta else 0), 0))


def projections(
    triples: Sequence[tuple[Tensor, ...]], dtype: DType, workers: Workers
) -> list[Projection]:
    """Each triple is the tensor, the exact merge and the base."""
    results = [Projection()] * len(triples)
    for index, found in workers.run(partial(_project, dtype=dtype), triples, "projecting"):
        results[index] += found
    return results


def _project(part: Range, dtype: DType) -> Projection:
    def rounded(values: Array) -> Array:
        return dtype.decode(dtype.encode(values))

    total = Projection()
    with np.errstate(all="ignore"):
        for _, (found, merged, base) in blocks_of(part):
            lost = rounded(rounded(base) + (merged - base)) - merged
            moved, off = found - base, np.subtract(found, merged, out=found)
            delta = np.subtract(merged, base, out=merged)
            sizes, along, whole = _dots(delta, delta), _dots(moved, delta), _dots(moved, moved)
            rest = np.maximum(whole - along**2 / np.maximum(sizes, 1e-300), 0)
            total += Projection(
                sizes.sum(),
                along.sum(),
                whole.sum(),
                _dots(off, off).sum(),
                _dots(base, base).sum(),
                sizes.sum() + _dots(lost, delta).sum(),
                _dots(lost, lost).sum(),
                (rest * sizes).sum() / delta.shape[1],
            )
    return total


def _dots(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", a, b), np.float64)
