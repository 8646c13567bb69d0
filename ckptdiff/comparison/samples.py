"""A few values of every tensor, from the same places in each of several related models.

They tell which models are worth a whole Comparison, and miss what lies elsewhere in a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar
from zlib import crc32

import numpy as np

from ckptdiff.comparison.comparison import Comparison
from ckptdiff.comparison.gaps import FLOAT32_SUMS
from ckptdiff.comparison.ties import is_vocabulary_matrix
from ckptdiff.containers.recipes import Unread
from ckptdiff.core.dtypes import BFLOAT16, FLOAT32, HALF_PRECISION, Array, DType, narrowest_dtype
from ckptdiff.core.files import keep_open
from ckptdiff.core.names import is_constant
from ckptdiff.core.tensors import Shape, Tensor
from ckptdiff.model import Model
from ckptdiff.stats import Workers

_Key = TypeVar("_Key", bound=Hashable)
VALUES = 1 << 16
_MOST_TENSORS = 1024  # a mixture of experts has tens of thousands
_LARGEST = 1e15  # its square must fit a float32
_DECISIVE = 12.0  # a log-likelihood ratio: chance gives it once in 160,000 times


@dataclass(frozen=True)
class Sample:
    """One row for each tensor of its Frame. Rows that the frame gained later are absent."""

    values: Array  # zeros where a row is short, absent or spoiled
    sizes: Array  # how many values each row has; 0 if the model lacks that tensor
    is_matrix: Array
    spoiled: Array  # by NaN or infinity
    error: Array  # of its quantized format, in relative L2; 0 for plain floats
    grids: list[DType]  # the narrowest dtype that holds each row's values
    stored_names: list[str]
    vocabulary: int  # rows in its token tables
    is_upcast: bool  # stored in a wider dtype than its values need

    @property
    def step(self) -> Array:
        """The largest relative error that rounding to each row's grid leaves."""
        return np.array([grid.half_step for grid in self.grids])

    @property
    def noise(self) -> Array:
        """The squared error that two roundings, or quantizing, may leave in each row."""
        relative = self.step**2 / 4 + (1.5 * self.error) ** 2 + FLOAT32_SUMS**2
        return np.asarray(relative * squares(self.values))

    @property
    def coarseness(self) -> float:
        """Of most of its matrices, so that a layer which is kept wider does not count."""
        rows = self.is_matrix & (self.sizes > 0)
        return float(np.median(np.maximum(self.step, self.error)[rows])) if rows.any() else 0.0

    def rounded(self, grids: list[DType]) -> Sample:
        values = self.values.copy()
        for grid in HALF_PRECISION:
            rows = [n for n, each in enumerate(grids[: len(values)]) if each is grid]
            values[rows] = np.nan_to_num(grid.round(values[rows]), posinf=0, neginf=0)
        return replace(self, values=values)

    def is_constant(self, rows: Array) -> Array:
        """As norms and biases are before any training."""
        values = self.values[rows]
        unused = np.arange(values.shape[1]) >= self.sizes[rows, None]
        return np.asarray(((values == values[:, :1]) | unused).all(1))


