"""Two live modules side by side: which layers are twins, and where their runs first part."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Any

from ckptdiff.comparator.pairing import Side, plain_name
from ckptdiff.comparator.refactoring import Renaming, infer
from ckptdiff.comparator.refactoring.layers import Layer
from ckptdiff.core.names import count, listing, parent
from ckptdiff.core.renames import rules_for
from ckptdiff.core.results import Behaviour, Divergence, ModuleError, TensorDiff
from ckptdiff.judges import module_runs
from ckptdiff.judges.module_runs import Call, Run, distance, rounding_step

_NOISE = 1e-5  # of float32 sums that are taken in another order
_STEPS = 25  # of rounding, as the layers' errors pile up
_SAMPLED_VALUES = 16


@dataclass(frozen=True)
class LiveModules:
    a: Any
    b: Any
    inputs: Any

    def __post_init__(self) -> None:
        module_runs.check_runnable(self.a, "A")
        module_runs.check_runnable(self.b, "B")

    def aligned(self, a: Side, b: Side) -> tuple[Side, list[str]]:
        """B under A's names, and a notice of the renaming."""
        if {*map(plain_name, a.tensors)} == {*map(plain_name, b.tensors)}:
            return b, []
        old, new = ({name: t.shape for name, t in side.tensors.items()} for side in (a, b))
        found = infer(old, new, ordered=True)
        _settle_by_values(found, a, b)
        in_b = found.new_names(found.readings(1)[0])
        in_a = {theirs: ours for ours, theirs in in_b.items()}
        tensors = {in_a.get(name, name): tensor for name, tensor in b.tensors.items()}
        if len(tensors) < len(b.tensors) or not (rules := rules_for(in_b)):
            return b, []
        shown = listing([f"{o.removeprefix('^') or 'all'} -> {n}" for o, n in rules.items()], 8)
        guessed = sum(len(layers) for layers, _ in found.open)
        doubt = f"; {count(guessed, 'layer')} of equal shapes only by their order" * bool(guessed)
        notice = f"paired across the renaming {shown}{doubt}"
        return replace(b, tensors=tensors, labels=in_b), [notice]

    def behaviour(self, rows: list[TensorDiff]) -> Behaviour:
        owned = _by_owner(rows, self.a, self.b)
        twins = {ours: theirs for ours, theirs in owned if ours and theirs}
        a = module_runs.run(self.a, self.inputs, set(twins), "A")
        b = module_runs.run(self.b, self.inputs, set(twins.values()), "B")
        weights = [list(each.state_dict().values()) for each in (self.a, self.b)]
        step = rounding_step(*([w for w in each if hasattr(w, "dtype")] for each in weights))
        limit = _NOISE + _STEPS * step
        waiting: dict[str, deque[Call]] = {}
        for call in b.calls:
            waiting.setdefault(call.name, deque()).append(call)
        calls = [
            (c, waiting[twins[c.name]].popleft()) for c in a.calls if waiting.get(twins[c.name])
        ]
        errors = [distance(ours.returned, theirs.returned) for ours, theirs in calls]
        error = distance(a.output, b.output)
        same = error <= limit + 9 * _NOISE
        changed = [row for row in rows if row.status in ("changed", "reshaped")]
        first = None
        if not same:
            place = next((n for n, each in enumerate(errors) if each > limit), len(calls))
            first = _divergence(calls, place, limit, changed, (a, b))
        worst: dict[str, float] = {}
        for (call, _), each in zip(calls, errors, strict=True):
            worst[call.name] = max(each, worst.get(call.name, 0))
        kl, top1 = module_runs.distributions(a, b)
        return Behaviour(
            same=same,
            sample=module_runs.described(self.inputs),
            kl=kl,
            top1=top1,
            loss_a=a.loss,
            loss_b=b.loss,
            output_error=error if math.isfinite(error) else None,
            first_divergence=first,
            causes=[first] if first else [],
            modules=[ModuleError(name, each, limit) for name, each in worst.items()],
            tokens=[],
        )


