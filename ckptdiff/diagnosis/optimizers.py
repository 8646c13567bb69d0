"""Which parameter each entry of an optimizer's state belongs to. The file itself rarely says."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ckptdiff.diagnosis.case import Case
from ckptdiff.expected import Blueprint
from ckptdiff.tensors import Shape, Tensor

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.)norm($|\.)|_norm($|\.)")


def parameter_shape(slots: Any) -> Shape | None:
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
    checkpoint = case.checkpoint
    if checkpoint.layout != "trainer" or "optimizer" not in checkpoint.parts:
        return 0
    groups = (checkpoint.part("optimizer").state or {}).get("param_groups", ())
    return sum(len(group.get("params", ())) for group in groups if isinstance(group, dict))


def parameter_names(case: Case, state: dict[str, Any]) -> dict[Any, str]:
    """The entries whose parameter is certain, each with the model's name for it.

    Indices follow the model's order within each group, but frozen parameters take none and are
    recorded nowhere. A name is certain when every order-keeping match of shapes agrees on it.
    """
    blueprint = case.blueprint
    groups = [g for g in state["param_groups"] if isinstance(g, dict) and "params" in g]
    stated = {
        key: name
        for group in groups
        for key, name in zip(
            group["params"], group.get("param_names") or group["params"], strict=False
        )
        if isinstance(name, str)
    }
    if stated:
        return {key: case.view.qualified(name) for key, name in stated.items()}
    shape_of = _stored_shapes(case)
    keys = [list(group["params"]) for group in groups]
    shapes = [[parameter_shape(state["state"].get(key)) for key in group] for group in keys]
    for candidates in _groupings(case, blueprint, len(groups)):
        matches = [
            _certain_matches(wanted, [shape_of[name] for name in names])
            for wanted, names in zip(shapes, candidates, strict=True)
        ]
        if all(match is not None for match in matches):
            return {
                group[entry]: names[place]
                for group, names, match in zip(keys, candidates, matches, strict=True)
                for entry, place in (match or {}).items()
            }
    return _by_unique_shape(state, shape_of)


def _stored_shapes(case: Case) -> dict[str, Shape]:
    blueprint, found = case.blueprint, case.view.found
    shapes = {}
    for name in blueprint.parameters:
        stored = (found[alias] for alias in blueprint.tie_of.get(name, [name]) if alias in found)
        shapes[name] = tuple(next(stored, blueprint.shapes[name]))
    return shapes


def _groupings(case: Case, blueprint: Blueprint, groups: int) -> Iterator[list[list[str]]]:
    """The parameters that each group may have drawn from, the likeliest split first."""
    names = blueprint.parameters
    if groups == 2 and case.checkpoint.layout == "trainer":
        norms = set(blueprint.layer_norms)
        exempt = {name for name in names if name in norms or _NO_DECAY.search(name.lower())}
        yield [[n for n in names if n not in exempt], [n for n in names if n in exempt]]
    yield [names] * groups


def _certain_matches(wanted: list[Shape | None], shapes: list[Shape]) -> dict[int, int] | None:
    """Where the earliest and the latest in-order match agree; None if there is no match."""

    def earliest(entries: list[Shape | None], among: list[Shape]) -> list[int]:
        places = iter(enumerate(among))
        found = (next((p for p, s in places if entry in (None, s)), -1) for entry in entries)
        return list(found)

    first = earliest(wanted, shapes)
    if -1 in first:
        return None
    last = [len(shapes) - 1 - place for place in reversed(earliest(wanted[::-1], shapes[::-1]))]
    return {entry: a for entry, (a, b) in enumerate(zip(first, last, strict=True)) if a == b}


def _by_unique_shape(state: dict[str, Any], shape_of: dict[str, Shape]) -> dict[Any, str]:
    owners: dict[Shape | None, list[str]] = {}
    for name, shape in shape_of.items():
        owners.setdefault(shape, []).append(name)
    shapes = {key: parameter_shape(slots) for key, slots in state["state"].items()}
    return {key: owners[s][0] for key, s in shapes.items() if len(owners.get(s, ())) == 1}