class Frame:
    """The places that are sampled, under the names that one model gives its tensors."""

    def __init__(self, anchor: Model, workers: Workers, values: int = VALUES) -> None:
        self.anchor, self.workers = anchor, workers
        tensors = len(anchor.tensors)
        self._stride = tensors // _MOST_TENSORS + 1
        self._width = max(values * self._stride // max(tensors, 1) // 32, 2) * 32
        self._rows: dict[tuple[str, Shape], int] = {}

    def take(self, model: Model) -> Sample | None:
        """None for another kind or size of model."""
        found = Comparison(self.anchor, model, self.workers).weights
        smaller = len(found.pairs) + min(len(found.only_a), len(found.only_b))
        if not found.alike or 2 * found.alike < smaller:
            return None
        tensors = {name: pair.b for name, pair in found.pairs.items()} | found.only_b
        if any(tensor.is_matrix for tensor in found.only_b.values()):  # a head for another task
            tensors = {name: each for name, each in tensors.items() if name not in found.tied}
        chosen = {
            self._row_of(name, tensor): name
            for name, tensor in tensors.items()
            if tensor.numel and not (is_constant(name, tensor) or isinstance(tensor, Unread))
            if crc32(name.encode(errors="replace")) % self._stride == 0
        }
        tables = (t.shape[0] for n, t in tensors.items() if is_vocabulary_matrix(n, t))
        rows = max([*tables, *(theirs for _, theirs in found.rows.values())], default=0)
        return self._read(
            {row: tensors[name] for row, name in chosen.items()},
            [found.labels.get(name := chosen.get(row, ""), name) for row in self._rows.values()],
            rows,
        )

    def _row_of(self, name: str, tensor: Tensor) -> int:
        shape = tensor.shape[1:] if is_vocabulary_matrix(name, tensor) else tensor.shape
        return self._rows.setdefault((name, shape), len(self._rows))

    def _read(self, tensors: dict[int, Tensor], names: list[str], vocabulary: int) -> Sample:
        height = len(self._rows)
        values = np.zeros((height, self._width), np.float32)
        sizes, error, is_matrix = np.zeros(height, int), np.zeros(height), np.zeros(height, bool)
        by_dtype: dict[DType, list[int]] = {}
        with keep_open(), np.errstate(all="ignore"):
            for row, tensor in tensors.items():
                sizes[row] = min(tensor.numel, self._width)
                values[row, : sizes[row]] = tensor.values(0, self._width)
                is_matrix[row] = tensor.is_matrix
                error[row] = tensor.rounding.error if tensor.rounding else 0
                by_dtype.setdefault(tensor.dtype, []).append(row)
        spoiled = np.asarray(~(np.abs(values) < _LARGEST).all(1))
        values[spoiled] = 0
        grids, is_upcast = [FLOAT32] * height, False
        for dtype, rows in by_dtype.items():
            # A norm of ones fits every grid, so tensors of one dtype are judged together.
            is_telling = is_matrix[rows].any() or dtype in HALF_PRECISION
            grid = narrowest_dtype(values[rows]) if is_telling else FLOAT32
            is_upcast |= grid is not dtype and grid in HALF_PRECISION
            for row in rows:
                grids[row] = grid
        return Sample(values, sizes, is_matrix, spoiled, error, grids, names, vocabulary, is_upcast)


def squares(values: Array) -> Array:
    return products(values, values)


def products(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", a, b, dtype=np.float64))


def shared_rows(*samples: Sample, matrices: bool = False) -> Array:
    first, height = samples[0], min(len(each.sizes) for each in samples)
    rows = first.is_matrix[:height] if matrices else first.sizes[:height] > 0
    for each in samples:
        rows = rows & (each.sizes[:height] == first.sizes[:height]) & ~each.spoiled[:height]
    return np.flatnonzero(rows)


def cosines(a: Sample, b: Sample, rows: Array) -> Array:
    x, y = a.values[rows], b.values[rows]
    return np.asarray(products(x, y) / np.maximum(np.sqrt(squares(x) * squares(y)), 1e-300))


def are_related(a: Sample, b: Sample) -> bool:
    """Two initialisations have a cosine near 0. The median passes over fixed tables."""
    rows = shared_rows(a, b, matrices=True)
    rows = rows[squares(a.values[rows]) > 0]
    return len(rows) > 0 and bool(np.median(cosines(a, b, rows)) > 0.4)


def unequal_rows(copy: Sample, original: Sample) -> Array:
    """Those that rounding the original to the copy's dtype does not give."""
    rows = shared_rows(copy, original)
    ours, theirs = copy.values[rows], original.values[rows]
    step = copy.step[rows, None].astype(np.float32)
    # float16 has fewer bits near zero.
    allowed = 1.02 * step * np.abs(theirs) + np.float32(2.0**-25) * (step > FLOAT32_SUMS)
    return np.asarray(rows[(np.abs(ours - theirs) > allowed).any(1)])


def distance(a: Sample, b: Sample) -> float:
    """Between their matrices, in relative L2."""
    rows = shared_rows(a, b, matrices=True)
    apart = squares(a.values[rows] - b.values[rows]).sum()
    return math.sqrt(apart / (squares(b.values[rows]).sum() or 1))


def share_of_change(sample: Sample, start: Sample, end: Sample) -> float:
    """How far it has come along the way from `start` to `end`: 0 at one, and 1 at the other."""
    rows = shared_rows(sample, start, end, matrices=True)
    change, way = (each.values[rows] - start.values[rows] for each in (sample, end))
    return float(products(change, way).sum() / length) if (length := squares(way).sum()) else 1.0


def likeliest_sources(copy: Sample, sources: Mapping[_Key, Sample]) -> list[_Key]:
    """The one that the copy's values fit best, then any that they do not rule out beside it.

    Rounding errors are independent of the difference between two sources, so over many values
    the true one wins even where that difference is far smaller than one step.
    """
    rows = shared_rows(copy, *sources.values())
    # Two quantizations of one model often have a tensor in one format, which is then equal.
    in_common = np.any([each.error[rows] == copy.error[rows] for each in sources.values()], 0)
    telling = ~in_common | (copy.error[rows] == 0)
    rows = rows[telling] if (copy.error[rows][telling] > 0).any() else rows
    ours, quantized = copy.values[rows], copy.error[rows] > 0
    # Where a source fits exactly, one stray value must not outweigh all the other rows.
    floor = copy.noise[rows] * np.where(quantized, 1e-6, 0.02) + 1e-30

    def misfit(source: Sample) -> float:
        theirs = source.values[rows]
        # Quantizers shrink a tensor a little, as weight decay does.
        scale = np.where(quantized, products(ours, theirs) / (squares(theirs) + 1e-300), 1)
        left = squares(ours - scale[:, None].astype(np.float32) * theirs)
        return float((copy.sizes[rows] * np.log(left + floor)).sum() / 2)

    def least_misfit(source: Sample) -> float:
        if not quantized.any():
            return misfit(source.rounded(copy.grids))
        # It may have been loaded in bfloat16 on its way to the quantizer.
        return min(misfit(source), misfit(source.rounded([BFLOAT16] * len(source.grids))))

    scores = {key: least_misfit(source) for key, source in sources.items()}
    best = min(scores.values())
    return sorted((k for k in scores if scores[k] < best + _DECISIVE), key=scores.__getitem__)
