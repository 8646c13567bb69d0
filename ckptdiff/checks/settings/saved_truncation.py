from __future__ import annotations

from ckptdiff.diagnosis import Case, Effects, Rule, lossless
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.loaders.side_files import TOKENIZER, TOKENIZER_CONFIG

TRUNCATES = Rule(
    "tokenizer-truncates",
    "warning",
    "The tokenizer of a generating model was saved with truncation switched on.",
    "tokenizer.json keeps the `max_length` of the last call before the save, such as one that "
    "prepared training or calibration data. A plain call in transformers resets it, so without a "
    "processor this is a note. Programs that read the file themselves cut every prompt.",
    "repair switches it off.",
)

_FOLLOW = ("max_length", "stride", "truncation_strategy")


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    files = case.side_files
    if not (files.has_sound_tokenizer_files and case.has_model and case.blueprint.generates):
        return
    whole = files.json(TOKENIZER) or {}
    truncation = whole["truncation"] if isinstance(whole.get("truncation"), dict) else {}
    length = truncation.get("max_length")
    if type(length) is not int or case.blueprint.fields.get("is_encoder_decoder"):
        return
    message = f"{TOKENIZER} was saved with truncation at {length:,} tokens. "
    if not case.model.has_processor:
        effect = "transformers resets that, but servers that read the file may cut prompts there."
        yield TRUNCATES.found(message + effect, severity="note")
        return
    changes = {TOKENIZER: whole | {"truncation": None, "padding": None}}
    settings = {f: v for f, v in (files.json(TOKENIZER_CONFIG) or {}).items() if f not in _FOLLOW}
    # transformers takes these from the state that is removed, where the settings are silent.
    padding = whole["padding"] if isinstance(whole.get("padding"), dict) else {}
    implied = {
        "truncation_side": str(truncation.get("direction", "")).lower(),
        "padding_side": str(padding.get("direction", "")).lower(),
        "pad_token": padding.get("pad_token"),
    }
    changes[TOKENIZER_CONFIG] = {f: value for f, value in implied.items() if value} | settings
    yield TRUNCATES.found(
        f"{message}Servers then cut the tokens of a large image, and fail on their count.",
        lossless(
            "switch truncation and padding off",
            "it is the state of one call, and no part of the model",
        ),
        fixed=case.draft.with_files(changes),
    )
