"""Shapes that a faulty gathering from the ranks leaves, where the values show it."""

from __future__ import annotations

from ckptdiff.core.names import brief, count
from ckptdiff.core.tensors import Tensor, crop, view
from ckptdiff.diagnosis import Case, Effects, Rule, lossless, undecided
from ckptdiff.stats import equal_values

REPEATED = Rule(
    "tensor-repeated",
    "error",
    "A tensor is several equal copies of the one that the model needs.",
    "Every rank held it whole, and a merger joined them as if they were slices.",
    "repair keeps one copy, if that fixes every shape and no config field explains it. Against a "
    "module of your own it asks, as layers are also tiled on purpose.",
)
TIED_COPY = Rule(
    "tied-copy-wrong",
    "error",
    "A tied tensor fits under one of its names, and has another shape under the other.",
    "A consolidation that matches shared parameters by their address, as some versions of "
    "zero_to_fp32 do, fills the second name with nothing or with an unrelated tensor.",
    "repair drops the copy if it is empty, or repeats another stored tensor.",
)

_MOST_COPIES = 1024


def check_tied(case: Case) -> Effects:
    found, tensors = case.view, case.draft.tensors
    fitting = found.found.keys() - found.load.mismatched.keys()
    copies = {
        stored: name
        for name in case.mismatched
        if fitting.intersection(case.blueprint.tie_of.get(name, ()))
        if (stored := found.plain_tensor(name)) and case.values.readable(stored)
    }
    if not copies:
        return
    first = next(iter(copies))
    message = (
        f"{brief(copies)} is tied to a tensor that fits, but is stored as "
        f"{list(tensors[first].shape)}, so the load stops with a size mismatch."
    )
    others = [
        tensors[name] for name in tensors if name not in copies and case.values.readable(name)
    ]
    if all(
        not tensors[name].numel or any(equal_values(tensors[name], other) for other in others)
        for name in copies
    ):
        yield TIED_COPY.found(
            f"{message} It holds nothing of its own: a consolidation filled that name wrongly.",
            lossless(f"drop {brief(copies)}", "it is empty, or repeats another tensor"),
            tensors=copies,
            fixed=case.draft.without_tensors(set(copies)),
        )


def check(case: Case) -> Effects:
    singles = {}
    for name, (_, wanted) in case.mismatched.items():
        stored = case.view.plain_tensor(name)
        if not (stored and case.values.readable(stored)):
            return
        if (single := _one_copy(case.draft.tensors[stored], wanted)) is None:
            return
        singles[stored] = single
    # Untrained norms and biases are copies of any part of themselves.
    if not any(len(set(single.values(0, 256).tolist())) > 1 for single in singles.values()):
        return
    name, single = next(iter(singles.items()))
    copies = case.draft.tensors[name].numel // single.numel
    message = (
        f"{brief(singles)} is {copies} equal copies of the tensor that the model needs, so the "
        "load stops with a size mismatch."
    )
    if case.view.has_config:  # a size that was changed on purpose would follow one of its fields
        yield REPEATED.found(
            f"{message} A merger joined what every rank held whole.",
            lossless(f"keep one copy of {count(len(singles), 'tensor')}", "the copies are equal"),
            tensors=singles,
            fixed=case.draft.with_tensors(singles),
        )
    else:
        possibilities = {
            "a merger joined what every rank held whole": "keep one copy",
            "it was tiled for more channels or positions": "build the module with that size",
        }
        yield REPEATED.found(
            message, undecided(possibilities), tensors=singles, settles=case.mismatched
        )


def _one_copy(tensor: Tensor, wanted: list[int]) -> Tensor | None:
    shape = [1] * (len(tensor.shape) - len(wanted)) + wanted  # stacked along a new axis
    if len(shape) != len(tensor.shape) or 0 in shape or tensor.dtype.kind == "opaque":
        return None
    axes = [axis for axis, size in enumerate(shape) if size != tensor.shape[axis]]
    if len(axes) != 1:
        return None
    size = shape[axes[0]]
    copies, rest = divmod(tensor.shape[axes[0]], size)
    if rest or not 1 < copies <= _MOST_COPIES:
        return None
    first = crop(tensor, shape)
    others = (crop(tensor, shape, [*[0] * axes[0], n * size]) for n in range(1, copies))
    return view(first, wanted) if all(equal_values(first, other) for other in others) else None
