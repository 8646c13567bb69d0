"""What tells layers of the same shapes apart: kept names, surroundings and numbers.

The order of declaration alone is no evidence, as it can change without changing the model. It only
speaks against the others.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

from ckptdiff.comparison.refactoring.layers import Group, Layer, Pair, Path

_MOST_COMPANIONS = 64
_Mark = tuple[str, Hashable]


class Tree:
    """One side's layers, by the modules that hold them."""

    def __init__(self, layers: list[Layer], known: dict[Hashable, int]) -> None:
        """`known` numbers the modules' contents, for both sides."""
        self.layers = layers
        self.inside: dict[Path, list[Layer]] = {}
        self.numbered_alike: dict[tuple[Path, int | None], list[Layer]] = {}
        for layer in layers:
            for holder in layer.holders:
                self.inside.setdefault(holder, []).append(layer)
            if layer.path:
                key = (layer.path[:-1], layer.steps[-1][1])
                self.numbered_alike.setdefault(key, []).append(layer)
        # Layers of one shape can be grouped anew in any way, so only a mixture marks a module.
        counts = {h: Counter(each.signature for each in held) for h, held in self.inside.items()}
        self.contents = {
            holder: known.setdefault(frozenset(mixture.items()), len(known))
            for holder, mixture in counts.items()
            if len(mixture) > 1
        }


class Evidence:
    def __init__(self, old: list[Layer], new: list[Layer], declared: tuple[bool, bool]) -> None:
        """`declared` says for each side whether its layers are in the order of declaration."""
        known: dict[Hashable, int] = {}
        self.trees = Tree(old, known), Tree(new, known)
        self.declared, self.ordered = declared, all(declared)
        self.settled: dict[Layer, Layer] = {}  # a layer of either side, and the new one of its pair
        self._partners: dict[Layer, Layer] = {}

    def settle(self, old: Layer, new: Layer) -> None:
        self.settled |= {old: new, new: new}
        self._partners |= {old: new, new: old}

    def split(self, group: Group) -> list[Group] | None:
        """Smaller groups, or None if nothing tells these apart or the signs disagree."""
        marks = self._shared_marks(group)
        if any(marks.values()) and not (self.ordered or all(marks.values())):
            # With no order to object, only a plain name is firm enough to leave one layer over.
            marks = {k: frozenset(m for m in v if m[0] == "name") for k, v in marks.items()}
        if any(marks.values()):
            return self._by_marks(group, marks)
        pairs = _by_paths(group) or self._by_numbers(group) or self._by_companions(group)
        return [([old], [new]) for old, new in pairs] if pairs else None

    def _shared_marks(self, group: Group) -> dict[Layer, frozenset[_Mark]]:
        """The marks that some of the group bear, and as many on each side."""
        numbers = [_numbers_by_stem(side) for side in group]
        # In fc1, fc2 and fc2, fc3, the name fc2 has not been kept.
        kept = {stem for stem, found in numbers[0].items() if found == numbers[1].get(stem)}
        marks = {
            layer: set(_marks(layer, tree, kept))
            for side, tree in zip(group, self.trees, strict=True)
            for layer in side
        }
        old, new = (Counter(mark for layer in side for mark in marks[layer]) for side in group)
        shared = {mark for mark, times in old.items() if times == new[mark] < len(group[0])}
        return {layer: frozenset(found & shared) for layer, found in marks.items()}

    def _by_marks(self, group: Group, marks: dict[Layer, frozenset[_Mark]]) -> list[Group] | None:
        parts: dict[frozenset[_Mark], Group] = {}
        for side, layers in enumerate(group):
            for layer in layers:
                parts.setdefault(marks[layer], ([], []))[side].append(layer)
        if any(len(old) != len(new) for old, new in parts.values()):
            return None
        if self.ordered and frozenset() in parts:
            # If the unmarked ones moved too, a name may have passed from one layer to the next.
            turns = [list(dict.fromkeys(marks[layer] for layer in side)) for side in group]
            if len({turn.index(frozenset()) for turn in turns}) > 1:
                return None
        return list(parts.values())

    def _by_numbers(self, group: Group) -> list[Pair] | None:
        if any(len({layer.role for layer in side}) > 1 for side in group):
            return None
        old, new = (sorted(side, key=lambda layer: layer.numbers) for side in group)
        if not all(self._counts_upwards(side, group, (old, new)) for side in (0, 1)):
            return None
        # conv1.0, conv1.1, conv2.0 may run in that order, or as two lists side by side.
        kinds = [_varying(side) for side in group]
        if any("name" in each[:-1] for each in kinds) and kinds[0] != kinds[1]:
            return None
        if len(kinds[0]) == len(kinds[1]) and _outline(old) != _outline(new):
            return None
        return list(zip(old, new, strict=True))

    def _counts_upwards(self, side: int, group: Group, by_number: Group) -> bool:
        """A list runs in the order of its numbers. Names need not: a decoder runs up3, up2, up1."""
        ours, theirs = by_number[side], by_number[1 - side]
        if self.declared[side]:
            return ours == group[side]
        if "name" not in _varying(ours):
            return True
        if _varying(ours) == _varying(theirs) and _numbers(ours) == _numbers(theirs):
            return True  # the numbers were kept, whichever way they run
        # Others of the series that were placed by their shapes show its direction.
        agree = [
            (layer.numbers < ours[0].numbers) == (partner.place < theirs[0].place)
            for layer in self.trees[side].layers
            if layer.role == ours[0].role and (partner := self._partners.get(layer))
            if self.declared[1 - side] or partner.role == theirs[0].role
        ]
        return bool(agree) and all(agree)

    def _by_companions(self, group: Group) -> list[Pair] | None:
        """A norm goes with the convolution beside it, once that has been placed."""
        possibilities = []
        for step in (-1, 1):
            old, new = (
                self._companions(side, tree, step)
                for side, tree in zip(group, self.trees, strict=True)
            )
            owners: dict[Layer, list[Layer]] = {}
            for layer, companions in new.items():
                for companion in companions:
                    owners.setdefault(companion, []).append(layer)
            found = {o: {n for c in around for n in owners.get(c, ())} for o, around in old.items()}
            pairs = [(o, partners.pop()) for o, partners in found.items() if len(partners) == 1]
            if len({new for _, new in pairs}) == len(old):
                possibilities.append(pairs)
        return possibilities[0] if possibilities and possibilities[0] == possibilities[-1] else None

    def _companions(self, side: list[Layer], tree: Tree, step: int) -> dict[Layer, list[Layer]]:
        members = Counter(holder for layer in side for holder in layer.holders)

        def placed(layers: list[Layer]) -> list[Layer]:
            few = layers if len(layers) <= _MOST_COMPANIONS else []
            return [self.settled[layer] for layer in few if layer in self.settled]

        def around(layer: Layer) -> list[Layer]:
            for holder in layer.holders:
                if members[holder] == 1 and (found := placed(tree.inside[holder])):
                    return found
            stem, number = layer.steps[-1] if layer.path else ("", None)
            if number is None:
                return []
            if stem:
                return placed(tree.numbered_alike[layer.path[:-1], number])
            beside = tree.layers[max(layer.place + step, 0) : layer.place + step + 1]
            return placed([each for each in beside if each.path[:-1] == layer.path[:-1]])

        return {layer: around(layer) for layer in side}


