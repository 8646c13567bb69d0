"""One side's tensors under the other's names, as the loader would convert them."""

from __future__ import annotations

from ckptdiff.backends import Headers, TransformersBackend
from ckptdiff.core.tensors import Joined, Tensor, view

# A recipe, and the names of the stored tensors that it draws on.
Traced = tuple[Tensor, tuple[str, ...]]


def respell(
    model: TransformersBackend, tensors: dict[str, Tensor], like: dict[str, Tensor]
) -> dict[str, Traced]:
    answer = model.respell(_headers(tensors), _headers(like))
    made: dict[int, Traced] = {}
    for number, step in enumerate(answer.steps):
        if not all(each in made for each in step.inputs):
            continue
        pieces = [made[each][0] for each in step.inputs]
        sources = tuple(dict.fromkeys(name for each in step.inputs for name in made[each][1]))
        if step.kind == "stored":
            made[number] = tensors[step.name], (step.name,)
        elif step.kind == "view":
            made[number] = view(pieces[0], step.shape, step.offset, step.strides), sources
        elif len({piece.dtype for piece in pieces}) == 1:
            made[number] = Joined(pieces, step.axis), sources
    return {name: made[last] for name, last in answer.results.items() if last in made}


def _headers(tensors: dict[str, Tensor]) -> Headers:
    return {name: ("float32", tensor.shape) for name, tensor in tensors.items()}