def _settle_by_values(found: Renaming, a: Side, b: Side) -> None:
    """Of layers that could change places, those with the same values are twins."""

    def sample(layer: Layer, side: Side) -> bytes:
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


def _by_owner(rows: list[TensorDiff], a: Any, b: Any) -> set[tuple[str, str]]:
    """Pairs of modules of one class that hold the same weights themselves."""
    ours, theirs = dict(a.named_modules()), dict(b.named_modules())
    paired = (row for row in rows if row.name_b and row.shape_a is not None)
    owners = {(_owner(row.name), _owner(row.name_b or "")) for row in paired}
    return {
        (x, y)
        for x, y in owners
        if x in ours and y in theirs
        # A module with layers inside may have been cut up in another way.
        if type(ours[x]).__name__ == type(theirs[y]).__name__
        or not (ours[x]._modules or theirs[y]._modules)
    }


def _owner(tensor: str) -> str:
    return parent(tensor).partition(".parametrizations.")[0]


def _divergence(
    calls: list[tuple[Call, Call]],
    place: int,
    limit: float,
    changed: list[TensorDiff],
    runs: tuple[Run, Run],
) -> Divergence:
    """`place` is the first call whose results differ; past the last, only the outputs do."""
    after = f"after {calls[place - 1][0].name}" if place else "from the start"
    # Their weights are read by a parent's code, or they are the parent's own.
    called = {call.name for call, _ in calls[:place]}
    if place == len(calls):
        between = _between(runs[0].passed, runs[1].passed, after, changed, calls)
        shapes = [[list(each.shape) for each in run.output] for run in runs]
        sizes = f" A gives {shapes[0]} and B {shapes[1]}." * (shapes[0] != shapes[1])
        return Divergence("", f"Only the outputs differ. {between}{sizes}", True)
    ours, theirs = calls[place]
    name = ours.name + f" ({theirs.name} in B)" * (ours.name != theirs.name)
    if distance(ours.given[:1], theirs.given[:1]) <= limit:
        inside = (row for row in changed if row.name.startswith(f"{ours.name}."))
        if row := next((row for row in inside if _owner(row.name) not in called), None):
            return Divergence(ours.name, _changed(row), row.pattern is not None)
        if ours.description != theirs.description:
            cause = f"{name} is {ours.description} in A and {theirs.description} in B."
            return Divergence(ours.name, cause, True)
        if distance(ours.given, theirs.given) <= limit:
            cause = f"{name} computes something else from the same input and weights."
            return Divergence(ours.name, cause, True)
    between = _between(ours.before, theirs.before, after, changed, calls)
    return Divergence(ours.name, f"{name} is the first to get another input. {between}", True)


def _between(
    ours: list[str],
    theirs: list[str],
    after: str,
    changed: list[TensorDiff],
    calls: list[tuple[Call, Call]],
) -> str:
    if ours != theirs:
        a, b = (listing(layers, 4) or "no layer" for layers in (ours, theirs))
        return f"On the way there, {after}, A runs {a} and B runs {b}."
    called = {call.name for call, _ in calls}
    if row := next((row for row in changed if _owner(row.name) not in called), None):
        return f"The cause lies in forward's own code {after}, or in this: {_changed(row)}"
    return f"The cause lies in forward's own code, {after}."


def _changed(row: TensorDiff) -> str:
    name = row.name + f" ({row.name_b} in B)" * (row.name != row.name_b)
    if row.pattern:
        return f"{name} in A is {row.pattern.summary}."
    if row.status == "reshaped":
        return f"{name} is {list(row.shape_a or ())} in A and {list(row.shape_b or ())} in B."
    gap = f", {row.rel_l2:.2g} apart in relative L2" if row.rel_l2 else ""
    return f"{name} has other values{gap}."
