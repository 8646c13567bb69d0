"""Whether the processor loads, and makes what the model takes."""

from __future__ import annotations

import re

from ckptdiff.backends import Unavailable
from ckptdiff.backends.readings import ProcessorMisfit, Refused
from ckptdiff.comparison.settings import between, differences_in, of_processors
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import listing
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
from ckptdiff.diagnosis.config_fix import as_facts, shown
from ckptdiff.diagnosis.needs import OWN_FOLDER, TRANSFORMERS, needs
from ckptdiff.diagnosis.rule import unless_trained_so
from ckptdiff.diagnosis.tokens import MEDIA_INPUTS
from ckptdiff.loaders.side_files import PROCESSOR_FILES
from ckptdiff.model import Model
from ckptdiff.model.trials import field_at_fault

MISMATCH = Rule(
    "processor-mismatch",
    "error",
    "The processor does not load, or makes input that the model does not take.",
    "Such as 128 mel bins for a model of 80, or another image size. The processor's output is "
    "tried on a scaled-down copy of the model, so models that take any size are not reported. It "
    "is a warning for the number of frames, which a caller can choose, and for the vision part of "
    "a larger model, which may adapt the size.",
    "repair takes MODEL's processor if that one fits, the two differ only in their sizes, and the "
    "model cannot have been trained on the other's output. Otherwise correct the field that the "
    "finding names, or save the processor that you trained with.",
)
DIFFERS = Rule(
    "processor-differs",
    "warning",
    "The processor has other settings than MODEL's.",
    "Such as the sampling rate, the normalisation or the rescaling. The model runs, on other "
    "input than MODEL learned from.",
    "None, as it may have been trained so. Otherwise copy MODEL's processor files.",
    may_be_trained_so=True,
)

_OF_THE_PROCESSOR = re.compile(r"^(crop_)?size(\.|$)|^(feature_size|chunk_length|num_mel_bins)$")
_FOLLOWS_THE_SIZE = ("n_samples", "nb_max_frames", "return_attention_mask")
_IN_BOTH = {
    "image_grid_pinpoints": "image_grid_pinpoints",
    "merge_size": "vision_config.spatial_merge_size",
    "temporal_patch_size": "vision_config.temporal_patch_size",
}
_OF_THE_CONFIG = ("image_size", "num_mel_bins", "max_source_positions")


@needs(TRANSFORMERS, OWN_FOLDER)
def check(case: Case) -> Effects:
    own = case.model
    if not (case.has_model or case.is_adapter):
        return
    if not own.has_processor:
        if case.has_model and case.blueprint.main_input in MEDIA_INPUTS:
            yield Skipped("processor checks", "no processor in the folder, which a pipeline needs")
        return
    if any(name in case.known.faulty_files for name in PROCESSOR_FILES):
        return
    files = [name for name in PROCESSOR_FILES if name in own.folder.files]
    try:
        yield from _stated_twice(case) if case.has_model else ()
        _load(own)
        yield from _with_tokenizer(case, own)
        yield from _fit(case, own, files) if case.has_model else ()
    except Unavailable as reason:
        yield Skipped("the processor", str(reason))
    except Refused as refusal:
        yield _refused(case, own, files, refusal)


def _load(model: Model, with_tokenizer: bool = False) -> None:
    if reason := model.processor_files(with_tokenizer).load_processor(with_tokenizer):
        raise Unavailable(reason)


def _misfit(case: Case, model: Model) -> ProcessorMisfit | None:
    return model.processor_files().processor_misfit(
        model.portable_config, case.blueprint.class_name
    )


def _library(case: Case) -> str:
    return f"transformers {case.options.environment.version('transformers')}"


def _refused(case: Case, own: Model, files: list[str], refusal: Refused) -> Diagnosis:
    """MODEL's processor is no cure: the settings that do load may be the fine-tune's own."""
    message = f"{_library(case)} cannot load the processor: {refusal}."
    fix = advice("save the processor that you trained with")
    if unknown := own.processor_files().unknown_processor_class():
        message += (
            f" {unknown.field} in {listing(files)} is {unknown.stated}, a class that this release "
            f"does not have. For this kind of model it should be {unknown.usual}."
        )
        possibilities = {
            "another release saved it": f"change {unknown.field} to {unknown.usual}",
            "the class is your own": "load the processor with that class",
        }
        return MISMATCH.found(
            message, undecided(possibilities), about_files=files, error=str(refusal)
        )
    if fault := field_at_fault(own, files, _load):
        message += f" The cause is {fault}: it loads without that."
        fix = advice(f"correct {fault.field} in {fault.file} by hand")
    return MISMATCH.found(message, fix, about_files=files, error=str(refusal))


