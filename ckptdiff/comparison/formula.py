"""Whether a stored position table is its formula, allowing for rounding and nothing more."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ckptdiff.core.dtypes import Array, narrowest_dtype
from ckptdiff.core.tensors import Tensor

_LEAST_COSINE = 0.5


@dataclass(frozen=True)
class Agreement:
    exact: bool
    max_abs: float
    rows: int
    broken_rows: list[int]
    finite: bool
    looks_learned: bool  # small, varied values throughout, where sines would reach 1


def agreement(stored: Tensor, formula: Array) -> Agreement:
    values = stored.array().astype(np.float64).reshape(-1, stored.shape[-1])
    expected = formula.astype(np.float64).reshape(values.shape)
    with np.errstate(all="ignore"):
        gap = np.abs(values - expected)
        # The angle is computed in float32, so its error, and the sine's, grows with the position.
        angle_error = (np.arange(len(values))[:, None] + 4) * 2.0**-22
        step = 2 * narrowest_dtype(values).half_step
        exact = bool((gap <= step * np.abs(expected) + angle_error).all())
        lengths = np.linalg.norm(values, axis=1), np.linalg.norm(expected, axis=1)
        cosine = (values * expected).sum(axis=1) / (lengths[0] * lengths[1])
        related = (cosine >= _LEAST_COSINE) & (lengths[0] < 4 * lengths[1])
    # The padding row is zero by formula, and has no direction to keep.
    broken = np.where(lengths[1] > 0, ~related, ~np.isfinite(lengths[0]))
    largest = float(gap[np.isfinite(gap)].max(initial=0.0))
    small = bool(((lengths[0] > 0) & (lengths[0] < lengths[1].max() / 3)).all())
    learned = small and bool(values.std(axis=0).all())
    return Agreement(
        exact,
        largest,
        len(values),
        np.flatnonzero(broken).tolist(),
        bool(np.isfinite(values).all()),
        learned,
    )
