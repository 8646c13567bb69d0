"""How far a quantized format moves the weights that it stores."""

from __future__ import annotations

import math
from dataclasses import dataclass

SLACK = 1.35  # real matrices show up to a fifth more than a format's usual error
WHOLE_TENSOR = 0


@dataclass(frozen=True)
class Rounding:
    name: str
    error: float  # relative L2, on bell-shaped weights
    # How many neighbours share a scale. An outlier among them coarsens them all.
    group: int = 1
    calibrated: bool = False  # whether its quantizers may also move weights on purpose
    absolute: float = 0.0  # for each value, whatever its size


def usual_peak(count: int) -> float:
    """The largest of so many bell-shaped values, in standard deviations."""
    return max(0.9 * math.sqrt(2 * math.log(max(count, 1))), 1.0)


def of_integers(name: str, bits: int, group: int, values: int, calibrated: bool) -> Rounding:
    """Even steps from minus to plus a group's largest value."""
    step = 2 * usual_peak(group or values) / max(2**bits - 2, 1)
    return Rounding(name, step / math.sqrt(12), group, calibrated)
