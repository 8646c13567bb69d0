"""A diffusion LoRA, in any spelling, checked against the pipeline that it is to load into."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace

from ckptdiff.backends import LoadReport, Unavailable
from ckptdiff.core.names import WRAPPERS, brief, count, without_segments
from ckptdiff.core.tensors import Tensor, shapes_of
from ckptdiff.diagnosis import (
    Case,
    Diagnosis,
    Draft,
    Effects,
    Rule,
    Skipped,
    advice,
    lossless,
    undecided,
)
from ckptdiff.diagnosis.needs import EVERY_NAME, needs
from ckptdiff.loaders.adapters import PREFIX, saved_spelling
from ckptdiff.loaders.members import PIPELINE_INDEX, members_of
from ckptdiff.loaders.side_files import CONFIG, json_object

IGNORED = Rule(
    "lora-keys-ignored",
    "error",
    "load_lora_weights skips keys of a diffusion LoRA.",
    "They lack the component's name, carry PEFT's prefix, mix two spellings, or are for modules "
    "that the pipeline lacks. The images are then those of the base, or of half the LoRA. Without "
    "a pipeline as MODEL, names that no pipeline looks for are a warning.",
    "repair renames them, if the pipeline's own load then takes every one.",
)
OTHER_BASE = Rule(
    "lora-other-base",
    "error",
    "A diffusion LoRA was made for another base than MODEL.",
    "load_lora_weights raises, over a shape or over names that it cannot convert.",
    "None. Load it into the pipeline that it was trained on.",
)

_SETTINGS = "lora_adapter_metadata"
_BARE = re.compile(
    rf"{re.escape(PREFIX)}|(down|up|(single_)?transformer)_blocks\.|mid_block\.|text_model\."
)
_FIRST_FACTOR = re.compile(r"\.lora(_A|\.down)\.")


@needs(EVERY_NAME)
def check(case: Case) -> Effects:
    if not case.is_diffusion_lora:
        return
    folder = case.reference.folder if case.reference else None
    if folder is None or PIPELINE_INDEX not in folder.files:
        yield Skipped("the LoRA's names and shapes", "give its pipeline with --against")
        if mixed := _mixed_spellings(case):
            fix = advice("repair it with its pipeline as --against")
            yield IGNORED.found(mixed, fix, severity="warning")
        if bare := [name for name in case.draft.tensors if _BARE.match(name)]:
            yield IGNORED.found(
                f"{count(len(bare), 'name')} do not say which component they are for, such as "
                f"{bare[0]}. A pipeline's load_lora_weights skips them without an error.",
                advice("repair it with its pipeline as --against, or load it into the component"),
                tensors=bare,
                severity="warning",
            )
        return
    index = json_object(folder.files[PIPELINE_INDEX])
    configs = {
        name: json_object(each.files.get(CONFIG)) for name, each in members_of(folder).items()
    }
    adaptable = {n: c for n, c in configs.items() if re.match("unet$|transformer|text_encoder", n)}

    def load(tensors: dict[str, Tensor]) -> LoadReport:
        shapes = shapes_of(tensors)
        return case.options.environment.load_lora(str(index.get("_class_name")), adaptable, shapes)

    try:
        loaded = load(case.draft.tensors)
        if loaded.refusal or loaded.ignored:
            yield _misfit(case, loaded, load, list(adaptable))
    except Unavailable as reason:
        yield Skipped("the LoRA's names and shapes", str(reason))


def _bare(name: str) -> str:
    return without_segments(name.replace(PREFIX, ""), (*WRAPPERS, "module"))


def _mixed_spellings(case: Case) -> str:
    """The loader tells a component's spelling from one key, and converts all or none."""
    seen: dict[str, dict[str, str]] = {}
    for name in case.draft.tensors:
        if factor := _FIRST_FACTOR.search(name):
            seen.setdefault(name.partition(".")[0], {}).setdefault(factor[0], name)
    examples = next((list(names.values()) for names in seen.values() if len(names) > 1), None)
    if examples is None:
        return ""
    return (
        f"It spells its factors in two ways, as in {examples[0]} and {examples[1]}. "
        "load_lora_weights may read only one of them."
    )


