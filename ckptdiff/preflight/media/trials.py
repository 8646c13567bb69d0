"""Which of a column's shapes the model refuses, found in few forward passes."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ckptdiff.backends import TransformersBackend
from ckptdiff.backends.intake import SIDES, Intake
from ckptdiff.core.names import count
from ckptdiff.core.tensors import Shape

_MOST_TRIALS = 16


@dataclass
class Trials:
    model: TransformersBackend
    name: str
    intake: Intake
    wrong: set[Shape] = field(default_factory=set)  # padding a batch does not fix these
    short: set[Shape] = field(default_factory=set)
    long: set[Shape] = field(default_factory=set)
    untried: set[Shape] = field(default_factory=set)
    errors: dict[Shape, str] = field(default_factory=dict)

    def run(self, shapes: Iterable[Shape]) -> None:
        groups: dict[Shape, list[Shape]] = defaultdict(list)
        for shape in shapes:
            groups[self._at_usual_size(shape)].append(shape)
        usual = tuple(self.intake.shape)
        # Transposed rows make a group for each length.
        self.wrong |= (refused := self._refused([key for key in groups if key != usual]))
        for key, members in groups.items():
            if key in refused or key in self.untried:
                (self.wrong if key in refused else self.untried).update(members)
                self.errors |= dict.fromkeys(members, self.errors.get(key, ""))
            elif not self.intake.any_size:
                self.wrong |= self._refused([shape for shape in members if shape != usual])
            elif sum(self.intake.extends) == 1:
                self._along_time(sorted(members, key=self.size))
            else:
                self.short |= self._refused(members, expected=False)

    def size(self, shape: Shape) -> int:
        """Its length in time, or its pixels; -1 if it has other axes than the model's."""
        if len(shape) != len(self.intake.shape):
            return -1
        return math.prod(n for n, along in zip(shape, self.intake.extends, strict=True) if along)

    def _at_usual_size(self, shape: Shape) -> Shape:
        if len(shape) != len(self.intake.shape):
            return shape
        sizes = zip(shape, self.intake.shape, self.intake.extends, strict=True)
        return tuple(usual if along else own for own, usual, along in sizes)

    def _fails(self, shape: Shape) -> bool:
        self.errors[shape] = self.model.input_refusal(self.name, list(shape))
        return bool(self.errors[shape])

    def _affordable(self, shape: Shape) -> bool:
        usual = self.intake.shape
        each = math.prod(usual) // self.size(tuple(usual))
        return math.prod(shape) <= max(self.intake.most * each, 2 * math.prod(usual))

    def _refused(self, shapes: list[Shape], expected: bool = True) -> set[Shape]:
        """Of many, a spread is tried. If all of it is refused as `expected`, so are the rest."""
        ordered = sorted(filter(self._affordable, shapes), key=math.prod)
        step = max(len(ordered) - 1, 0) / (_MOST_TRIALS - 1)
        tried = {ordered[round(n * step)] for n in range(_MOST_TRIALS) if ordered}
        refused = set(filter(self._fails, sorted(tried)))
        if expected and refused == tried:
            return set(shapes)
        self.untried |= set(shapes) - tried
        return refused

    def _along_time(self, ordered: list[Shape]) -> None:
        """The lengths that run lie between two limits, so the extremes usually settle it."""
        usual = self.size(tuple(self.intake.shape))
        shorter = [shape for shape in reversed(ordered) if self.size(shape) < usual]
        longer = [shape for shape in ordered if self.size(shape) > usual]
        beyond = {shape for shape in longer if not self._affordable(shape)}
        for outwards, refused in ((shorter, self.short), (longer, self.long)):
            within = [shape for shape in outwards if shape not in beyond]
            if within and self._fails(within[-1]):
                refused.update(outwards[bisect_left(within, True, key=self._fails) :])
        self.untried |= beyond - self.long


def described(shape: Shape, axes: list[str], only: list[bool] | None = None) -> str:
    """Such as "80 mel bins, 3,000 frames". `only` marks the axes to name."""
    if len(shape) != len(axes):
        return f"shape {list(shape)}"
    only = only or [True] * len(axes)
    named = {axis: n for axis, n, wanted in zip(axes, shape, only, strict=True) if wanted}
    parts = [count(n, a.removesuffix("s"), a) for a, n in named.items() if a not in SIDES]
    if named.keys() & SIDES:
        parts.append(f"{shape[-2]:,} by {shape[-1]:,} pixels")
    return ", ".join(parts)
