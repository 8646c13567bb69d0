"""Which parameter each entry of an optimizer's state belongs to. The file itself rarely says."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptdiff.backends import Blueprint, Unavailable
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.grouping import grouped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import brief, count, listing, parent, unwrapped
from ckptdiff.core.tensors import Shape, Tensor
from ckptdiff.diagnosis.case import Case
from ckptdiff.loaders.adapters import LORA, PREFIX
from ckptdiff.loaders.state_dicts import parameter_groups

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)")


def parameter_shape(slots: object) -> Shape | None:
    """The shape of the parameter that these slots were made for."""
    tensors = (
        {k: v for k, v in slots.items() if isinstance(v, Tensor)} if isinstance(slots, dict) else {}
    )
    if "exp_avg_sq_row" in tensors and "exp_avg_sq_col" in tensors:
        return (*tensors["exp_avg_sq_row"].shape, *tensors["exp_avg_sq_col"].shape[-1:])
    if "row_var" in tensors and "col_var" in tensors:
        return (*tensors["row_var"].shape[:-1], *tensors["col_var"].shape[-1:])
    for slot in ("exp_avg", "exp_avg_sq", "state1", "momentum_buffer", "variance"):
        if slot in tensors:
            return tensors[slot].shape
    return max((t.shape for s, t in tensors.items() if s != "step"), key=len, default=None)


def optimized_parameters(case: Case) -> int:
    """How many parameters Trainer's optimizer was given; 0 if there is no such optimizer."""
    groups = case.training.groups if case.training.writer == "trainer" else []
    return sum(len(group["params"]) for group in groups)


def optimizer_was_made_for(case: Case, blueprint: Blueprint) -> bool:
    """Whether it lists every parameter of this model, in the model's order, and no other."""
    state = (case.training.optimizer.state or {}).get("state", {})
    shape_of = {
        n: tuple(blueprint.shapes[n]) for n in blueprint.parameters if n in blueprint.shapes
    }
    groups = [[parameter_shape(state.get(k)) for k in g["params"]] for g in case.training.groups]
    trainable = [name for name in shape_of if name not in blueprint.frozen]
    if state and all(isinstance(key, str) for key in state):
        return {unwrapped(key) for key in state} in (set(shape_of), set(trainable))
    return any(
        all(_matches(g, pool, shape_of) is not None for g, pool in zip(groups, pools, strict=True))
        for names in (list(shape_of), trainable)
        if state and len(names) == sum(map(len, groups))
        for pools in _groupings(case, names, set(blueprint.layer_norms), len(groups))
    )


def parameter_names(case: Case, state: Config) -> dict[object, str]:
    """The entries whose parameter is certain, each with the model's name for it."""
    candidates = Entries(case, state).candidates
    return {key: names[0] for key, names in candidates.items() if len(names) == 1}


@dataclass(frozen=True)
class Entries:
    case: Case
    state: Config

    @cached_property
    def candidates(self) -> dict[object, list[str]]:
        """The parameters that each entry may stand for.

        Indices follow the model's order within each group, but frozen parameters take none and are
        recorded nowhere. A name is certain when every order-keeping match of shapes agrees on it.
        """
        case, groups = self.case, parameter_groups(self.state)
        stated = {key: key for key in self.state["state"] if isinstance(key, str)}
        for group in groups:
            names = group.get("param_names")
            pairs = zip(
                group["params"], names if isinstance(names, list) else group["params"], strict=False
            )
            stated |= {key: name for key, name in pairs if isinstance(name, str)}
        if stated:
            return {k: [case.view.qualified(n) if case.has_model else n] for k, n in stated.items()}

        shape_of, norms = _parameters(case)
        keys = [key for group in groups for key in group["params"]]
        shapes = {key: parameter_shape(self.state["state"].get(key)) for key in keys}
        for pools in _groupings(case, list(shape_of), norms, len(groups)):
            matches = [
                _matches([shapes[key] for key in group["params"]], pool, shape_of)
                for group, pool in zip(groups, pools, strict=True)
            ]
            if all(match is not None for match in matches):
                return dict(zip(keys, (n for match in matches for n in match or ()), strict=True))
        owners = grouped(shape_of, shape_of.get)
        return {key: owners.get(shape, []) for key, shape in shapes.items()}

    def names(self, keys: Sequence[object]) -> list[str]:
        choices = (self.candidates.get(key, []) for key in keys)
        return [names[0] for names in choices if len(names) == 1]

    def described(self, keys: Sequence[object]) -> str:
        certain = self.names(keys)
        unsure = [key for key in keys if len(self.candidates.get(key, [])) != 1]
        parts = [brief(certain)] if certain else []
        if unsure:
            among = {name for key in unsure for name in self.candidates.get(key, [])}
            parts.append(
                f"optimizer {'entries' if unsure[1:] else 'entry'} "
                f"{listing(list(map(str, unsure)), 5)}"
                + (
                    f" (the name is uncertain; among {brief(among, 2)})"
                    if among
                    else " (name unknown)"
                )
            )
        return f"{count(len(keys), 'parameter')}: {', and '.join(parts)}"


