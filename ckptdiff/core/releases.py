"""Settings that transformers 5 wrote, spelled so that 4.x reads them too. 5's spelling stays."""

from __future__ import annotations

import re

from ckptdiff.core.checkpoint import Config

_ROPE = "rope_parameters"
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
# Where a family has its own words for them. 4.x ignores a field that it does not know.
_OWN_WORDS = {
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gpt_neox_japanese": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "modernbert": {"rope_theta": "global_rope_theta", "local": "local_rope_theta"},
    "modernbert-decoder": {"rope_theta": "global_rope_theta", "local": "local_rope_theta"},
    "gemma3_text": {"local": "rope_local_base_freq"},
    "gemma3n_text": {"local": "rope_local_base_freq"},
}


def release_of(version: object) -> tuple[int, ...]:
    """(4, 57) for "4.57.1"; empty if it is no version."""
    return tuple(map(int, re.findall(r"\d{1,4}", str(version))[:2]))


def edits_for_v4(config: Config, prefix: str = "") -> Config:
    """By dotted names. A field that is already stated is left alone."""
    edits: Config = {}
    if isinstance(rope := config.get(_ROPE), dict):
        edits = _rope(rope, _OWN_WORDS.get(str(config.get("model_type")), {}))
    edits = {prefix + field: value for field, value in edits.items() if config.get(field) is None}
    # 5 ties T5's head in any case, and tells by this field whether it has one of its own.
    if config.get("scale_decoder_outputs") is False and config.get("tie_word_embeddings", True):
        edits[f"{prefix}tie_word_embeddings"] = False
    for name, section in config.items():
        if name != _ROPE and isinstance(section, dict):
            edits |= edits_for_v4(section, f"{prefix}{name}.")
    return edits


def _rope(rope: Config, words: dict[str, str]) -> Config:
    edits = {}
    if isinstance(local := rope.get("sliding_attention"), dict) and "local" in words:
        edits[words["local"]] = local.get("rope_theta")
    if isinstance(rope.get("full_attention"), dict):
        rope = rope["full_attention"]
    edits |= {words.get(field, field): rope.get(field) for field in _BESIDE_SCALING}
    scaling = {field: value for field, value in rope.items() if field not in _BESIDE_SCALING}
    if scaling.get("rope_type", "default") != "default" or scaling.keys() - {"rope_type", "type"}:
        edits["rope_scaling"] = scaling
    return {field: value for field, value in edits.items() if value is not None}


def tokenizer_configs(settings: Config, starts: bool, ends: bool) -> list[Config]:
    """Ever stronger ways to make either release read tokenizer.json as it was saved.

    `starts` and `ends` say whether that file puts a token before and after every text.
    """
    renamed = dict(settings)
    if isinstance(extra := renamed.get("extra_special_tokens"), list):
        older = renamed.get("additional_special_tokens") or []
        del renamed["extra_special_tokens"]
        renamed["additional_special_tokens"] = [*older, *(t for t in extra if t not in older)]
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if renamed.get("tokenizer_class") == "TokenizersBackend":
        renamed |= generic
    # Some classes of 4.x go by these two, and not by the file.
    stated = renamed | {"add_bos_token": starts, "add_eos_token": ends}
    return [each for each in (renamed, stated, renamed | generic) if each != settings]
