"""How far two outputs are apart. It only reads, so it also runs in the caller's process."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ckptdiff.backends.outputs import Distance

FEW_LABELS = 16


class Output(NamedTuple):
    main: torch.Tensor
    has_logits: bool
    others: Mapping[str, torch.Tensor]  # such as boxes, or the ends of answers


def relative_error(a: torch.Tensor, b: torch.Tensor) -> float:
    """The mean over positions. Over the whole tensor, the first token would drown the rest."""
    if a.shape[:-1] != b.shape[:-1] or a.dim() != b.dim():
        return math.inf
    if not a.numel():
        return 0.0
    a, b = (torch.atleast_2d(each).flatten(0, -2) for each in (a, b))
    width = min(a.shape[1], b.shape[1])  # one vocabulary may have grown
    sizes, gaps = [], []
    for ours, theirs in zip(a[:, :width].split(32), b[:, :width].split(32), strict=True):
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        gaps.append((ours - theirs).where(differs, 0).norm(dim=1))
        sizes.append(ours.nan_to_num(0, 0, 0).norm(dim=1))
    size = torch.cat(sizes)
    error = float((torch.cat(gaps) / (size + 1e-3 * size.mean() + 1e-30)).mean())
    return math.inf if math.isnan(error) else error


def distance(a: Output, b: Output, kl: torch.Tensor | None = None) -> Distance:
    """`kl` has their divergences, if those are known already."""
    others = (relative_error(a.others[key], b.others[key]) for key in a.others.keys() & b.others)
    error = max([_main_error(a, b), *others])
    if not a.has_logits:
        return Distance(error, None)
    return Distance(error, float((divergences(a, b) if kl is None else kl).mean().clamp_min(0)))


def divergences(a: Output, b: Output) -> torch.Tensor:
    """KL(A‖B) at each position."""
    parts: list[float] = []  # small tensors among large ones would pin the heap
    for rows_a, rows_b in zip(*(rows.split(4) for rows in _as_rows(a, b)), strict=True):
        log_a, log_b = rows_a.double().log_softmax(1), rows_b.double().log_softmax(1)
        parts += (log_a.exp() * (log_a - log_b).where(log_a > -torch.inf, 0)).sum(1).tolist()
    return torch.tensor(parts, dtype=torch.float64)


def top_choices(a: Output, b: Output) -> list[tuple[int, int]]:
    """Each side's most likely token or label, at each position."""
    rows_a, rows_b = _as_rows(a, b)
    return list(zip(rows_a.argmax(1).tolist(), rows_b.argmax(1).tolist(), strict=True))


def share_of_new_tokens(*outputs: Output) -> float | None:
    """The mean probability of the tokens that only the larger vocabulary has."""
    smaller, larger = sorted((each.main for each in outputs), key=lambda main: main.shape[-1])
    width = smaller.shape[-1]
    if not (outputs[0].has_logits and FEW_LABELS < width < larger.shape[-1]):
        return None
    odds = larger[..., width:].logsumexp(-1) - larger[..., :width].logsumexp(-1)
    return float(odds.sigmoid().mean())


def _as_rows(a: Output, b: Output) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each position, without the tokens that only one vocabulary has."""
    x, y = (each.main.reshape(-1, each.main.shape[-1]) for each in (a, b))
    width = min(x.shape[1], y.shape[1])
    return x[:, :width], y[:, :width]


def _main_error(a: Output, b: Output) -> float:
    x, y = _as_rows(a, b)
    # A constant changes no probability. With a few labels, what is left can be near nothing.
    centre = a.has_logits and x.shape[1] > FEW_LABELS
    errors = []
    for rows in zip(x.split(8), y.split(8), strict=True):
        centred = [r - r.nan_to_num(0, 0, 0).mean(1, keepdim=True) if centre else r for r in rows]
        errors.append(relative_error(*centred))
    return statistics.fmean(errors)
