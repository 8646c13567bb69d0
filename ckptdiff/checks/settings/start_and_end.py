"""The tokens that a tokenizer puts around every text."""

from __future__ import annotations

from itertools import pairwise

from ckptdiff.backends.readings import TokenizerReading
from ckptdiff.core.checkpoint import Config
from ckptdiff.diagnosis import Case, Draft, Effects, Rule, advice, lossless, undecided
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.rule import unless_trained_so
from ckptdiff.diagnosis.shared_rules import START_DOUBLED
from ckptdiff.diagnosis.tokens import quoted
from ckptdiff.loaders.side_files import TOKENIZER, TOKENIZER_CONFIG

APPENDS = Rule(
    "tokenizer-appends-eos",
    "error",
    "The tokenizer of a model that continues text ends every prompt with the end token.",
    "`add_eos_token` was switched on to prepare the training data, and saved. The model then takes "
    "each prompt for a finished text, and starts another. Embedding models do this on purpose, so "
    "it is a warning unless MODEL's tokenizer appends none and the save shows training to "
    "generate: an adapter for CAUSAL_LM, or the log of one of TRL's trainers.",
    "In that case repair switches it off. Otherwise save the tokenizer again without it.",
)
LOST = Rule(
    "start-token-lost",
    "warning",
    "The tokenizer no longer puts the start token, or the end token, around a text.",
    "MODEL's does, or its own `add_bos_token` is true and has no effect. Many models get much "
    "worse without it.",
    "None, as it may have been trained so. Otherwise copy MODEL's tokenizer.json.",
    may_be_trained_so=True,
)

_LOGGED_BY_TRL = ("mean_token_accuracy", "rewards/chosen", "completions/mean_length")


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    own, theirs = case.side_files.tokenizer, case.side_files.model_tokenizer
    if own is None:
        return
    name = case.reference.name if case.reference else ""
    ends = own.roles.get("eos_token") in own.encoding.after
    if ends and not (theirs and theirs.encoding.after) and _continues_text(case):
        yield from _appends(case, own, name if theirs else None)
    before, settings = own.encoding.before, case.side_files.json(TOKENIZER_CONFIG) or {}
    template = own.templates.get("default")
    if theirs and (lost := _lost(own, theirs)):
        yield LOST.found(
            f"Unlike the tokenizer of {name}, it does not put {lost} a text (add_bos_token, "
            "add_eos_token), so the model gets different input than that model was trained on."
            + (
                " The chat template writes the start token itself, so chats are not affected."
                if (template and template.start_tokens)
                else ""
            ),
            unless_trained_so(f"copy that one's {TOKENIZER}"),
        )
    elif settings.get("add_bos_token") is True and not before and "bos_token" in own.roles:
        yield LOST.found(
            f"{TOKENIZER_CONFIG} has add_bos_token true, but the tokenizer adds no start token: "
            f"this release of transformers goes by {TOKENIZER}.",
            advice("load the tokenizer, set its add_bos_token to True, and save it again"),
        )
    doubles = template and template.start_tokens and own.roles.get("bos_token") in before
    # Llama 3, Gemma and Mistral are published so, and their users know to add no special tokens.
    if doubles and theirs and not theirs.encoding.before:
        yield START_DOUBLED.found(
            f"The chat template writes {own.roles['bos_token']!r}, and unlike that of {name} the "
            "tokenizer now adds it too. A rendered chat that is then tokenized starts with two.",
            advice("tokenize rendered chats with add_special_tokens=False, or unset add_bos_token"),
        )


def _lost(own: TokenizerReading, theirs: TokenizerReading) -> str | None:
    if theirs.encoding.before and not own.encoding.before:
        return f"{quoted(theirs.encoding.before)} before"
    if theirs.encoding.after and not own.encoding.after:
        return f"{quoted(theirs.encoding.after)} after"
    return None


def _continues_text(case: Case) -> bool:
    if "modules.json" in case.checkpoint.folder.files:  # sentence-transformers pools at that token
        return False
    if case.is_adapter:
        return case.adapter.settings.get("task_type") == "CAUSAL_LM"
    if not case.has_model:
        return False
    blueprint = case.blueprint
    reads_text = blueprint.main_input == "input_ids"
    return blueprint.generates and reads_text and not blueprint.fields.get("is_encoder_decoder")


def _appends(case: Case, own: TokenizerReading, model: str | None) -> Effects:
    end = own.roles["eos_token"]
    unlike = f", unlike that of {model}" if model else ""
    message = f"The tokenizer appends {end!r} to every text (add_eos_token){unlike}."
    effect = "takes each prompt for a finished text, and starts another"
    remedy = (
        f"load the tokenizer with add_bos_token={bool(own.encoding.before)}, add_eos_token=False, "
        "and save it again"
    )
    if not (model and (evidence := _trained_to_generate(case))):
        possibilities = {
            "it is to make embeddings": "nothing needs to be done",
            "it is to generate": remedy,
        }
        yield APPENDS.found(
            f"{message} Unless it is to make embeddings, the model {effect}.",
            undecided(possibilities),
            severity="warning",
        )
        return
    fixed = _without_end(case, own, end)
    caveat = (
        "if you take embeddings at the end token, append it yourself" if case.is_adapter else None
    )
    fix = lossless("switch add_eos_token off", f"{evidence}, and {model} appends none", caveat)
    yield APPENDS.found(
        f"{message} The model {effect}.", fix if fixed else advice(remedy), fixed=fixed
    )


def _trained_to_generate(case: Case) -> str | None:
    """The class shows nothing: embedding models are saved under their base's."""
    if any(key in entry for entry in case.training.history for key in _LOGGED_BY_TRL):
        return "its log shows that it was trained to generate"
    return "its task_type is CAUSAL_LM, not FEATURE_EXTRACTION" if case.is_adapter else None


def _without_end(case: Case, own: TokenizerReading, end: str) -> Draft | None:
    def cut(step: object) -> object:
        if not isinstance(step, dict):
            return step
        if step.get("type") == "Sequence":
            return step | {"processors": list(map(cut, step["processors"]))}
        if step.get("type") != "TemplateProcessing":
            return step
        return step | {form: _pieces_without(step[form], end) for form in ("single", "pair")}

    files = {
        TOKENIZER_CONFIG: (case.side_files.json(TOKENIZER_CONFIG) or {}) | {"add_eos_token": False}
    }
    if own.as_saved and (whole := case.side_files.json(TOKENIZER)):
        files[TOKENIZER] = whole | {"post_processor": cut(whole.get("post_processor"))}
    after = case.model.with_files(files).tokenizer.encoding
    as_meant = (after.before, after.after) == (own.encoding.before, [])
    return case.draft.with_files(files) if as_meant else None


def _pieces_without(pieces: list[Config], end: str) -> list[Config]:
    """The end token may also be the start token, so only one that follows a text goes."""
    return pieces[:1] + [
        piece
        for before, piece in pairwise(pieces)
        if not ("Sequence" in before and piece.get("SpecialToken", {}).get("id") == end)
    ]