def _misfit(
    case: Case,
    loaded: LoadReport,
    load: Callable[[dict[str, Tensor]], LoadReport],
    parts: list[str],
) -> Diagnosis:
    assert case.reference
    name, ignored = case.reference.name, loaded.ignored
    if loaded.mismatched:
        key, (found, wanted) = next(iter(loaded.mismatched.items()))
        return OTHER_BASE.found(
            f"It does not fit {name} in {count(len(loaded.mismatched), 'shape')}: {key} is "
            f"{found}, and would have to be {wanted}. load_lora_weights raises.",
            advice("load it into the pipeline that it was trained on"),
        )
    fitting: list[Draft] = []
    mixed = _mixed_spellings(case)
    for part in parts:
        keys = case.draft.tensors if mixed else ignored or case.draft.tensors
        plain = {key: saved_spelling(_bare(key)) for key in keys}
        for old, new in ((".lora.down.", ".lora_A."), (".lora.up.", ".lora_B.")) if mixed else ():
            plain = {key: name.replace(old, new) for key, name in plain.items()}
        names = {k: n if n.partition(".")[0] in parts else f"{part}.{n}" for k, n in plain.items()}
        renamed = case.draft.renamed(case.draft.free_renames(names))
        if load(renamed.tensors) == LoadReport() and all(
            renamed.tensors != d.tensors for d in fitting
        ):
            fitting.append(_with_settings_for(renamed, part, parts))
    if loaded.refusal and not fitting:
        return OTHER_BASE.found(
            f"load_lora_weights of {name} raises: {loaded.refusal}",
            advice("load it into the pipeline that it was trained on"),
        )
    every = len(ignored) == sum(not key.endswith(".alpha") for key in case.draft.tensors)
    effect = "The images are those of the base" if every else "That part of the training is unused"
    message = (
        f"load_lora_weights of {name} skips {count(len(ignored), 'tensor')}: "
        f"{brief(ignored, 2)}. {effect}."
        if ignored
        else f"load_lora_weights of {name} raises over its names: {loaded.refusal}"
    )
    message = f"{mixed} {message}".strip()
    if len(fitting) == 1 and _may_be_for_a_controlnet(case):
        possibilities = {
            "it was trained on the UNet": "load it with pipe.unet.load_lora_adapter(prefix=None)",
            "on the ControlNet, whose blocks have the same names": "load it into that component",
        }
        return IGNORED.found(message, undecided(possibilities), tensors=ignored)
    if len(fitting) != 1:
        fix = advice("check that this is the pipeline that it was trained on")
        return IGNORED.found(message, fix, tensors=ignored)
    fix = lossless(
        "spell them all as PEFT does" if mixed else "give them their component's name",
        "the pipeline's own load then takes every one",
    )
    return IGNORED.found(message, fix, tensors=ignored, fixed=fitting[0])


def _may_be_for_a_controlnet(case: Case) -> bool:
    """A ControlNet is a UNet without its upward half."""
    folder = case.reference.folder if case.reference else None
    names = [_bare(name) for name in case.draft.tensors]
    halved = all(name.startswith(("down_blocks.", "mid_block.")) for name in names)
    return halved and folder is not None and "controlnet" in folder.folders


def _with_settings_for(draft: Draft, part: str, parts: list[str]) -> Draft:
    """The header's settings, such as alpha, are looked up by the component's name too."""
    stated = next(
        (text for f in draft.source.files if (text := (f.metadata or {}).get(_SETTINGS))), ""
    )
    try:
        settings = dict(json.loads(stated))
    except (ValueError, TypeError, RecursionError):
        return draft
    named = {
        k if str(k).partition(".")[0] in parts else f"{part}.{k}": v for k, v in settings.items()
    }
    return replace(draft, metadata={_SETTINGS: json.dumps(named)})