def _with_tokenizer(case: Case, own: Model) -> Effects:
    if case.side_files.tokenizer is None:
        return
    try:
        _load(own, with_tokenizer=True)
    except Unavailable as reason:
        yield Skipped("the processor together with its tokenizer", str(reason))
    except Refused as refusal:
        yield MISMATCH.found(
            f"The tokenizer loads by itself, but AutoProcessor of {_library(case)} raises: "
            f"{refusal}. The tokenizer or one of the processor's files may be another model's.",
            advice("save the processor that you trained with, which saves its tokenizer too"),
            about_files=[name for name in PROCESSOR_FILES if name in own.folder.files],
            error=str(refusal),
        )


def _fit(case: Case, own: Model, files: list[str]) -> Effects:
    misfit = _misfit(case, own)
    if misfit is None:
        yield from _beside_model(case, own)
        return
    stated = {f: value for f, value in own.processor.items() if _OF_THE_PROCESSOR.search(f)}
    wanted = {
        field: value
        for field, value in case.blueprint.fields.items()
        if leaf(field) in _OF_THE_CONFIG and field == misfit.section + leaf(field)
    }
    fix, fixed = _restored(case)
    if misfit.interpolates:
        possibilities = {
            "it was trained with interpolate_pos_encoding=True": "pass that in every call",
            "not": "save the processor that you trained with",
        }
        fix, fixed = undecided(possibilities), None
    only_frames = len(misfit.made) == 2 and misfit.made[0] == misfit.wanted[0]
    if only_frames:
        fix, fixed = advice("have the processor pad to that length"), None
    adaptable = only_frames or misfit.section == "vision_config."
    yield MISMATCH.found(
        f"The processor ({_said(stated)}) makes input of shape {misfit.made}, and the config "
        f"({_said(wanted)}) takes {misfit.wanted}. The first input raises an error.",
        fix,
        severity="warning" if adaptable else "error",
        fixed=fixed,
        about_files=files,
        error=misfit.error,
    )


def _stated_twice(case: Case) -> Effects:
    """How an image is cut into tokens: the processor and the model each work that out."""
    stated = {
        leaf(field): value
        for name in PROCESSOR_FILES
        for field, value in flat_fields(case.side_files.json(name) or {}).items()
        if not field.startswith("video")
    }
    for ours, theirs in _IN_BOTH.items():
        made, taken = stated.get(ours), case.blueprint.fields.get(theirs)
        if type(made) is type(taken) and made != taken:
            yield MISMATCH.found(
                f"The processor has {ours} {shown(made)}, and the config has {theirs} "
                f"{shown(taken)}. They cut an image into different numbers of tokens, and raise.",
                advice("save the processor that you trained with"),
                severity="warning",
            )


def _said(fields: Config) -> str:
    return ", ".join(f"{field} {shown(value)}" for field, value in fields.items())


def _restored(case: Case) -> tuple[Fix, Draft | None]:
    model, otherwise = case.reference, advice("save the processor that you trained with")
    if not (model and model.has_processor and case.reference_fields):
        return otherwise, None
    files = {name: model.folder.files.get(name) for name in PROCESSOR_FILES}
    own = case.model
    try:
        if _misfit(case, own.with_files(files)):
            return otherwise, None
        differing = [each.field for each in differences_in(of_processors(own, model))]
    except (Refused, Unavailable):
        return otherwise, None
    if others := [
        f for f in differing if not (_OF_THE_PROCESSOR.search(f) or f in _FOLLOWS_THE_SIZE)
    ]:
        possibilities = {
            f"it was trained with its own {listing(others)}": "correct only its size",
            "the processor is another model's": f"copy the processor's files from {model.name}",
        }
        return undecided(possibilities), None
    fix = lossless(
        f"take the processor of {model.name}",
        "the model cannot have been trained with its own, and takes what that one makes",
        "if you changed the processor's settings for training, the --against model's files lack "
        "that change",
    )
    return fix, case.draft.with_files(files)


def _beside_model(case: Case, own: Model) -> Effects:
    model = case.reference
    if not (model and model.has_processor) or own.processor_copies == model.processor_copies:
        return
    try:
        found = list(between(PROCESSOR_FILES[0], own.processor, model.processor))
    except (Refused, Unavailable) as reason:
        yield Skipped(f"the processor of {model.name}", str(reason))
        return
    # A model that was rebuilt for another size has a processor to match.
    resized = any(
        case.reference_fields.get(field) != value
        for field, value in case.blueprint.fields.items()
        if leaf(field) in _OF_THE_CONFIG
    )
    facts = as_facts(
        each
        for each in found
        if each.field != "return_attention_mask"
        if not (resized and _OF_THE_PROCESSOR.search(each.field))
    )
    if facts:
        yield DIFFERS.found(
            f"Unlike in the processor of {model.name}, {listing(facts, 6)}. The same image or "
            "sound is preprocessed differently.",
            unless_trained_so("copy that one's files"),
        )
