"""A whole model's weights, beside the config of its text part alone."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs

SECTION = Rule(
    "config-of-one-part",
    "error",
    "The weights are a whole vision-language model's, and the config is its text part's.",
    "A trainer that loaded it for text alone saved the inner config. from_pretrained then places "
    "few names or none, and leaves the model random.",
    "repair takes MODEL's config, if its text section is of that type and every tensor fits it.",
)

_OF_BOTH = re.compile(r"(torch_)?dtype|(bos|eos|pad)_token_id|tie_word_embeddings")
_OF_VISION = ("vision_tower", "vision_model", "visual")


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    config = case.draft.config or {}
    if "vision_config" in config or not (case.missing and case.unexpected):
        return
    segments = {segment for name in case.unexpected for segment in name.split(".")[:2]}
    if "language_model" not in segments or segments.isdisjoint(_OF_VISION):
        return
    message = (
        f"The weights are those of a whole vision-language model, but the config is that of its "
        f"text part ({config.get('model_type')}). from_pretrained leaves the model random."
    )
    whole = case.reference.config if case.reference else {}
    text = whole.get("text_config")
    if isinstance(text, dict) and text.get("model_type") == config.get("model_type"):
        own = {field: value for field, value in config.items() if field != "architectures"}
        # The loader takes these from the top, where MODEL's would overrule the trained ones.
        shared = {field: own[field] for field in own if _OF_BOTH.fullmatch(field)}
        outer = {field: whole[field] for field in whole if not _OF_BOTH.fullmatch(field)}
        fixed = replace(case.draft, config=outer | shared | {"text_config": own})
        if case.fits(fixed):
            fix = lossless(
                "put it back inside the --against model's config",
                "every tensor then fits",
                "if training changed the vision part's settings, the --against model's config "
                "lacks that change",
            )
            yield SECTION.found(message, fix, fixed=fixed)
            return
    yield SECTION.found(
        message,
        advice("repair with --against its base, which has the whole config"),
        settles=[*case.missing, *case.unexpected],
        blocks_repair=True,
    )
