"""Small files that MODEL has, and that a fine-tune's folder lacks."""

from __future__ import annotations

from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.restoring import restored_tokenizer
from ckptdiff.loaders.side_files import GENERATION_CONFIG, TOKENIZER_FILE, json_object

NO_TOKENIZER = Rule(
    "tokenizer-missing",
    "warning",
    "MODEL has a tokenizer, and the folder has none.",
    "Trainer saves only the tokenizer that it was given. AutoTokenizer then fails on the folder, "
    "or builds an empty one that turns every text into nothing.",
    "repair copies MODEL's if the vocabulary has the same size and generation the same end tokens.",
)
NO_GENERATION = Rule(
    "generation-config-missing",
    "warning",
    "The folder has lost generation settings that MODEL has, or that Whisper needs.",
    "The file is absent, or lacks what is particular to the model, such as Whisper's languages. "
    "generate() then falls back to its defaults, or refuses arguments that used to work. "
    "It is an error if a decoder is left without its start token.",
    "repair takes them from MODEL, and keeps the checkpoint's own token ids.",
)

_TIMESTAMPS = "no_timestamps_token_id"


def check(case: Case) -> Effects:
    checkpoint, model = case.checkpoint, case.side_files.of_model
    if checkpoint.owns_folder and case.has_model and case.blueprint.generates:
        yield from _start_token(case)
        yield from () if model else _languages(case)
    if not (model and checkpoint.owns_folder and checkpoint.config) or case.is_adapter:
        return
    if not case.reference_fields or case.part_name != "model":
        return
    damaged = any(map(TOKENIZER_FILE.match, case.known.faulty_files))
    if model.has_tokenizer and not (case.side_files.vocabulary or damaged):
        yield from _tokenizer(case, model.name)
    if case.blueprint.generates and GENERATION_CONFIG not in case.known.faulty_files:
        yield from _generation(case)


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
            mended=case.draft.with_files(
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


def _tokenizer(case: Case, name: str) -> Effects:
    if not case.side_files.reading.has_tokenizer:
        fix, mended = restored_tokenizer(case, "the vocabulary and the end tokens are the same")
        message = f"{name} has a tokenizer, and this folder has none: AutoTokenizer fails on it, "
        yield NO_TOKENIZER.found(f"{message}or builds an empty one.", fix, mended=mended)


def _generation(case: Case) -> Effects:
    model, own = case.side_files.of_model, case.side_files.json(GENERATION_CONFIG)
    assert model
    theirs = json_object(model.folder.files.get(GENERATION_CONFIG))
    if not theirs or (own is not None and theirs.keys() <= own.keys()):
        return
    ours, fields = case.side_files.reading.generation, case.blueprint.fields
    if own is None:
        changed = {
            field: value
            for field, value in fields.items()
            if field.endswith("_token_id") and "." not in field
            if value is not None and value != case.reference_fields.get(field)
        }
        lost = [f for f, v in model.generation.items() if ours.get(f) != v and f not in changed]
        content, has = theirs | changed, f"has no {GENERATION_CONFIG}"
    else:
        # The library's own settings are for the user to choose.
        usual = case.options.environment.ask("fields.usual_in_generation")
        lost = [f for f in model.generation if f in theirs and f not in own and f not in usual]
        content, has = (
            own | {field: theirs[field] for field in lost},
            f"has another {GENERATION_CONFIG}",
        )
    if lost:
        content.pop("_from_model_config", None)  # or the library would rebuild it from the config
        yield NO_GENERATION.found(
            f"The folder {has}, so generate() lacks what {model.name} sets: {listing(lost, 6)}.",
            lossless(
                f"take those settings from {model.name}",
                "it is the same kind of model, and its own token ids are kept",
            ),
            mended=case.draft.with_files({GENERATION_CONFIG: content}),
            fields=lost,
        )
