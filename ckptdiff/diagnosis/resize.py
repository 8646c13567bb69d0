"""Cutting or extending tensors along one axis, together with their optimizer state."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ckptdiff.core.checkpoint import Config, is_optimizer
from ckptdiff.core.dtypes import Array
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.tensors import Joined, Shape, Tensor, crop, repeat
from ckptdiff.diagnosis.case import Case
from ckptdiff.diagnosis.draft import Draft
from ckptdiff.diagnosis.optimizers import parameter_names, parameter_shape

_VALUES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Resize:
    axis: int
    size: int


def stored_sizes(case: Case, field: str) -> tuple[dict[str, int], dict[str, int]]:
    """For each stored tensor that follows a field: its axis, and the value its size implies.

    Both are empty if one of them is off along another axis too: then this field is not the cause.
    """
    found, shapes = case.view.found, case.blueprint.shapes
    governed = case.view.model.governed_axes(field)
    axes = {n: axis for n, axis in governed.items() if n in found and n not in case.known.settled}
    sizes = {}
    for name, axis in axes.items():
        stored, expected = list(found[name]), list(shapes[name])
        if len(stored) != len(expected):
            return {}, {}
        sizes[name] = case.blueprint.fields[field] + stored.pop(axis) - expected.pop(axis)
        if stored != expected or sizes[name] <= 0:
            return {}, {}
    return axes, sizes


def resized_for(case: Case, field: str, value: int) -> Draft:
    """The draft with `field` set to `value`, and every tensor that follows it at that size."""
    axes, sizes = stored_sizes(case, field)
    changes = {
        name: Resize(axis, case.view.found[name][axis] + value - sizes[name])
        for name, axis in axes.items()
        if sizes[name] != value
    }
    return _resized(case, changes).with_config({field: value})


def _resized(case: Case, changes: dict[str, Resize]) -> Draft:
    """`changes` goes by the model's names. New entries get the mean of the old ones."""
    replacements: dict[str, Tensor] = {}
    made: dict[object, Tensor] = {}  # so that tied copies go on sharing their storage
    for name, change in changes.items():
        stored = case.view.plain_tensor(name)
        if stored is None:
            raise CkptdiffError(f"cannot resize {name}: it is quantized or stored in pieces")
        tensor = case.draft.tensors[stored]
        if tensor.identity() not in made:
            grows = change.size > tensor.shape[change.axis]
            filler = mean_along(tensor, change.axis) if grows else np.zeros(())
            made[tensor.identity()] = _with_size(tensor, change, filler)
        replacements[stored] = made[tensor.identity()]
    return with_resized_moments(case, case.draft.with_tensors(replacements), changes)


def _with_size(tensor: Tensor, change: Resize, filler: Array) -> Tensor:
    def shape(size: int) -> Shape:
        return (*tensor.shape[: change.axis], size, *tensor.shape[change.axis + 1 :])

    added = change.size - tensor.shape[change.axis]
    if added <= 0:
        return crop(tensor, shape(change.size)) if added else tensor
    return Joined([tensor, repeat(filler, tensor.dtype, shape(added))], change.axis)


def mean_along(tensor: Tensor, axis: int) -> Array:
    before, length, after = tensor.shape[:axis], tensor.shape[axis], tensor.shape[axis + 1 :]
    width = math.prod(after)
    if not tensor.numel:
        raise CkptdiffError("cannot extend an empty tensor: there is nothing to take a mean of")
    sums = np.zeros((math.prod(before), width))
    step = max(_VALUES_AT_ONCE // width, 1)
    for outer, total in enumerate(sums):
        for row in range(0, length, step):
            start, stop = (width * (outer * length + n) for n in (row, min(row + step, length)))
            total += tensor.values(start, stop).reshape(-1, width).sum(0, dtype=np.float64)
    return (sums / length).reshape((*before, 1, *after))


def with_resized_moments(case: Case, draft: Draft, changes: dict[str, Resize]) -> Draft:
    """Trainer resumes with moments of the wrong size and says nothing, so they must follow."""
    if not (case.checkpoint.keeps_layout or case.keeps_file_form):
        return draft
    found = case.view.found
    changes = {n: c for n, c in changes.items() if n in found and found[n][c.axis] != c.size}
    for name in list(changes):
        changes |= dict.fromkeys(case.blueprint.tie_of.get(name, ()), changes[name])
    old_shapes = {tuple(found[name]) for name in changes if name in found}
    for part_name in _optimizers_of(case):
        state = draft.optimizers.get(part_name) or case.checkpoint.part(part_name).state
        if state is None:
            continue
        entries = dict(state["state"])
        names = parameter_names(case, state)
        for key, slots in state["state"].items():
            shape = parameter_shape(slots)
            if key not in names and shape in old_shapes:
                raise CkptdiffError(
                    f"cannot tell which parameter entry {key} of the {part_name} belongs to, so it "
                    "cannot be resized; repair the weights file alone, without the optimizer"
                )
            if shape in old_shapes and names[key] in changes and shape is not None:
                entries[key] = _resized_slots(slots, shape, changes[names[key]])
        if any(entries[key] is not slots for key, slots in state["state"].items()):
            optimizers = {**draft.optimizers, part_name: {**state, "state": entries}}
            draft = replace(draft, optimizers=optimizers)
    return draft


def _optimizers_of(case: Case) -> list[str]:
    """Accelerate numbers models and optimizers alike; otherwise any may hold the parameter."""
    optimizers = [name for name in case.checkpoint.parts if is_optimizer(name)]
    models = len(case.checkpoint.parts) - len(optimizers)
    own = case.part_name.replace("model", "optimizer")
    return [own] if models == len(optimizers) and own in optimizers else optimizers


def _resized_slots(slots: Config, shape: Shape, change: Resize) -> Config:
    result = dict(slots)
    rank = len(shape)
    # Adafactor keeps one statistic along the rows and one along the columns.
    dropped = {"exp_avg_sq_row": rank - 1, "exp_avg_sq_col": rank - 2}
    for slot, tensor in slots.items():
        if not isinstance(tensor, Tensor) or tensor.numel <= 1:
            continue
        axis = change.axis
        if slot in dropped:
            if axis == dropped[slot]:
                continue
            axis -= axis > dropped[slot]
        elif len(tensor.shape) != rank or tensor.dtype.kind != "float":
            raise CkptdiffError(
                f"cannot resize the optimizer's {slot}, which is packed or of an unknown kind; "
                "repair the weights file alone, without the optimizer"
            )
        if tensor.shape[axis] == shape[change.axis]:
            result[slot] = _with_size(tensor, Resize(axis, change.size), np.zeros(()))
    return result
