"""Small files that a fine-tune's folder lacks, going by MODEL or by what the model needs."""

from __future__ import annotations

import json
import re

from ckptdiff.comparison.settings import Found, of_generation
from ckptdiff.comparison.tokenizers import ids_of
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.core.findings import Fix
from ckptdiff.core.names import listing
from ckptdiff.core.releases import release_of
from ckptdiff.diagnosis import Case, Draft, Effects, Rule, Skipped, advice, lossless
from ckptdiff.diagnosis.needs import OWN_FOLDER, TRANSFORMERS, needs
from ckptdiff.diagnosis.restoring import from_its_run, restored_tokenizer
from ckptdiff.diagnosis.tokens import MEDIA_INPUTS, generation_in_config, token_table
from ckptdiff.loaders.side_files import (
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    Changes,
    json_object,
)
from ckptdiff.model import Model

NO_TOKENIZER = Rule(
    "tokenizer-missing",
    "warning",
    "The folder has no tokenizer, though MODEL has one, or its processor needs one.",
    "Trainer saves only the tokenizer that it was given. AutoTokenizer then fails on the folder, "
    "or builds an empty one that turns every text into nothing. A model that writes text from "
    "sound or images is often saved with its feature extractor alone.",
    "repair copies MODEL's if the embedding comes from MODEL's and has its size, and generation "
    "has the same end tokens. A tokenizer that the run saved elsewhere is taken first.",
)
NO_GENERATION = Rule(
    "generation-config-missing",
    "warning",
    "The folder has lost generation settings that MODEL has, or that Whisper needs.",
    "The file is absent, or lacks what is particular to the model, such as Whisper's languages. "
    "generate() then falls back to its defaults, or refuses arguments that used to work. "
    "It is an error if a decoder is left without its start token.",
    "repair takes them from MODEL if its ids stand for the same tokens. The checkpoint's own "
    "settings stay, also those that an older release kept in config.json.",
)

_TIMESTAMPS = "no_timestamps_token_id"
_OF_ANY_CONFIG = re.compile(r"(bos|eos|pad|decoder_start|forced_eos)_token_id")
_FIRST_WITH_THE_FILE = (4, 26)  # the release of transformers


@needs(TRANSFORMERS, OWN_FOLDER)
def check(case: Case) -> Effects:
    checkpoint, model = case.checkpoint, case.reference
    if case.has_model and case.blueprint.generates:
        yield from _start_token(case)
        yield from () if model else _languages(case)
    if not (checkpoint.config and case.has_model) or case.part_name != "model":
        return
    model = model if case.reference_fields else None
    damaged = any(map(TOKENIZER_FILE.match, case.known.faulty_files))
    if not (case.side_files.vocabulary or case.model.has_tokenizer or damaged):
        yield from _tokenizer(case, model)
    if model and case.blueprint.generates and GENERATION_CONFIG not in case.known.faulty_files:
        yield from _generation(case, model)


def _start_token(case: Case) -> Effects:
    own, fields = case.side_files.json(GENERATION_CONFIG), case.blueprint.fields
    starts = ("decoder_start_token_id", "bos_token_id")
    if own is None or not fields.get("is_encoder_decoder") or fields.get(starts[0]) is None:
        return
    if all(own.get(field) is None for field in starts):
        ids = {f: fields[f] for f in (*starts, "eos_token_id", "pad_token_id") if f in fields}
        yield NO_GENERATION.found(
            f"{GENERATION_CONFIG} has no {starts[0]}, so generate() raises.",
            lossless("take the token ids from the config", "training started the decoder so"),
            severity="error",
            fixed=case.draft.with_files(
                {GENERATION_CONFIG: ids | {f: v for f, v in own.items() if v is not None}}
            ),
            about_files=[GENERATION_CONFIG],
        )


def _languages(case: Case) -> Effects:
    """Whisper keeps the ids of its languages, tasks and timestamps in that file alone."""
    vocabulary, own = case.side_files.vocabulary, case.side_files.json(GENERATION_CONFIG)
    is_whisper = (case.draft.config or {}).get("model_type") == "whisper"
    if not (vocabulary and "<|notimestamps|>" in vocabulary.ids and is_whisper):
        return
    if GENERATION_CONFIG not in case.known.faulty_files and _TIMESTAMPS not in (own or {}):
        lacks = f"{GENERATION_CONFIG} lacks" if own else f"There is no {GENERATION_CONFIG} with"
        yield NO_GENERATION.found(
            f"{lacks} Whisper's own settings, such as {_TIMESTAMPS}. generate() raises "
            "when it is given a language or a task, or is asked for timestamps.",
            advice("repair with its base as --against, which takes them from there"),
        )


