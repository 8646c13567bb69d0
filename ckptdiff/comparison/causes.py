"""Why two models compute different things, in words."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from ckptdiff.backends.outputs import ConfigEffect, LayerError, SideBySide
from ckptdiff.comparison.comparison import Comparison
from ckptdiff.comparison.patterns import NEVER_BY_TRAINING, ROTARY
from ckptdiff.core.config_edits import flat_fields, label_names, leaf
from ckptdiff.core.files import keep_open
from ckptdiff.core.names import brief, count, listing, natural_sorted
from ckptdiff.core.results import Divergence
from ckptdiff.loaders.adapters import in_base
from ckptdiff.stats import Difference, Tolerance, differences

Names = tuple[str, str]  # what to call A and B
_UNRELATED, _RELATED = 0.2, 0.8  # cosines
_FEW_LAYERS = 24
_FAULTS = {
    "transposed": "{names} is transposed.",
    "rows": "{names} has the same rows in another order.",
    "columns": "{names} has the same columns in another order.",
    "scaled": "{names} in {b} is {a}'s times {detail}.",
    "offset": "{names} in {b} is {a}'s plus {detail}.",
    "zero": "{names} is all zeros in {b}.",
    "non-finite in A": "{names} holds NaN or infinity in {a}.",
    "non-finite in B": "{names} holds NaN or infinity in {b}.",
    "unrelated": "{names} is unrelated in the two, though the other weights are close.",
    "built-otherwise": "{names} computes something else from the same input and weights.",
}
_NO_FAULTS = ("changed", "reshaped", "adapter", "merged-otherwise")


@dataclass(frozen=True)
class Cause:
    kind: str  # "changed" is what training does
    module: str
    place: int  # in the order of running
    name: str = ""  # of A's tensor
    detail: str = ""
    distance: float = 0.0
    cosine: float | None = None  # of a matrix outside the head
    sides: tuple[str, ...] = ()  # what each side has
    effect: ConfigEffect | None = None


def layer_causes(
    comparison: Comparison,
    measured: SideBySide,
    suspects: list[LayerError],
    is_rounded: Callable[[str], bool],
    of_adapters: Collection[str],
) -> list[Cause]:
    """Those in the config, and in the layers whose error rounding does not explain."""
    causes = [Cause("config", e.module, e.place, effect=e) for e in measured.config_effects]
    pairs = comparison.weights.pairs
    for layer in suspects:
        names = [name for name in map(in_base, layer.tensors) if name in pairs]
        # After a fine-tune every layer is a suspect, and reading each whole would take long.
        whole = len(suspects) <= _FEW_LAYERS or math.isinf(layer.error)
        with keep_open():
            found = [c for name in names if (c := _of_tensor(comparison, layer, name, whole))]
        differing = [c for c in found if c.kind != "changed" or not is_rounded(c.name)]
        merged = layer.adapted and not any(name in of_adapters for name in names)
        whole_layer = Cause("built-otherwise", layer.module, layer.place, layer.module)
        if layer.adapted and not differing:
            differing = [replace(whole_layer, kind="adapter")]
        elif merged and all(cause.kind == "changed" for cause in differing):
            differing = [replace(differing[0], kind="merged-otherwise", cosine=None)]
        causes += differing if found or layer.adapted else [whole_layer]
    return causes


def _of_tensor(comparison: Comparison, layer: LayerError, name: str, whole: bool) -> Cause | None:
    """None if the two are equal."""
    both = comparison.weights.pairs[name]
    cause = Cause("changed", layer.module, layer.place, name)
    if both.a.shape != both.b.shape:
        return replace(cause, kind="reshaped", sides=tuple(str(list(t.shape)) for t in both))
    read = both if whole else both.first_rows
    (found,) = differences([read], Tolerance(), comparison.workers)
    if bool(found.non_finite_a) != bool(found.non_finite_b):
        return replace(cause, kind=f"non-finite in {'A' if found.non_finite_a else 'B'}")
    if not found.changed:
        return None
    if found.norm_a and not found.norm_b:
        return replace(cause, kind="zero")
    match = comparison.match(name) if _may_be_an_accident(found, len(both.a.shape)) else None
    follows_the_data = "running_" in name and match and match.kind in ("scaled", "offset")
    if match and match.kind in NEVER_BY_TRAINING and not follows_the_data:
        kind = (match.axis or "rows") if match.kind == "permuted" else match.kind
        amount = f"{match.amount:.3g}" if match.kind in ("scaled", "offset") else ""
        return replace(cause, kind=kind, detail=match.origin or amount)
    cosine = found.cosine if found.norm_a and both.a.is_matrix and not layer.is_head else None
    return replace(cause, distance=found.l2 / (max(found.norm_a, found.norm_b) or 1), cosine=cosine)


def _may_be_an_accident(found: Difference, axes: int) -> bool:
    """Light training is the usual case, and is not worth a search."""
    return axes < 2 or not found.l2 < 0.03 * found.norm_a


def other_causes(comparison: Comparison, measured: SideBySide) -> list[Cause]:
    """Those that make two models differ even if their outputs on one input agree."""
    modules = [layer.module for layer in measured.layers] or [""]
    causes = []
    if measured.encodings:
        causes.append(Cause("tokenizer", modules[0], -1, sides=tuple(measured.encodings)))
    if measured.processor_gap:
        causes.append(Cause("processor", modules[0], -1, distance=measured.processor_gap))
    a, b = (list(map(repr, label_names(each.config))) for each in (comparison.a, comparison.b))
    # Other names are another task's. The same ones in another order are a mistake.
    if a != b and sorted(a) == sorted(b):
        first = next(number for number, name in enumerate(a) if name != b[number])
        last = max((layer.place for layer in measured.layers), default=0) + 1
        causes.append(
            Cause("labels", modules[-1], last, detail=str(first), sides=(a[first], b[first]))
        )
    return causes


def in_words(causes: list[Cause], measured: SideBySide, names: Names) -> list[Divergence]:
    own = _names_in_the_model(measured.layers)
    causes = [
        replace(c, name=own.get(c.name, c.name), detail=own.get(c.detail, c.detail)) for c in causes
    ]
    groups: dict[tuple[str, str], list[Cause]] = {}
    for cause in sorted(_with_unrelated(causes, len(measured.layers)), key=lambda c: c.place):
        detail = "" if cause.kind == "moved" else cause.detail or str(cause.effect or "")
        groups.setdefault((cause.kind, detail), []).append(cause)
    return [
        Divergence(
            group[0].module,
            _of_training(group, measured, len(groups) == 1)
            if kind == "changed"
            else _sentence(group, names) + _as_loaded(group, measured.layers),
            kind not in _NO_FAULTS,
        )
        for (kind, _), group in groups.items()
    ]


def _names_in_the_model(layers: list[LayerError]) -> dict[str, str]:
    """The loader respells some stored names, and a sentence should match its module's name."""
    return {
        name: f"{layer.module}.{leaf(name)}"
        for layer in reversed(layers)
        if len(set(map(leaf, layer.tensors))) == len(layer.tensors) and not layer.adapted
        for name in layer.tensors
        if leaf(name) in ("weight", "bias")
    }