def _marks(layer: Layer, tree: Tree, kept_stems: set[str]) -> Iterator[_Mark]:
    """Whole segments only: the `proj` of an output layer is not that of `q_proj`."""
    yield "role" if layer.numbers else "name", layer.role
    for segment, (stem, number) in zip(layer.path, layer.steps, strict=True):
        if number is None:
            yield "name", segment
        elif stem:
            yield "numbered", segment if stem in kept_stems else stem
    yield from (("content", tree.contents[h]) for h in layer.holders if h in tree.contents)


def _numbers_by_stem(layers: Iterable[Layer]) -> dict[str, set[int]]:
    numbers: dict[str, set[int]] = {}
    for stem, number in (step for layer in layers for step in layer.steps):
        if number is not None:
            numbers.setdefault(stem, set()).add(number)
    return numbers


def _by_paths(group: Group) -> list[Pair] | None:
    new = {layer.path: layer for layer in group[1]}
    kept = all(layer.path in new for layer in group[0])
    return [(layer, new[layer.path]) for layer in group[0]] if kept else None


def _numbers(series: list[Layer]) -> list[tuple[int, ...]]:
    return [layer.numbers for layer in series]


def _varying(series: list[Layer]) -> list[str]:
    """Whether each number that varies is in a name or in a list, the outermost first."""
    columns = zip(*(layer.steps for layer in series), strict=True)
    return ["name" if column[0][0] else "list" for column in columns if len(set(column)) > 1]


def _outline(series: list[Layer]) -> list[int]:
    """From each to the next, which of the numbers that vary is the first to change."""
    columns = [c for c in zip(*(layer.numbers for layer in series), strict=True) if len(set(c)) > 1]
    return [
        next((n for n, column in enumerate(columns) if column[row] != column[row + 1]), -1)
        for row in range(len(series) - 1)
    ]


def objection(pairs: list[Pair], new_paths: set[Path]) -> str | None:
    """Signs that the model was built otherwise, however well the layers pair off."""
    lists: dict[tuple[Path, Path], list[tuple[int, int]]] = {}
    for old, new in pairs:
        if old.path != new.path and old.path in new_paths and not old.numbers:
            return f"the model still has a {'.'.join(old.path)}"
        ours, theirs = _lists(old), _lists(new)
        for step in (1, -1):
            for (a, i), (b, j) in zip(ours[::step], theirs[::step], strict=False):
                lists.setdefault((a, b), []).append((i, j))
    for (path, _), numbers in lists.items():
        if any(first[1] > second[1] for first, second in pairwise(sorted(numbers))):
            name = ".".join(path).rstrip(".") or "the model"
            return f"the numbered layers of {name} would change their order"
    return None


def _lists(layer: Layer) -> list[tuple[Path, int]]:
    found = [((*layer.path[:n], s), i) for n, (s, i) in enumerate(layer.steps) if i is not None]
    return [each for each in found if not each[0][-1]] or found
