"""Two live modules side by side: which layers are twins, and where their runs first part."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace

from ckptdiff.backends import module_runs
from ckptdiff.backends.outputs import FLOAT32_NOISE, Parting, SideBySide
from ckptdiff.comparison.behaviour import OUTPUT_STEPS, summed_up
from ckptdiff.comparison.pairing import plain_name
from ckptdiff.comparison.refactoring import Renaming, infer
from ckptdiff.comparison.refactoring.layers import Layer
from ckptdiff.convert import Conversion
from ckptdiff.core.names import count, listing, parent
from ckptdiff.core.renames import rules_for
from ckptdiff.core.results import Behaviour, Divergence, TensorDiff
from ckptdiff.model import Model

_SAMPLED_VALUES = 16


@dataclass(frozen=True)
class LiveModules:
    a: module_runs.Module
    b: module_runs.Module
    inputs: object

    @staticmethod
    def of(a: object, b: object, inputs: object) -> LiveModules:
        return LiveModules(module_runs.runnable(a, "A"), module_runs.runnable(b, "B"), inputs)

    def aligned(self, a: Model, b: Model) -> tuple[Model, list[str]]:
        """B under A's names, and a notice of the renaming."""
        if {*map(plain_name, a.tensors)} == {*map(plain_name, b.tensors)}:
            return b, []
        old, new = ({name: t.shape for name, t in side.tensors.items()} for side in (a, b))
        found = infer(old, new, ordered=True)
        _settle_by_values(found, a, b)
        in_b = found.new_names(found.possibilities(1)[0])
        in_a = {theirs: ours for ours, theirs in in_b.items()}
        tensors = {in_a.get(name, name): tensor for name, tensor in b.tensors.items()}
        if len(tensors) < len(b.tensors) or not (rules := rules_for(in_b)):
            return b, []
        shown = listing([f"{o.removeprefix('^') or 'all'} -> {n}" for o, n in rules.items()], 8)
        guessed = sum(len(layers) for layers, _ in found.open)
        doubt = (
            f"; {count(guessed, 'layer')} of equal shapes only by their order" if guessed else ""
        )
        notice = f"paired across the renaming {shown}{doubt}"
        return replace(b, given=tensors, conversion=Conversion(tensors, b.config, in_b)), [notice]

    def behaviour(self, rows: list[TensorDiff]) -> Behaviour:
        """Their layers cannot be exchanged, so each one's error includes those before it."""
        paired = (row for row in rows if row.name_b and row.shape_a is not None)
        owners = {(_owner(row.name), _owner(row.name_b or "")) for row in paired}
        limit = FLOAT32_NOISE + OUTPUT_STEPS * module_runs.rounding_step(self.a, self.b)
        measured = module_runs.run_both(self.a, self.b, self.inputs, owners, limit)
        assert measured.distance and measured.parting
        same = measured.distance.error <= limit + 9 * FLOAT32_NOISE
        changed = [row for row in rows if row.status in ("changed", "reshaped")]
        causes = [] if same else [_divergence(measured, measured.parting, changed)]
        return summed_up(measured, [limit] * len(measured.layers), same, causes)


def _settle_by_values(found: Renaming, a: Model, b: Model) -> None:
    """Of layers that could change places, those with the same values are twins."""

    def sample(layer: Layer, side: Model) -> bytes:
        tensors = (side.tensors[name] for _, name in sorted(layer.names.items()))
        firsts = (t.values(0, min(t.numel, _SAMPLED_VALUES)) for t in tensors)
        return b"".join(values.tobytes() for values in firsts)

    groups, found.open = found.open, []
    for old, new in groups:
        free: dict[bytes, deque[Layer]] = {}
        for layer in new:
            free.setdefault(sample(layer, b), deque()).append(layer)
        pairs = {o: twins.popleft() for o in old if (twins := free.get(sample(o, a)))}
        taken = set(pairs.values())
        left = [o for o in old if o not in pairs], [n for n in new if n not in taken]
        found.pairs += pairs.items()
        if len(left[0]) > 1:
            found.open.append(left)
        else:
            found.pairs += zip(*left, strict=True)


def _owner(tensor: str) -> str:
    return parent(tensor).partition(".parametrizations.")[0]


def _divergence(measured: SideBySide, parting: Parting, changed: list[TensorDiff]) -> Divergence:
    module, (ours, theirs) = parting.module, parting.descriptions
    if not module:
        a, b = measured.shapes
        sizes = f" A gives {a} and B {b}." if a != b else ""
        between = _between(measured, parting, changed)
        return Divergence("", f"Only the outputs differ. {between}{sizes}", True)
    name = module if module == parting.twin else f"{module} ({parting.twin} in B)"
    if parting.same_input:
        # Their weights are read by a parent's code, or they are the parent's own.
        inside = (row for row in changed if row.name.startswith(f"{module}."))
        if row := next((row for row in inside if _owner(row.name) not in parting.agreed), None):
            return Divergence(module, _changed(row), row.pattern is not None)
        if ours != theirs:
            return Divergence(module, f"{name} is {ours} in A and {theirs} in B.", True)
        if parting.same_arguments:
            cause = f"{name} computes something else from the same input and weights."
            return Divergence(module, cause, True)
    between = _between(measured, parting, changed)
    return Divergence(module, f"{name} is the first to get another input. {between}", True)


def _between(measured: SideBySide, parting: Parting, changed: list[TensorDiff]) -> str:
    after = f"after {parting.agreed[-1]}" if parting.agreed else "from the start"
    if parting.between[0] != parting.between[1]:
        a, b = (listing(layers, 4) or "no layer" for layers in parting.between)
        return f"On the way there, {after}, A runs {a} and B runs {b}."
    called = {layer.module for layer in measured.layers}
    if row := next((row for row in changed if _owner(row.name) not in called), None):
        return f"The cause lies in forward's own code {after}, or in this: {_changed(row)}"
    return f"The cause lies in forward's own code, {after}."


def _changed(row: TensorDiff) -> str:
    name = row.name if row.name == row.name_b else f"{row.name} ({row.name_b} in B)"
    if row.pattern:
        return f"{name} in A is {row.pattern.summary}."
    if row.status == "reshaped":
        return f"{name} is {list(row.shape_a or ())} in A and {list(row.shape_b or ())} in B."
    gap = f", {row.rel_l2:.2g} apart in relative L2" if row.rel_l2 else ""
    return f"{name} has other values{gap}."
