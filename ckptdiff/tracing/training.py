"""Which models were trained from which.

Weights show that two models are related, and seldom which came first. So a link also needs a sign
of its direction, and without one it is left undecided.
"""

from __future__ import annotations

import re

from ckptdiff.comparison.samples import (
    Sample,
    are_related,
    distance,
    share_of_change,
    shared_rows,
    unequal_rows,
)
from ckptdiff.core.names import listing
from ckptdiff.tracing.family import Family
from ckptdiff.tracing.graph import Link, Node, by_run

_A_BASE = re.compile("base|pretrain|orig|init", re.IGNORECASE)
_TASK_HEAD = re.compile(r"(classifier|score|qa_outputs|classification_head)\.")


class Training:
    def __init__(self, family: Family) -> None:
        self._family, self._samples = family, family.samples
        self._whole = [n for n in family.nodes if not (n.is_adapter or n.is_converted)]
        self._runs = by_run(self._whole)

    def link(self) -> None:
        waiting = [n for n in self._whole if n.found and not (n.link or n.is_export)]
        for node in waiting:
            node.link = None if node.run else self._after_a_run(node)
        # Those without a trainer's files first, so that they are not taken for bases afterwards.
        linked = []
        for node in sorted((n for n in waiting if not n.link), key=lambda n: n.was_trained):
            node.link = self._from_a_base(node)
            linked += [node] if node.parents else []
        for node in sorted(linked, key=lambda each: self._distance(each, each.parents[0])):
            node.link = self._by_way_of_another(node, node.parents[0])

    def _distance(self, a: Node, b: Node) -> float:
        return distance(self._samples[a], self._samples[b])

    def _run_of(self, node: Node) -> list[Node]:
        return self._runs[node.run.location.text] if node.run else [node]

    def _relatives(self, node: Node) -> list[Node]:
        return [
            each
            for each in self._whole
            if are_related(self._samples[each], self._samples[node])
            if not each.descends_from(node)
        ]

    def _trained(self, node: Node, parent: Node, why: str) -> Link:
        ours, theirs = self._samples[node], self._samples[parent]
        if ours.vocabulary > theirs.vocabulary and not len(unequal_rows(ours, theirs)):
            evidence = f"It has the values of {parent.path}, and a larger vocabulary."
            return Link("trained", [parent], "resized", evidence, same_weights=True)
        if self._has_a_new_head(node, parent):
            evidence = f"It has the values of {parent.path}, and an untrained head."
            return Link("trained", [parent], "new head", evidence, same_weights=True)
        apart = f"It is {self._distance(node, parent):.2g} from {parent.path} in relative L2"
        return Link("trained", [parent], "trained", f"{apart}, and {why}.")

    def _has_a_new_head(self, node: Node, other: Node) -> bool:
        """An untrained one on the other's values, such as an adapter for that one holds."""
        ours, theirs = self._samples[node], self._samples[other]
        if node.run or node.was_trained or len(unequal_rows(ours, theirs)) or _task_head(theirs):
            return False
        head = _task_head(ours)
        adapters = [self._samples[each] for each in self._family.nodes if each.base is other]
        biases = (row for row in head.values() if not ours.is_matrix[row])
        is_untrained = not any(ours.values[row].any() for row in biases)
        return is_untrained and any(head.keys() & _task_head(each).keys() for each in adapters)

    def _after_a_run(self, node: Node) -> Link | None:
        """A model that was saved some steps after the last checkpoint."""
        runs = [run for run in self._runs.values() if len(run) > 1]
        for *_, before, last in sorted(runs, key=lambda run: self._distance(node, run[-1])):
            apart, interval = self._distance(node, last), self._distance(before, last)
            ours, start, end = (self._samples[each] for each in (node, before, last))
            if apart < 0.7 * interval and share_of_change(ours, start, end) > 0.9:
                return self._trained(node, last, "lies further along the way that its run went")
        return None

    def _from_a_base(self, node: Node) -> Link | None:
        run = self._run_of(node)
        reasons = {
            each: why
            for each in self._relatives(node)
            # A run moves away from where it began.
            if self._distance(each, run[0]) <= self._distance(each, run[-1])
            if (why := self._why_earlier(each, node))
        }
        # Between exact copies only their names are left to go by.
        bases = sorted(reasons, key=lambda n: (self._distance(node, n), not _A_BASE.search(n.path)))
        bases = [each for each in bases if each in node.named] or bases
        if not bases:
            return None
        apart = [self._distance(node, each) for each in bases]
        rivals = [each for each, far in zip(bases, apart, strict=True) if far <= 2 * apart[0]]
        if self._family.are_one(rivals):
            return self._trained(node, rivals[0], reasons[rivals[0]])
        evidence = f"It is about as near to each of {listing([each.path for each in rivals])}."
        return Link("trained", [], "trained", evidence, among=rivals)

    def _why_earlier(self, other: Node, node: Node) -> str | None:
        ours, theirs = self._samples[node], self._samples[other]
        if other in node.named:
            return "names it as its base"
        if other.parents or other.is_quantized:
            return None
        if not other.found or self._has_a_new_head(node, other):
            return "that is the base which other models here name"
        if _sign_in_the_values(theirs, ours):
            return None
        by_trainer = node.was_trained and not other.was_trained
        sign = None if other.run else _sign_in_the_values(ours, theirs)
        return "a trainer saved it, unlike that one" if by_trainer else sign

    def _by_way_of_another(self, node: Node, base: Node) -> Link | None:
        """A second stage of training holds the whole change of the first."""
        ours = self._samples[node]
        start = self._samples[base]
        whole_way = self._distance(node, base)
        nearer = [
            each
            for each in self._relatives(node)
            if each is not base and each.descends_from(base) and each is self._run_of(each)[-1]
            if 0 < self._distance(node, each) < whole_way and not self._family.are_equal(node, each)
            if share_of_change(ours, start, self._samples[each]) > 0.9
        ]
        # Of equal weights, the folder that was saved to be used.
        nearer.sort(key=lambda each: (self._distance(node, each), each.run is not None))
        for each in nearer:
            if self._continues(node, each, base):
                return self._trained(node, each, f"holds all of that one's change from {base.path}")
        if not (nearer and node.link):
            return node.link
        maybe = f" Training may have gone by way of {nearer[0].path}; the weights cannot tell."
        return Link("trained", [base], node.link.summary, node.link.evidence + maybe)

    def _continues(self, node: Node, first: Node, base: Node) -> bool:
        """A run on the same data at a higher rate goes the same way, so the test is strict."""
        share = share_of_change(*(self._samples[each] for each in (node, base, first)))
        from_base, from_first = self._distance(node, base), self._distance(node, first)
        run = self._run_of(node)
        if len(run) == 1 or not (run[0].step and run[1].step and run[1].step > run[0].step):
            return abs(share - 1) < 0.05 and from_base > 1.1 * self._distance(first, base)
        # Its first steps should have gone about as far as the next ones.
        usual = self._distance(run[1], run[0]) * run[0].step / (run[1].step - run[0].step)
        return (
            share < 1.6
            and from_base > max(1.5 * from_first, 2.5 * usual)
            and from_first > 0.3 * usual
        )


