"""Pairs layers by their shapes, and splits each group of equal shapes until no evidence is left."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from ckptdiff.comparison.refactoring.evidence import Evidence, objection
from ckptdiff.comparison.refactoring.layers import (
    Group,
    Layer,
    Pair,
    Shapes,
    in_declared_order,
    layers_of,
)
from ckptdiff.comparison.refactoring.possibilities import possibilities

_MOST_ROUNDS = 12


@dataclass
class Renaming:
    ordered: bool
    pairs: list[Pair] = field(default_factory=list)
    open: list[Group] = field(default_factory=list)  # layers that could change places
    unpaired: list[Layer] = field(default_factory=list)  # of either side
    objection: str | None = None

    @property
    def is_sure(self) -> bool:
        return not (self.open or self.unpaired or self.objection)

    def possibilities(self, most: int) -> list[list[Pair]]:
        """Ways to pair the open groups; one empty way if there is none."""
        return possibilities(self.open, self.ordered, most)

    def new_names(self, pairing: Iterable[Pair] = ()) -> dict[str, str]:
        """For each paired tensor, also one that keeps its name."""
        return {
            name: new.names.get(leaf) or ".".join((*new.path, leaf))
            for old, new in sorted((*self.pairs, *pairing), key=lambda pair: pair[0].place)
            for leaf, name in old.names.items()
        }


def infer(old: Shapes, new: Shapes, ordered: bool = False) -> Renaming:
    """`ordered` says that both are known to have their names as the modules declared them."""
    sides = layers_of(old), layers_of(new)
    by_shapes: dict[Hashable, Group] = {}
    for side, layers in enumerate(sides):
        for layer in layers:
            by_shapes.setdefault(layer.signature, ([], []))[side].append(layer)
    declared = ordered or in_declared_order(old), ordered or in_declared_order(new)
    found, evidence = Renaming(all(declared)), Evidence(*sides, declared)
    groups = [part for group in by_shapes.values() for part in _balanced(group, found.unpaired)]
    for _ in range(_MOST_ROUNDS):
        waiting, found.open, before = groups, [], len(found.pairs)
        while waiting:
            group = waiting.pop()
            if len(group[0]) == 1:
                (ours,), (theirs,) = group
                found.pairs.append((ours, theirs))
                evidence.settle(ours, theirs)
            elif parts := evidence.split(group):
                waiting += parts
            else:
                found.open.append(group)
        groups = list(found.open)
        if len(found.pairs) == before:  # no new companion can help
            break
    found.open.sort(key=lambda group: group[0][0].place)
    found.objection = objection(found.pairs, {layer.path for layer in sides[1]})
    return found


def _balanced(group: Group, unpaired: list[Layer]) -> list[Group]:
    """Where a layer came or went, only those that kept their paths are paired."""
    if len(group[0]) == len(group[1]):
        return [group]
    new = {layer.path: layer for layer in group[1]}
    kept = [([old], [new.pop(old.path)]) for old in group[0] if old.path in new]
    paired = {old for (old,), _ in kept}
    unpaired += [*(old for old in group[0] if old not in paired), *new.values()]
    return kept
