"""The ways to pair layers that no evidence tells apart, the likelier ones first."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby, islice, permutations, product

from ckptdiff.comparison.refactoring.layers import Group, Layer, Pair
from ckptdiff.core.grouping import grouped

_MOST_ROLES = 12


def possibilities(groups: list[Group], ordered: bool, most: int) -> list[list[Pair]]:
    """Each pairs all the groups. Those that differ only in their layer numbers get one answer."""
    questions: dict[object, list[list[list[Pair]]]] = {}
    for group in groups:
        answers = list(islice(_answers(group, ordered), most))
        roles = (tuple(dict.fromkeys(layer.role for layer in side)) for side in group)
        questions.setdefault((*roles, len(answers)), []).append(answers)
    choices = [
        [[pair for pairs in answer for pair in pairs] for answer in zip(*alike, strict=True)]
        for alike in questions.values()
    ]
    return [[p for pairs in each for p in pairs] for each in islice(product(*choices), most)]


def _answers(group: Group, ordered: bool) -> Iterator[list[Pair]]:
    old, new = (_by_role(side) for side in group)
    in_turn = list(zip(_in_turn(group[0]), _in_turn(group[1]), strict=True))
    alike = sorted(map(len, old)) == sorted(map(len, new))
    if alike:
        in_turn = _joined(sorted(old, key=len), sorted(new, key=len))
    by_name = _by_likeness(old, new) if alike else None
    seen = set()
    first = [in_turn, by_name] if ordered else [by_name, in_turn]
    for pairs in (*filter(None, first), *islice(_exchanged(in_turn, max(old, new, key=len)), 64)):
        if (key := frozenset(pairs)) not in seen:
            seen.add(key)
            yield pairs


def _in_turn(layers: list[Layer]) -> list[Layer]:
    """As they would run, if lists of one length are walked side by side."""
    roles = [sorted(role, key=lambda layer: layer.numbers) for role in _by_role(layers)]
    runs = (zip(*alike, strict=True) for _, alike in groupby(roles, key=len))
    return [layer for run in runs for step in run for layer in step]


def _by_role(layers: list[Layer]) -> list[list[Layer]]:
    return list(grouped(layers, lambda layer: layer.role).values())


def _joined(old: list[list[Layer]], new: list[list[Layer]]) -> list[Pair]:
    return [pair for role in zip(old, new, strict=True) for pair in zip(*role, strict=True)]


def _by_likeness(old: list[list[Layer]], new: list[list[Layer]]) -> list[Pair] | None:
    if not 1 < len(old) <= _MOST_ROLES:
        return None

    def likeness(choice: tuple[int, ...]) -> float:
        a, b = (".".join(role[0].role)[-80:] for role in (old[choice[0]], new[choice[1]]))
        initial = a.rpartition(".")[2][:1] == b.rpartition(".")[2][:1]
        return SequenceMatcher(None, a, b).ratio() + initial / 4

    chosen: dict[int, int] = {}
    for i, j in sorted(product(range(len(old)), repeat=2), key=likeness, reverse=True):
        if i not in chosen and j not in chosen.values() and len(old[i]) == len(new[j]):
            chosen[i] = j
    return _joined(old, [new[chosen[i]] for i in range(len(old))])


def _exchanged(pairs: list[Pair], roles: list[list[Layer]]) -> Iterator[list[Pair]]:
    """With the roles of one side in each other's places."""
    sizes = [len(role) for role in roles]
    size = max(set(sizes), key=sizes.count)
    peers = [role for role in roles if len(role) == size]
    if len(peers) == 1:
        peers = [[layer] for role in roles for layer in role]
    for order in permutations(peers[:_MOST_ROLES]):
        other = dict(_joined(peers[:_MOST_ROLES], list(order)))
        yield [(other.get(old, old), other.get(new, new)) for old, new in pairs]
