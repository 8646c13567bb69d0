"""Finds the config edits under which stored tensors fit, by changing fields and rebuilding.

There is no table of architectures. Each field is nudged once to see which sizes follow it; then,
for one misfit at a time, every field that moves it is tried at the values that could explain it.
An edit counts only if it fixes something and breaks nothing.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from ckptdiff.backends.answers import Solution, Unavailable
from ckptdiff.backends.worker import build
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import edited, leaf
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import natural_key, numbered_children, parent, pattern

Shapes = dict[str, list[int]]
Edits = Config

_MAX_BUILDS = 400
_MAX_EDITS = 6
_MAX_LIST = 8
_NO_SIZE = re.compile(r"(_id|_ids|_idx|_index|_indices|_tokens?_?\w*ids?|suppress_tokens)$|^_")
_OPTIONAL_SIZE = re.compile(r"inner|dim|size|heads|experts|rank")
_HEAD_COUNT = re.compile(r"heads?$")
_HEAD_SIZE = re.compile(r"head_dim|d_kv|head_size|d_head")
_LEAST_HEAD_SIZE = 8  # no trained model has narrower heads
_RATIO = re.compile(r"ratio|mult|expan")
_LAYER_COUNT = re.compile(r"layer|depth|block|expert")
_NEVER_FLIPPED = re.compile(
    r"tie_|share|gated|_act$|^output_|^return_|is_encoder_decoder|use_cache"
)


@dataclass(frozen=True)
class _Knob:
    """A field, or one entry of a short list such as `depths`."""

    field: str
    entry: int | None = None

    def get(self, fields: Config) -> Any:
        return fields[self.field] if self.entry is None else fields[self.field][self.entry]

    def set(self, fields: Config, value: object) -> Edits:
        if self.entry is None:
            return {self.field: value}
        entries = list(fields[self.field])
        entries[self.entry] = value
        return {self.field: entries}


@dataclass(frozen=True)
class _Misfit:
    kind: Literal["size", "missing", "extra"]
    name: str
    axis: int = 0


def _shapes(config: Config, class_name: str | None, unsaved: bool = False) -> Shapes:
    if unsaved:
        blueprint = build.blueprint(config, class_name)
        return {**blueprint.unsaved, **blueprint.shapes}
    state = build.build(config, class_name)[0].state_dict()
    return {name: list(tensor.shape) for name, tensor in state.items() if hasattr(tensor, "shape")}


def governed_axes(config: Config, class_name: str | None, field: str) -> dict[str, int]:
    step = 1024  # a multiple of any padding that a model applies to the field
    value = build.config_fields(config)[field]
    before = _shapes(config, class_name, unsaved=True)
    try:
        after = _shapes(edited(config, {field: value + step}), class_name, unsaved=True)
    except Unavailable:
        return {}
    growth = {
        name: [new - old for old, new in zip(shape, after[name], strict=False)]
        for name, shape in before.items()
        if name in after
    }
    return {name: by.index(step) for name, by in growth.items() if step in by and sum(by) == step}


def solve(
    config: Config,
    class_name: str | None,
    found: dict[str, list[int] | None],
    missing: list[str],
    settled: list[str],
) -> Solution:
    return _Search(config, class_name, found, set(missing), set(settled)).run()


class _Search:
    def __init__(
        self,
        config: Config,
        class_name: str | None,
        found: dict[str, list[int] | None],
        missing: set[str],
        settled: set[str],
    ) -> None:
        self.config, self.class_name, self.found, self.settled = config, class_name, found, settled
        self.fields = build.config_fields(config)
        self.base = _shapes(config, class_name)
        # Tied copies and the like: absent without being missed, in added layers too.
        self.optional = {pattern(n) for n in self.base if n not in found and n not in missing}
        self.optional -= {pattern(n) for n in (*found, *missing)}
        self.required = missing | set(found)
        self.built: dict[str, Shapes | None] = {"{}": self.base}
        self.nudges: dict[_Knob, tuple[Any, Shapes] | None] = {}

    def run(self) -> Solution:
        start = self.misfits(self.base)
        ends = list(self.extend({}, start, set()))
        fewest = min(len(left) for _, left in ends)
        best = [(edits, left) for edits, left in ends if len(left) == fewest and edits]
        options: list[Edits] = []
        for edits, _ in sorted(best, key=lambda end: len(end[0])):
            if not any(all(edits.get(k) == v for k, v in kept.items()) for kept in options):
                options.append(edits)
        if not options:
            return Solution([], [], [])
        left = next(left for edits, left in best if edits is options[0])
        explained = {m.name for m in start - left} - {m.name for m in left}
        widths = self.widths(options[0])
        rivals = [*self.same_head_size(options[0], widths), *self.same_head_count(options[0])]
        options += [rival for rival in rivals if rival not in options]
        return Solution(options, sorted(explained), widths)

    def same_head_count(self, edits: Edits) -> Iterator[Edits]:
        """A count of heads that seems wrong may be right, for heads of another size."""
        for kept in filter(_HEAD_COUNT.search, edits):
            if not (type(edits[kept]) is type(self.fields[kept]) is int):
                continue
            ratio = Fraction(self.fields[kept], edits[kept])
            scaled = {
                field: value * ratio if _HEAD_COUNT.search(field) else value / ratio
                for field, value in (self.fields | edits).items()
                if parent(field) == parent(kept) and type(value) is int
                if _HEAD_COUNT.search(field) or _HEAD_SIZE.fullmatch(leaf(field))
            }
            rival = edits | {field: int(value) for field, value in scaled.items()}
            rival = {field: value for field, value in rival.items() if value != self.fields[field]}
            sizes = [v for f, v in scaled.items() if not _HEAD_COUNT.search(f)]
            whole = all(value.denominator == 1 for value in scaled.values())
            plausible = whole and min(sizes, default=_LEAST_HEAD_SIZE) >= _LEAST_HEAD_SIZE
            if plausible and self.shapes(rival) == self.shapes(edits):
                yield rival

    def same_head_size(self, edits: Edits, widths: list[str]) -> Iterator[Edits]:
        """Another width means another head size or another head count; shapes may not say which."""
        for width in widths[:1]:
            if type(edits[width]) is not int:
                return
            ratio = edits[width] / self.fields[width]
            heads = {
                field: int(value * ratio)
                for field, value in self.fields.items()
                if parent(field) == parent(width)
                and _HEAD_COUNT.search(field)
                and field not in edits
                if type(value) is int and (value * ratio).is_integer()
            }
            if heads and self.shapes(edits | heads) == self.shapes(edits):
                yield edits | heads

    def widths(self, edits: Edits) -> list[str]:
        wide = []
        for knob, nudge in self.nudges.items():
            if nudge and knob.field in edits and knob.field not in wide:
                moved = sum(nudge[1].get(name, shape) != shape for name, shape in self.base.items())
                if moved > 0.6 * len(self.base):
                    wide.append(knob.field)
        return wide

    def shapes(self, edits: Edits) -> Shapes | None:
        key = json.dumps(edits, sort_keys=True)
        if key not in self.built:
            if len(self.built) > _MAX_BUILDS:
                # A search cut short might have missed a rival edit, so it proves nothing.
                raise Unavailable("too many config edits to try")
            try:
                self.built[key] = _shapes(edited(self.config, edits), self.class_name)
            except Unavailable:
                self.built[key] = None
        return self.built[key]

    def misfits(self, shapes: Shapes) -> frozenset[_Misfit]:
        misfits = [_Misfit("extra", name) for name in self.found if name not in shapes]
        for name, shape in shapes.items():
            if name not in self.found:
                new = name not in self.base and pattern(name) not in self.optional
                if new or name in self.required:
                    misfits.append(_Misfit("missing", name))
            elif (stored := self.found[name]) is not None and len(stored) != len(shape):
                misfits.append(_Misfit("size", name, -1))
            elif stored is not None:
                axes = (axis for axis, size in enumerate(shape) if size != stored[axis])
                misfits += (_Misfit("size", name, axis) for axis in axes)
        return frozenset(misfit for misfit in misfits if misfit.name not in self.settled)

    def extend(
        self, edits: Edits, left: frozenset[_Misfit], given_up: set[tuple[str, str, int]]
    ) -> Iterator[tuple[Edits, frozenset[_Misfit]]]:
        """Every way to go on from `edits`, each with the misfits that it leaves."""
        given_up = set(given_up)
        in_order = sorted(left, key=lambda m: (m.kind != "size", natural_key(m.name), m.axis))
        for misfit in in_order if len(edits) < _MAX_EDITS else ():
            kind = (misfit.kind, pattern(misfit.name), misfit.axis)
            if kind in given_up:
                continue
            steps = list(self.steps(edits, left, misfit))
            for more, remaining in steps:
                yield from self.extend(more, remaining, given_up)
            if steps:
                return
            given_up.add(kind)
        yield edits, left

    def steps(
        self, edits: Edits, left: frozenset[_Misfit], misfit: _Misfit
    ) -> Iterator[tuple[Edits, frozenset[_Misfit]]]:
        fields = {**self.fields, **edits}
        current = self.shapes(edits) or {}
        candidates = self.for_size if misfit.kind == "size" else self.for_names
        for knob, values in candidates(misfit, current, fields):
            if knob.get(fields) != knob.get(self.fields):
                continue
            for value in dict.fromkeys(values):
                more = {**edits, **knob.set(fields, value)}
                shapes = self.shapes(more) if value and value != knob.get(fields) else None
                if shapes and (now := self.misfits(shapes)) < left and misfit not in now:
                    yield more, now
                    break

    def for_size(
        self, misfit: _Misfit, current: Shapes, fields: Config
    ) -> Iterator[tuple[_Knob, list[Any]]]:
        name, axis = misfit.name, misfit.axis
        stored = self.found[name]
        if axis < 0 or not stored or not stored[axis] or name not in self.base:
            return
        # If the same tensor of other layers fits at this size, only a per-layer list can be wrong.
        kind = pattern(name)
        twins = [n for n, shape in current.items() if shape == current[name] and pattern(n) == kind]
        alone = 2 * sum(self.found.get(twin) == current[name] for twin in twins) >= len(twins)
        for knob in self.size_knobs:
            nudge = None if alone and knob.entry is None else self.nudge(knob)
            if nudge is None or len(nudge[1].get(name, ())) != len(stored):
                continue
            before, after = self.base[name][axis], nudge[1][name][axis]
            if before != after:
                points = (knob.get(self.fields), before), (nudge[0], after)
                yield knob, _values(points, current[name][axis], stored[axis])

    def for_names(
        self, misfit: _Misfit, current: Shapes, fields: Config
    ) -> Iterator[tuple[_Knob, list[Any]]]:
        have, built = self.numbered, numbered_children(current)
        for path in numbered_children([misfit.name]):
            stored, wanted = len(have.get(path, ())), len(built.get(path, ()))
            if stored and wanted and stored != wanted and max(have[path]) == stored - 1:
                for knob in self.size_knobs:
                    value = knob.get(fields)
                    if type(value) is int and (value == wanted or _LAYER_COUNT.search(knob.field)):
                        yield knob, [value + stored - wanted, value * stored // wanted]
                return
        # A switch may explain stored tensors. It may never explain absent ones: they could be lost.
        if misfit.kind == "extra" and parent(parent(misfit.name)) in self.modules:
            for field, value in self.fields.items():
                if value is False and not _NEVER_FLIPPED.search(leaf(field)):
                    yield _Knob(field), [True]

    @cached_property
    def numbered(self) -> dict[str, set[int]]:
        return numbered_children(self.found)

    @cached_property
    def modules(self) -> set[str]:
        return {parent(name) for name in self.base} | {parent(parent(n)) for n in self.base} - {""}

    @cached_property
    def size_knobs(self) -> list[_Knob]:
        knobs = []
        for field, value in self.fields.items():
            name = leaf(field)
            if _NO_SIZE.search(name):
                continue
            if isinstance(value, list) and len(value) <= _MAX_LIST:
                knobs += [_Knob(field, i) for i, v in enumerate(value) if type(v) is int and v > 0]
            elif (
                (type(value) is int and value > 0)
                or (type(value) is float and value > 0 and _RATIO.search(name))
                or (value is None and _OPTIONAL_SIZE.search(name))
            ):
                knobs.append(_Knob(field))
        return knobs

    def nudge(self, knob: _Knob) -> tuple[Any, Shapes] | None:
        """Another value that the model accepts for the knob, and the shapes that it gives."""
        if knob not in self.nudges:
            value = knob.get(self.fields)
            trials = [840] if value is None else [value * 2, value // 2, value + 1]
            built = ((v, self.shapes(knob.set(self.fields, v))) for v in trials if v)
            self.nudges[knob] = next(((v, shapes) for v, shapes in built if shapes), None)
        return self.nudges[knob]


def _values(points: tuple[tuple[Any, int], tuple[Any, int]], size: int, wanted: int) -> list[Any]:
    """Values that would turn `size` into `wanted`, given two (value, size) points of a field."""
    (old, old_size), (new, new_size) = points
    if old is None:
        guesses = [new * wanted / new_size]
    else:
        guesses = [old * wanted / size if size else 0]
        for power in (1, 2, -1, -2):  # a grid of patches is quadratic, a head size inverse
            slope = (new_size - old_size) / (new**power - old**power)
            target = old**power + (wanted - size) / slope
            guesses.append(target ** (1 / power) if target > 0 else 0)
    if type(old) is float:
        return [round(guess, 6) for guess in guesses]
    return [round(guess) for guess in guesses if math.isclose(guess, round(guess), abs_tol=1e-6)]