def _tokenizer(case: Case, model: Model | None) -> Effects:
    own, blueprint = case.model, case.blueprint
    if model and model.has_tokenizer:
        fix, fixed = restored_tokenizer(case, "the vocabulary and the end tokens are the same")
        message = (
            f"{model.name} has a tokenizer, and this folder has none: AutoTokenizer fails on it, "
        )
        yield NO_TOKENIZER.found(f"{message}or builds an empty one.", fix, fixed=fixed)
        return
    is_ctc = blueprint.class_name.endswith("ForCTC")
    writes_text = blueprint.generates and blueprint.main_input in MEDIA_INPUTS and token_table(case)
    # A tokenizer of bytes has settings and no vocabulary.
    if not (is_ctc or (writes_text and TOKENIZER_CONFIG not in own.folder.files)):
        return
    if own.has_processor:
        yield NO_TOKENIZER.found(
            f"{blueprint.class_name} writes text, but the tokenizer was never saved here: the "
            "folder has only the other half of its processor. Loading the processor fails, "
            "or gives one that cannot turn the model's output into text.",
            advice(
                "save the processor that you trained with into this folder, with "
                "processor.save_pretrained, and give Trainer all of it as processing_class"
            ),
        )
    else:
        yield Skipped("tokenizer checks", "no tokenizer in the folder")


def _generation(case: Case, model: Model) -> Effects:
    own = case.side_files.json(GENERATION_CONFIG)
    theirs = json_object(model.folder.files.get(GENERATION_CONFIG))
    if not theirs or (own is not None and theirs.keys() <= own.keys()):
        return
    has = f"has no {GENERATION_CONFIG}" if own is None else f"has another {GENERATION_CONFIG}"
    if own is None and _generates_by_its_config(case, model):
        own = generation_in_config(case, case.draft.config or {})
    if own is None:
        ours = case.model.generation
        changed = {
            field: value
            for field, value in case.blueprint.fields.items()
            if field.endswith("_token_id") and "." not in field
            if value is not None and value != case.reference_fields.get(field)
        }
        lost = [f for f, v in model.generation.items() if ours.get(f) != v and f not in changed]
        content = theirs | changed
    else:
        # The library's own settings are for the user to choose.
        usual = case.options.environment.generation_field_names()
        lost = [f for f in model.generation if f in theirs and f not in own and f not in usual]
        content = own | {field: theirs[field] for field in lost}
    # These name heads of MODEL's decoder, which a distilled model does not have.
    if case.blueprint.fields.get("decoder_layers") != case.reference_fields.get("decoder_layers"):
        lost = [field for field in lost if field != "alignment_heads"]
        content = {f: v for f, v in content.items() if f != "alignment_heads" or f in (own or {})}
    if not lost:
        return
    content.pop("_from_model_config", None)  # or the library would rebuild it from the config
    fix = lossless(
        f"take those settings from {model.name}",
        "it is the same kind of model, and the checkpoint's own settings are kept",
        f"if you changed the generation settings for training, those of {model.name} lack that",
    )
    fixed: Draft | None = case.draft.with_files({GENERATION_CONFIG: content})
    if own is None and (
        ran := from_its_run(case, "generation config", _of_generation_files, _file_of)
    ):
        fix, fixed = ran
    elif remedy := _for_other_tokens(case, model, {field: theirs.get(field) for field in lost}):
        fix, fixed = remedy, None
    yield NO_GENERATION.found(
        f"The folder {has}, so generate() lacks what {model.name} sets: {listing(lost, 6)}.",
        fix,
        fixed=fixed,
        fields=lost,
    )


def _file_of(folder: Folder) -> Changes:
    return {GENERATION_CONFIG: folder.files[GENERATION_CONFIG]}


def _generates_by_its_config(case: Case, model: Model) -> bool:
    """Whether it has the layout from before generation_config.json, and so never had that file."""
    config = case.draft.config or {}
    release = release_of(config.get("transformers_version"))
    inherited = generation_in_config(case, model.config)
    return () < release < _FIRST_WITH_THE_FILE or any(
        value != inherited.get(field) and not _OF_ANY_CONFIG.fullmatch(field)
        for field, value in generation_in_config(case, config).items()
    )


def _of_generation_files(saved: Model, model: Model) -> Found:
    if saved.json(GENERATION_CONFIG):
        yield from of_generation(saved, model)


def _for_other_tokens(case: Case, model: Model, settings: Config) -> Fix | None:
    """Advice, if an id in MODEL's settings means another token here, or none."""
    of_tokens = [value for field, value in settings.items() if re.search("token|_ids?$", field)]
    ids = {int(number) for number in re.findall(r"(?<=[ \[])\d+", json.dumps(of_tokens))}
    rows = max(case.blueprint.vocabulary_fields.values(), default=None)
    other = {number for number in ids if rows is not None and number >= rows}
    if case.side_files.tokenizer and case.side_files.model_tokenizer:
        other |= ids & ids_of(case.model, model).changed.keys()
    if not other:
        return None
    return advice(
        f"save the generation config that you trained with; that of {model.name} has the id "
        f"{min(other)}, which is not the same token here"
    )
