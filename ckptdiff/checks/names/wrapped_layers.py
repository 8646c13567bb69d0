"""Layers that were saved as training had them: inside a wrapper, or as pieces to multiply."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ckptdiff.core.dtypes import Array
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import brief, count, parent
from ckptdiff.core.tensors import Cast, Computed, Tensor
from ckptdiff.diagnosis import Case, Diagnosis, Draft, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.needs import UNPAIRED_NAMES, needs

WRAPPED = Rule(
    "layers-wrapped",
    "error",
    "Layers were saved before training's additions were folded into their weights.",
    "An injected LoRA, a pruning mask or a weight normalisation stores several tensors in place "
    "of one weight. The plain model finds none of them. Renaming the largest would make it load, "
    "and lose what the others hold. The reverse, a plain checkpoint for a module that has them, is "
    "reported too.",
    "repair applies the masks of torch's pruning. For the other kinds, load it as it was trained, "
    "fold the pieces in with the same library, and save it again.",
)

# For each layer, the names below it: whole, and without the layer's own.
Pieces = dict[str, dict[str, str]]


class _Kind(NamedTuple):
    in_names: str  # the pattern by which the pieces' names give it away
    name: str
    step: str  # what folds the pieces in
    left_undone: str = ""


# The first that matches is taken.
_KINDS = (
    _Kind(r"(?i)lora", "a LoRA", "merge the LoRA", " that was never merged"),
    _Kind(
        r"_mask$", "pruning", "call torch.nn.utils.prune.remove", " that was never made permanent"
    ),
    _Kind(r"weight_u$|\._u$", "spectral normalisation", "call remove_spectral_norm"),
    _Kind(r"weight_g$", "weight normalisation", "call remove_weight_norm"),
    _Kind(r"^parametrizations\.", "a parametrization", "call remove_parametrizations"),
)


@needs(UNPAIRED_NAMES)
def check(case: Case) -> Effects:
    yield from _wrapped_in_the_file(case)
    if case.view.backend.strict:
        yield from wrapped_in_the_model(case.missing, case.unexpected)


def wrapped_in_the_model(
    missing: Collection[str], unexpected: Collection[str]
) -> Iterator[Diagnosis]:
    plain = _weights_by_layer(unexpected)
    for kind, layers in _by_kind(_pieces(missing, plain)):
        layer, pieces = next(iter(layers.items()))

        below = _pieces([*missing, *unexpected], layers)
        yield WRAPPED.found(
            f"The model has {kind.name} on {count(len(layers), 'layer')}, and the checkpoint was "
            f"saved without: it has {plain[layer]} where the model needs "
            f"{brief(pieces.values())}.",
            advice(f"build the model without {kind.name}, load it, and only then apply that"),
            tensors=[plain[layer] for layer in layers],
            settles=[name for each in below.values() for name in each],
        )


def _wrapped_in_the_file(case: Case) -> Effects:
    view, shapes = case.view, case.blueprint.shapes
    lost = _weights_by_layer(case.missing)
    with_the_weight = {
        layer: pieces
        for layer, pieces in _pieces(filter(view.plain_tensor, case.unexpected), lost).items()
        if any(
            list(view.tensors[stored].shape) == shapes[lost[layer]]
            for stored in view.stored_or_own(list(pieces))
        )
    }
    for kind, layers in _by_kind(with_the_weight):
        layer, pieces = next(iter(layers.items()))
        names = [name for each in layers.values() for name in each]
        missing = [name for name in case.missing if parent(name) in layers]
        missing += [twin for name in missing for twin in case.blueprint.tie_of.get(name, ())]
        fix, fixed = _pruned(case, names) or (
            advice(
                f"rebuild the model as it was trained, load this into it, {kind.step}, and save "
                "it again"
            ),
            None,
        )
        yield WRAPPED.found(
            f"{count(len(layers), 'layer was', 'layers were')} saved with {kind.name}"
            f"{kind.left_undone}: the file has {brief(pieces.values())} in place of {lost[layer]}. "
            + view.unless_strict("from_pretrained ignores those, and leaves the layers random."),
            fix,
            tensors=view.stored_or_own(names),
            fixed=fixed,
            settles=() if fixed else [*names, *missing],
        )


class _Masked(Computed):
    def compute(self, first: int, stop: int) -> Array:
        original, mask = (piece.values(first, stop) for piece in self.pieces)
        return original * mask


def _pruned(case: Case, names: list[str]) -> tuple[Fix, Draft | None] | None:
    """torch.nn.utils.prune stores x as x_orig and x_mask, and computes with their product."""
    tensors, stored = case.draft.tensors, set(case.view.stored_or_own(names))
    plain = {name.removesuffix("_orig") for name in stored if name.endswith("_orig")}
    pairs = {name: (f"{name}_orig", f"{name}_mask") for name in plain}
    if stored != {piece for pair in pairs.values() for piece in pair} or plain & tensors.keys():
        return None
    if case.blueprint.tie_of.keys() & set(case.model_names(plain)):
        return None  # its tied twin computes with the weight unmasked
    products: dict[str, Tensor] = {}
    for name, pieces in pairs.items():
        original, mask = (tensors[piece] for piece in pieces)
        if (
            original.shape != mask.shape
            or original.dtype.kind != "float"
            or original.dtype.bits > 32
        ):
            return None
        product = _Masked(original.shape, 1, [original, mask], None)
        products[f"{name}_orig"] = Cast(product, original.dtype)
    # Pruning moves a weight behind its bias, and the optimizer knows parameters by their order.
    if "optimizer" in case.checkpoint.parts and case.checkpoint.keeps_layout:
        remedy = (
            "no training is lost. Run ckptdiff repair on the folder that save_model or "
            "save_pretrained wrote; next time, call torch.nn.utils.prune.remove before saving"
        )
        return advice(remedy), None
    draft = case.draft.without_tensors(stored - products.keys()).with_tensors(products)
    fix = lossless(
        "multiply each weight by its mask, as torch.nn.utils.prune.remove does",
        "the pruned model computes with that product",
    )
    if case.options.source and stored <= case.options.source.tensors.keys():
        return fix, None  # the two are compared as they are stored
    return fix, draft.renamed({pieces[0]: name for name, pieces in pairs.items()})


def _weights_by_layer(names: Iterable[str]) -> dict[str, str]:
    return {parent(name): name for name in names if name.endswith(".weight")}


def _pieces(names: Iterable[str], layers: Collection[str]) -> Pieces:
    held: Pieces = {}
    for name in names:
        layer = name
        while layer and layer not in layers:
            layer = parent(layer)
        if layer:
            held.setdefault(layer, {})[name] = name.removeprefix(f"{layer}.")
    return held


def _by_kind(held: Pieces) -> Iterator[tuple[_Kind, Pieces]]:
    for kind in _KINDS:
        matches = re.compile(kind.in_names).search
        if layers := {n: each for n, each in held.items() if any(map(matches, each.values()))}:
            held = {layer: pieces for layer, pieces in held.items() if layer not in layers}
            yield kind, layers