def _parameters(case: Case) -> tuple[dict[str, Shape], set[str] | None]:
    """Stored shapes, and the parameters of LayerNorms; None if the model's order is unknown."""
    tensors = case.draft.tensors
    if case.has_model:
        blueprint, found = case.blueprint, case.view.found
        shapes = {}
        for name in blueprint.parameters:
            stored = (found[n] for n in blueprint.tie_of.get(name, [name]) if n in found)
            shapes[name] = tuple(next(stored, blueprint.shapes[name]))
        for part, member in case.checkpoint.members.items():  # a dense layer's weight comes first
            held = sorted(member().part().tensors.items(), reverse=True)
            shapes |= {f"{part}/{name}": tensor.shape for name, tensor in held}
        return shapes, set(blueprint.layer_norms)
    order = _adapter_order(case) if case.is_adapter else None
    return {name: tensors[name].shape for name in order or tensors}, set() if order else None


def _adapter_order(case: Case) -> list[str] | None:
    """PEFT puts its pieces inside the modules that they adapt: A, B, then the rest."""
    try:
        blueprint = case.adapter.backend().blueprint
    except Unavailable:
        return None
    place = {parent(name): number for number, name in enumerate(blueprint.shapes)}
    keys = {}
    for name in case.draft.tensors:
        match = LORA.fullmatch(name)
        module = match["module"] if match else parent(name).removesuffix(".base_layer")
        if module.removeprefix(PREFIX) not in place:
            return None
        keys[name] = (place[module.removeprefix(PREFIX)], name.endswith("bias"), name)
    return sorted(keys, key=keys.__getitem__)


def _groupings(
    case: Case, names: list[str], norms: set[str] | None, groups: int
) -> Iterator[list[list[str]]]:
    """The parameters that each group may have drawn from, the likeliest split first."""
    if norms is None:
        return
    if groups == 2 and case.checkpoint.format.resumed_by == "trainer":
        exempt = {name for name in names if name in norms or _NO_DECAY.search(name.lower())}
        yield [[n for n in names if n not in exempt], [n for n in names if n in exempt]]
    yield [names] * groups


def _matches(
    wanted: list[Shape | None], pool: list[str], shape_of: dict[str, Shape]
) -> list[list[str]] | None:
    """For each entry, all from its earliest to its latest in-order match; None without a match."""
    shapes = [shape_of[name] for name in pool]

    def earliest(entries: list[Shape | None], among: list[Shape]) -> list[int]:
        places = iter(enumerate(among))
        found = (next((p for p, s in places if entry in (None, s)), -1) for entry in entries)
        return list(found)

    first = earliest(wanted, shapes)
    if -1 in first:
        return None
    last = [len(shapes) - 1 - place for place in reversed(earliest(wanted[::-1], shapes[::-1]))]
    return [
        [pool[place] for place in range(a, b + 1) if shape in (None, shapes[place])]
        for shape, a, b in zip(wanted, first, last, strict=True)
    ]
