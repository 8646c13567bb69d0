from __future__ import annotations

import math
from collections.abc import Iterator

from ckptdiff.diagnosis import Case, Diagnosis, Rule, advice
from ckptdiff.diagnosis.adapter import adapter_config, base_model, base_of, layers_of, whole_tensors
from ckptdiff.diagnosis.tokens import vocabulary_fields
from ckptdiff.diagnosis.unchecked import UNCHECKED
from ckptdiff.expected import Blueprint, ExpectedModel, Unavailable
from ckptdiff.findings import Severity
from ckptdiff.names import brief, count, parent

ORDER = 205

MISFIT = Rule(
    "adapter-base-mismatch",
    "error",
    "The adapter does not fit its base model.",
    "The base is `--against`, else the one that adapter_config.json names. It lacks the adapted "
    "modules, or has them in other sizes; or the adapter was trained with a grown vocabulary or "
    "another number of labels. Targeted modules for which nothing is stored are a warning.",
    "None: the adapter is as it was trained, and cutting it would lose that. The finding says how "
    "to prepare the base.",
)


def check(case: Case) -> Iterator[Diagnosis]:
    tensors = case.draft.tensors
    if not case.is_adapter or not tensors or not case.settled.isdisjoint(tensors):
        return
    try:
        if not layers_of(tensors):
            raise Unavailable("only LoRA and DoRA adapters are understood")
        base = base_of(case)
        model = base_model(case, base)
        case.checked_as = (model.blueprint.class_name, base.name)
        yield from _compare(case, model, base.name)
    except Unavailable as reason:
        yield UNCHECKED.found(f"The adapter was not held against a base: {reason}.")


def _implied_shapes(case: Case, blueprint: Blueprint) -> dict[str, tuple[str, list[int]]]:
    """For each tensor of the base that the adapter speaks of: the stored name, and its shape."""
    tensors = case.draft.tensors
    shapes = {
        name: (stored, list(tensors[stored].shape))
        for name, stored in whole_tensors(tensors).items()
    }
    fused = adapter_config(case).get("target_parameters")
    for module, layer in layers_of(tensors).items():
        name = f"{module}.weight"
        if not (layer.a and layer.b and tensors[layer.a].shape and tensors[layer.b].shape):
            continue
        if ".experts" in name and (fused or name not in blueprint.shapes):
            case.skip("adapters of fused experts", "PEFT rearranges them as it loads")
            continue
        shape = [tensors[layer.b].shape[0], *tensors[layer.a].shape[1:]]
        # Embeddings and GPT-2's Conv1D keep their inputs first.
        turned = "lora_embedding" in layer.a or shape[::-1] == blueprint.shapes.get(name)
        shapes.setdefault(name, (layer.a, shape[::-1] if turned else shape))
    return shapes


def _compare(case: Case, model: ExpectedModel, base: str) -> Iterator[Diagnosis]:
    blueprint = model.blueprint
    # repair's output is the adapter, which is sound whatever base it is later put on.
    severity: Severity = "warning" if case.options.repairing else "error"
    shapes = _implied_shapes(case, blueprint)
    load = model.predict({name: ("float32", tuple(shape)) for name, (_, shape) in shapes.items()})
    places = {name: name if name in blueprint.shapes else load.model_name(name) for name in shapes}
    if absent := [name for name in shapes if places[name] not in blueprint.shapes]:
        yield MISFIT.found(
            f"{base} ({blueprint.class_name}) has no {brief(map(parent, absent))}. PEFT skips "
            f"those tensors with a warning at most.",
            advice("use the base, and the transformers release, that the adapter was trained with"),
            tensors=(shapes[name][0] for name in absent),
            severity=severity,
        )
    wrong = {
        n: s for n, (_, s) in shapes.items() if n not in absent and s != blueprint.shapes[places[n]]
    }
    for field in [*vocabulary_fields(blueprint), "num_labels"]:
        axes = (
            model.governed_axes(field) if wrong and type(blueprint.fields.get(field)) is int else {}
        )
        sized = {
            n: s[axes[places[n]]]
            for n, s in wrong.items()
            if _only_along(s, blueprint, places[n], axes)
        }
        if len(set(sized.values())) == 1:
            size = max(sized.values())
            how = f"load the base with num_labels={size}"
            if field != "num_labels":
                how = f"call resize_token_embeddings({size}) on the base before loading the adapter"
            # The run's own script builds the base that way, so its checkpoints resume.
            in_a_run = case.training.writer == "trainer" and case.reference is None
            lesser: Severity = "note" if field == "num_labels" else "warning"
            yield MISFIT.found(
                f"The adapter was trained with {field} {size:,}, but {base} has "
                f"{blueprint.fields[field]:,}: {brief(sized)}."
                + f" To use it, {how}."
                * (in_a_run and lesser == "note"),
                advice(how),
                tensors=(shapes[name][0] for name in sized),
                severity=lesser if in_a_run else severity,
                edits={field: size},
            )
            wrong = {name: shape for name, shape in wrong.items() if name not in sized}
    if wrong:
        name, shape = next(iter(wrong.items()))
        yield MISFIT.found(
            f"{count(len(wrong), 'module')} have other sizes in {base}: {name} is "
            f"{blueprint.shapes[places[name]]} there, and {shape} in the adapter.",
            advice("use the base that the adapter was trained on"),
            tensors=(shapes[name][0] for name in wrong),
            severity=severity,
        )
    elif not absent:
        yield from _unstored(case, blueprint, set(places.values()))


def _only_along(shape: list[int], blueprint: Blueprint, name: str, axes: dict[str, int]) -> bool:
    expected = blueprint.shapes[name]
    if name not in axes or len(shape) != len(expected):
        return False
    return math.prod(shape) * expected[axes[name]] == math.prod(expected) * shape[axes[name]]


def _unstored(case: Case, blueprint: Blueprint, stored: set[str]) -> Iterator[Diagnosis]:
    config = adapter_config(case)
    if halves := [
        m for m, layer in layers_of(case.draft.tensors).items() if not (layer.a and layer.b)
    ]:
        message = f"Only one of the two LoRA factors is stored for {brief(halves)}."
        yield MISFIT.found(message, advice("use another checkpoint of the run"), tensors=halves)
    targets = config.get("target_modules")
    narrowed = any(
        config.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules")
    )
    if not isinstance(targets, list) or narrowed:
        return
    unstored = [
        parent(name)
        for name in blueprint.matrices
        if name not in stored and parent(name) not in halves
        if any(f".{parent(name)}".endswith(f".{target}") for target in targets)
    ]
    if unstored:
        yield MISFIT.found(
            f"target_modules also names {brief(unstored)}, for which the adapter holds nothing. "
            "Either the base has more layers than the one it was trained on, or tensors were lost.",
            tensors=unstored,
            severity="warning",
        )