def _as_loaded(group: list[Cause], layers: list[LayerError]) -> str:
    """Where to find, in the loaded model, tensors that have no parameter of their own."""
    stored = {cause.name for cause in group}
    joined = {name for each in layers for part, name in each.joined_into.items() if part in stored}
    return f" Once loaded, that is part of {brief(joined)}." if joined else ""


def _with_unrelated(causes: list[Cause], modules: int) -> list[Cause]:
    """Long training moves every matrix far. One that went alone was replaced."""
    cosines = [cause.cosine for cause in causes if cause.cosine is not None]
    if len(cosines) > modules / 4 and statistics.median(cosines) < _RELATED:
        return causes
    return [
        replace(c, kind="unrelated") if c.cosine is not None and c.cosine < _UNRELATED else c
        for c in causes
    ]


def _sentence(group: list[Cause], names: Names) -> str:
    (a, b), cause = names, group[0]
    kind, detail, sides = cause.kind, cause.detail, cause.sides
    if cause.effect:
        fields = _fields(cause.effect, names)
        return f"{fields}. That alone changes what {b} computes, from this module on."
    if kind == "tokenizer":
        return f"The tokenizers differ: {a}'s encodes {sides[0]}, where {b}'s has {sides[1]}."
    if kind == "processor":
        gap = cause.distance
        apart = "of another size" if math.isinf(gap) else f"{gap:.2g} apart in relative L2"
        return f"The processors differ: they make inputs {apart} from the same image or sound."
    if kind == "labels":
        return f"id2label differs: {detail} is {sides[0]} in {a} and {sides[1]} in {b}."
    first, *others = dict.fromkeys(each.name for each in group)
    if kind == "moved":
        swapped = any(each.name == detail and each.detail == first for each in group)
        others = [name for name in others if not (swapped and name == detail)]
        more = f" Also out of place: {brief(others)}." if others else ""
        if swapped:
            return f"{first} and {detail} are swapped.{more}"
        return f"{first} in {b} is {a}'s {detail}.{more}"
    if kind == "reshaped":
        more = f" Also reshaped: {brief(others)}." if others else ""
        return f"{first} is {sides[0]} in {a} and {sides[1]} in {b}.{more}"
    modules = brief({each.module for each in group})
    if kind == "adapter":
        return f"The difference comes from the adapter, which changes {modules}."
    if kind == "merged-otherwise":
        return f"The base with its adapter does not give the other side's {modules}."
    more = f" The same goes for {brief(others)}." if others else ""
    if kind == "rows" and all(map(ROTARY.search, (first, *others))):
        more += " A conversion between the two layouts of rotary embeddings does that."
    return _FAULTS[kind].format(names=first, detail=detail, a=a, b=b) + more


