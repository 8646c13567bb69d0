"""Which adapter was merged into which base, and at what strength."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ckptdiff.adapters.adapter import Adapter
from ckptdiff.adapters.whole import merged_weights
from ckptdiff.backends import Unavailable
from ckptdiff.comparison.samples import (
    Sample,
    cosines,
    products,
    shared_rows,
    squares,
    unequal_rows,
)
from ckptdiff.convert.lora import Merge
from ckptdiff.core.dtypes import Array
from ckptdiff.core.errors import DamagedFile
from ckptdiff.tracing.copies import closest, undecided
from ckptdiff.tracing.family import Family
from ckptdiff.tracing.graph import Link, Node

_STANDARD_ERRORS = 5
_RELATED = 0.6  # a cosine
_MOST_ROWS = 0.75  # a fault may have spoiled the others
_ADAPTER_ROUNDING = 0.005  # it may have been cast to bfloat16 before it was merged


@dataclass(frozen=True)
class _Fit:
    adapter: Node
    base: Node
    strength: float
    is_clear: bool  # whether that strength stands out from the noise
    explains: bool  # whether some multiple of the change leaves only rounding, tensor by tensor
    is_whole: bool  # whether the change itself does
    misfit: float


class Merges:
    def __init__(self, family: Family, adapters: list[Node]) -> None:
        self._family = family
        self._whole = list(family.nodes)
        self._changes: dict[Node, tuple[Sample, Array]] = {}  # its base's sample, and its rows
        self.reasons: dict[Node, str] = {}
        plain = [node for node in self._whole if not node.is_export]
        for adapter in adapters:
            # Without its base, any model that it fits shows what it changes.
            base = adapter.base or next(iter(plain), None)
            if base in self._whole and any(n.found and n is not base for n in self._whole):
                self._add(adapter, base)

    def _add(self, adapter: Node, base: Node) -> None:
        family = self._family
        assert adapter.model and adapter.checkpoint
        try:
            with suppress(DamagedFile):  # the checks report it
                model = merged_weights(
                    Adapter(adapter.model, adapter.checkpoint.folder, base.model)
                )
                if isinstance(merge := model.conversion, Merge) and family.add(adapter, model):
                    names, targets = family.samples[adapter].stored_names, set(merge.targets)
                    rows = np.flatnonzero([name in targets for name in names])
                    self._changes[adapter] = family.samples[base], rows
        except Unavailable as reason:
            self.reasons |= {adapter: str(reason)} if adapter.base else {}

    def link(self) -> None:
        for node in self._whole if self._changes else ():
            if node.found and not (node.link or node.run or node.is_export):
                node.link = self._link_of(node)

    def _link_of(self, node: Node) -> Link | None:
        adapters = [each for each in self._changes if not each.descends_from(node)]
        fits = [self._fit(node, each, each.base) for each in adapters if each.base]
        if whole := [fit.adapter for fit in fits if fit.is_whole]:
            bases = list(dict.fromkeys(fit.base for fit in fits if fit.is_whole))
            rivals = self._family.sources_of(node, [*whole, *bases])
            if not set(bases).intersection(rivals):
                return self._whole_merge(node, rivals)
        sound = [fit for fit in fits if fit.explains and fit.is_clear]
        sound = sound or self._on_other_bases(node, adapters)
        if sound:
            best = min(sound, key=lambda fit: fit.misfit)
            equals = [f.adapter for f in sound if self._family.are_equal(f.adapter, best.adapter)]
            return self._merge(best, closest(self._family, node, equals))
        return self._of_a_lost_step(node, fits)

    def _fit(self, node: Node, adapter: Node, base: Node) -> _Fit:
        ours, theirs, merged = (self._family.samples[each] for each in (node, base, adapter))
        start, targets = self._changes[adapter]
        rows = np.intersect1d(shared_rows(ours, theirs, merged, start), targets)
        # A tensor that was transposed or replaced on the way says nothing about the others.
        sound = rows[cosines(ours, merged, rows) > _RELATED]
        rows = sound if 2 * len(sound) >= len(rows) else rows
        change = merged.values[rows] - start.values[rows]
        rows, change = rows[change.any(1)], change[change.any(1)]
        if not len(rows):  # it only replaces tensors
            equal = base is adapter.base and not len(unequal_rows(ours, merged))
            return _Fit(adapter, base, 0, False, False, equal, math.inf)
        moved, size = ours.values[rows] - theirs.values[rows], squares(change)
        strengths = products(moved, change) / size
        left = squares(moved - strengths[:, None].astype(np.float32) * change)
        noise = ours.noise[rows] + (theirs.noise * (theirs.error > 0))[rows]
        slack = np.maximum(4 * ours.step[rows], _ADAPTER_ROUNDING) ** 2 * size
        strength = float((strengths * size).sum() / size.sum())
        error = math.sqrt((left / ours.sizes[rows] * size).sum()) / size.sum()
        return _Fit(
            adapter,
            base,
            strength,
            abs(strength) > max(_STANDARD_ERRORS * error, 0.02),
            bool((left <= noise + strengths**2 * slack).mean() >= _MOST_ROWS),
            bool((squares(moved - change) <= noise + slack).mean() >= _MOST_ROWS),
            float(np.log(left + 0.02 * noise).mean()),
        )

    def _on_other_bases(self, node: Node, adapters: list[Node]) -> list[_Fit]:
        """Only a model that equals it in what some adapter leaves alone can be its base."""
        ours, samples = self._family.samples[node], self._family.samples
        bases = [
            each
            for each in self._whole
            if not (each.is_converted or each.descends_from(node))
            if len(unequal_rows(ours, samples[each])) < len(shared_rows(ours, samples[each]))
        ]
        fits = (self._fit(node, a, b) for a in adapters for b in bases if b is not a.base)
        return [f for f in fits if f.explains and f.is_clear and abs(f.strength - 1) < 0.15]

    def _whole_merge(self, node: Node, rivals: list[Node]) -> Link:
        if not self._family.are_one(rivals):
            return Link("merged", [], "merge", undecided("merged", rivals), among=rivals)
        adapter = closest(self._family, node, rivals)
        assert adapter.base
        evidence = f"A sample of its values is that of {adapter.base.path} plus {adapter.path}."
        return Link("merged", [adapter.base, adapter], _summary(adapter), evidence, True)

    def _merge(self, fit: _Fit, adapter: Node) -> Link:
        if adapter.base is None:
            self._adopt(adapter, fit.base)
        is_once = abs(fit.strength - 1) < 0.02
        summary = _summary(adapter) + ("" if is_once else f", at {fit.strength:.1%} strength")
        evidence = (
            f"A sample of its values is that of {fit.base.path} plus {fit.strength:.2f} times "
            f"{adapter.path}."
        )
        same = is_once and fit.base is adapter.base
        return Link("merged", [fit.base, adapter], summary, evidence, same)

    def _adopt(self, adapter: Node, base: Node) -> None:
        """A merge shows the base of an adapter whose own record of it leads nowhere."""
        family, named = self._family, _named_base(adapter)
        for each in [e for e in self._changes if e.base is None and _named_base(e) == named]:
            each.base = base
            family.nodes.remove(each)
            self._add(each, base)

    def _of_a_lost_step(self, node: Node, fits: list[_Fit]) -> Link | None:
        """It changed just what an adapter changes, in much the same way."""
        samples = self._family.samples
        for fit in sorted((f for f in fits if f.is_clear and f.strength > 0.2), key=_by_misfit):
            of_adapter = unequal_rows(samples[fit.adapter], samples[fit.base])
            if np.isin(unequal_rows(samples[node], samples[fit.base]), of_adapter).all():
                evidence = (
                    f"It is {fit.base.path} with a change like that of {fit.adapter.path}, but no "
                    "adapter here gives its values. It was deleted, or several were merged."
                )
                return Link(
                    "merged", [], "merge of an adapter that is not here", evidence, among=[fit.base]
                )
        return None


def _by_misfit(fit: _Fit) -> float:
    return fit.misfit


def _named_base(adapter: Node) -> object:
    return adapter.model and adapter.model.adapter_base


def _summary(adapter: Node) -> str:
    return f"merge of {adapter.label}" if adapter.run else "merge"
