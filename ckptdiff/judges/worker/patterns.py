"""How one weight came from another: by rounding, by training, or by a known accident."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.nn.functional import normalize

from ckptdiff.judges.worker.lazy import Lazy, blocks

_ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11}
_SAMPLED_ROWS = 32
_LEAST_VALUES = 16
_LEFT_OVER = 0.1  # of the difference, that an explanation may leave
_LEFT_OVER_IF_MOVED = 0.4  # what was moved may have been trained as well
_LEAST_SCALING = 0.04  # weight decay alone shrinks a tensor by less


@dataclass
class Pattern:
    kind: str  # "same" and "rounded" are no difference, and "changed" is what training does
    distance: float = 0.0  # relative L2
    cosine: float = 1.0
    detail: Any = None


def precision_of(tensor: Any) -> float:
    """The relative step of the coarsest format that its values have been through."""
    return _step_of(_first_rows(tensor))


def rounding_between(a: Any, b: Any) -> float:
    """That step if one is the other rounded, going by their first rows; else 0."""
    if a.shape[1:] != b.shape[1:]:
        return 0.0
    if quantized := quantization_between(a, b):
        return quantized / 2  # what a leaf may show is counted in several steps
    x, y = _first_rows(a), _first_rows(b)
    x, y = x[: len(y), : y.shape[1]], y[: len(x), : x.shape[1]]
    stored = a.recipe.stored_as ^ b.recipe.stored_as
    for name, step in _ROUNDING.items():
        for fine, coarse in ((x, y), (y, x)):
            if _step_of(coarse) >= step and (name in stored or _step_of(fine) != _step_of(coarse)):
                agreeing = (fine.to(getattr(torch, name)).float() == coarse).float().mean()
                # Two 16-bit copies of one original were each rounded from that, not from the other.
                if agreeing >= (0.8 if _step_of(fine) else 1):
                    return step
    return 0.0


def quantization_between(a: Any, b: Any) -> float:
    return math.hypot(*(t.recipe.error for t in (a, b) if isinstance(t, Lazy)))


def _step_of(values: torch.Tensor) -> float:
    fits = (
        s for name, s in _ROUNDING.items() if values.to(getattr(torch, name)).float().equal(values)
    )
    return next(fits, 0.0)


def pattern_of(a: Any, b: Any, others: dict[str, Any], whole: bool) -> Pattern:
    """`others` are A's other tensors. Unless `whole`, only the first rows are looked at."""
    if a.shape != b.shape:
        return Pattern("reshaped", detail=[list(a.shape), list(b.shape)])
    pairs = (
        zip(_matrices(a), _matrices(b), strict=True)
        if whole
        else [(_first_rows(a), _first_rows(b))]
    )
    gaps, sums = [], torch.zeros(3, dtype=torch.float64)
    for x, y in pairs:
        if not (x.isfinite() == y.isfinite()).all():
            return Pattern("non-finite", detail="A" if y.isfinite().all() else "B")
        x, y = x.nan_to_num(0, 0, 0), y.nan_to_num(0, 0, 0)
        gaps.append((x - y).norm(dim=1).cpu())
        sums += torch.stack([x.square().sum(), y.square().sum(), (x * y).sum()]).cpu()
    gap = torch.cat(gaps)
    distance = float(gap.norm() / sums[:2].max().sqrt().clamp_min(1e-30))
    found = Pattern("changed", distance, float(sums[2] / sums[:2].prod().sqrt().clamp_min(1e-30)))
    if distance <= (quantization_between(a, b) or rounding_between(a, b)):
        return Pattern("rounded" if distance else "same", distance)
    if a.numel() >= _LEAST_VALUES and sums[0]:
        rows = gap.topk(min(_SAMPLED_ROWS, int((gap > 0).sum()))).indices.sort().values
        found.kind, found.detail = (
            _accident(a, b, rows, others, whole) if sums[1] else ("zero", None)
        )
    return found


def _accident(
    a: Any, b: Any, rows: torch.Tensor, others: dict[str, Any], whole: bool
) -> tuple[str, Any]:
    x, y = _rows(a, rows), _rows(b, rows)
    gap = float((x - y).norm())

    def explains(guess: torch.Tensor, left_over: float = _LEFT_OVER) -> bool:
        return float((guess - y).norm()) < left_over * gap

    # A norm that starts as all ones is both scaled and offset; exporters add 1.
    offset, scale = float((y - x).mean()), float((x * y).sum() / x.square().sum())
    if abs(offset) > 0.4 and explains(x + offset):
        return "offset", float(f"{offset:.3g}")
    if abs(scale - 1) > _LEAST_SCALING and x.std() > 0 and explains(x * scale):
        return "scaled", float(f"{scale:.3g}")
    # Tensors that are near each other anyway, such as norms, must match more closely.
    far = gap > 0.5 * float(x.norm())
    if not (far or whole):
        return "changed", None
    left_over = _LEFT_OVER_IF_MOVED if far else _LEFT_OVER
    if far and a.dim() == 2 and a.shape[0] == a.shape[1]:
        turned = torch.cat([block[:, rows] for block in _matrices(a)]).T
        if explains(turned, left_over):
            return "transposed", None
    for name, other in others.items():
        if other.shape == a.shape and other is not a and explains(_rows(other, rows), left_over):
            return "moved", name
    if far and len(x) > 1 and explains(_nearest_rows(_matrices(a), y), left_over):
        return "rows-permuted", None
    if far and len(x) >= 8 and explains(_nearest_rows(iter([x.T]), y.T).T, _LEFT_OVER):
        return "columns-permuted", None
    if a.dim() == 1 and x.sort().values.equal(y.sort().values):
        return "rows-permuted", None
    return "changed", None


def _matrices(tensor: Any) -> Iterator[torch.Tensor]:
    for block in blocks(tensor):
        block = torch.atleast_2d(block)
        yield block.flatten(0, 1) if block.dim() == 3 and block.shape[2] > 16 else block.flatten(1)


def _first_rows(tensor: Any) -> torch.Tensor:
    if isinstance(tensor, Lazy) and tensor.dim() == 2:
        return tensor.recipe.rows(0, min(len(tensor), _SAMPLED_ROWS))
    return next(islice(_matrices(tensor), 1))[:_SAMPLED_ROWS]


def _rows(tensor: Any, rows: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Lazy) and tensor.dim() == 2 and tensor.recipe.compute_rows:
        return torch.cat([tensor.recipe.rows(row, row + 1) for row in rows.tolist()])
    picked, start = [], 0
    for block in _matrices(tensor):
        picked.append(block[rows[(rows >= start) & (rows < start + len(block))] - start])
        if (start := start + len(block)) > rows[-1]:
            break
    return torch.cat(picked)


def _nearest_rows(candidates: Iterator[torch.Tensor], wanted: torch.Tensor) -> torch.Tensor:
    best, nearest = torch.full_like(wanted[:, 0], -2), torch.zeros_like(wanted)
    for block in candidates:
        for start in range(0, len(wanted), 1024):
            part = slice(start, start + 1024)
            cosines, places = (normalize(wanted[part]) @ normalize(block).T).max(dim=1)
            better = cosines > best[part]
            nearest[part][better], best[part][better] = block[places[better]], cosines[better]
    return nearest