def _of_training(group: list[Cause], measured: SideBySide, only_cause: bool) -> str:
    first = group[0]
    if len(group) == 1:
        return f"{first.name} has other values, {first.distance:.2g} apart in relative L2."
    errors = {layer.module: layer.error for layer in measured.layers}
    moved = {cause.module: errors[cause.module] for cause in group}
    most = max(natural_sorted(moved), key=moved.__getitem__)
    cosines = [cause.cosine for cause in group if cause.cosine is not None]
    unlike = statistics.median(cosines or [1]) < _UNRELATED
    how = "are unrelated, as in another model" if unlike else "differ as training leaves them"
    modules = count(len(moved), "module" if only_cause else "other module")
    return (
        f"The weights of {modules} {how}, from {first.name} on. In relative L2 those modules' "
        f"outputs change by {statistics.median(moved.values()):.2g} in the median, and most in "
        f"{most} ({moved[most]:.2g})."
    )


def _fields(effect: ConfigEffect, names: Names) -> str:
    a, b = flat_fields(effect.a), flat_fields(effect.b)
    facts = [
        f"{field} is {json.dumps(a.get(field))} in {names[0]} and {json.dumps(b.get(field))} in "
        f"{names[1]}"
        for field in {**a, **b}
        if a.get(field) != b.get(field)
    ]
    return listing(facts, 6)


def beyond_rounding(measured: SideBySide, names: Names) -> Divergence:
    seen, noise, classes = measured.distance, measured.noise, measured.classes
    assert seen and noise
    figures = f"{seen.error:.2g} in relative L2, against {noise.error:.2g}"
    if seen.kl is not None:
        figures = f"KL {seen.kl:.3g} against {noise.kl:.2g}, and {figures}"
    cause = "One may come from another checkpoint, such as the base model or another step."
    if classes[0] != classes[1]:
        cause = f"{names[0]} runs as {classes[0]}, and {names[1]} as {classes[1]}."
    return Divergence(
        "",
        f"The outputs differ by more than rounding the weights explains: {figures} for random "
        f"errors of that size. {cause}",
    )


def unexplained(measured: SideBySide) -> Divergence:
    why = "the outputs differ all the same"
    if measured.distance is None or measured.shapes[0] != measured.shapes[1]:
        outputs = zip(measured.classes, measured.shapes, strict=True)
        why = " and ".join(f"{name} gives {shape}" for name, shape in outputs)
    return Divergence("", f"No module that both have differs beyond rounding, but {why}.")