def link_related_roots(family: Family) -> None:
    """Models without a parent that are related all the same. One of each group stays the root."""
    samples = family.samples
    roots = [node for node in family.nodes if not (node.link or node.is_adapter)]
    children = {node: sum(each.descends_from(node) for each in family.nodes) for node in roots}
    roots.sort(key=lambda node: (node.found is not None, -children[node], not node.was_trained))
    for place, node in enumerate(roots):
        related = [each for each in roots[:place] if are_related(samples[each], samples[node])]
        if not (related and node.found):
            continue
        nearest = min(related, key=lambda each: distance(samples[node], samples[each]))
        if _are_twins(family, node, nearest) and not node.run:
            evidence = f"It has the weights of {nearest.path}; nothing shows which is the copy."
            node.link = Link(
                "copied", [], f"same weights as {nearest.path}", evidence, among=[nearest]
            )
        else:
            evidence = (
                f"It is {distance(samples[node], samples[nearest]):.2g} from {nearest.path} in "
                "relative L2. Nothing shows whether one came from the other, or both from a third."
            )
            node.link = Link("trained", [], f"related to {nearest.path}", evidence, among=[nearest])


def _task_head(sample: Sample) -> dict[str, int]:
    """The rows of a head that pre-training does not have, by name."""
    names = enumerate(sample.stored_names)
    return {name: row for row, name in names if _TASK_HEAD.match(name) and sample.sizes[row]}


def _sign_in_the_values(ours: Sample, theirs: Sample) -> str | None:
    """Why ours came later than theirs, if anything shows it."""
    rows = shared_rows(ours, theirs)
    rows = rows[ours.sizes[rows] > 1]
    is_new, was_new = ours.is_constant(rows), theirs.is_constant(rows)
    if (was_new & ~is_new).sum() > 1 and not (is_new & ~was_new).any():
        return "norms or biases that have their initial values there have moved"
    return "has more tokens than that one" if ours.vocabulary > theirs.vocabulary > 0 else None


def _are_twins(family: Family, a: Node, b: Node) -> bool:
    """A new head on a frozen body makes another model."""
    x, y = family.samples[a], family.samples[b]
    shared = len(shared_rows(x, y, matrices=True))
    return shared == x.is_matrix.sum() == y.is_matrix.sum() and family.are_equal(a, b)
