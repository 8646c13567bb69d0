"""A GGUF's tokenizer, in the terms of the files that it was made from."""

from __future__ import annotations

import re

from ckptdiff.convert.converter import Example
from ckptdiff.convert.gguf.metadata import Metadata
from ckptdiff.core.config_edits import as_ids
from ckptdiff.loaders.tokenizer import Vocabulary

FILLER = re.compile(r"\[PAD\d+\]")  # the converter's name for a row without a token
_NOT_TEXT = (3, 5)  # the types of control tokens and of unused ones
# What llama.cpp assumes of a SentencePiece tokenizer, where the file is silent.
_SENTENCEPIECE = {"bos_token_id": 1, "eos_token_id": 2}


def vocabulary_of(metadata: Metadata, like: Example | None) -> tuple[Vocabulary, list[str]]:
    """Also the settings to excuse: llama.cpp's defaults, and what the example's config says."""
    prefix, listed = "tokenizer.ggml.", metadata.tokens
    stated = dict(_SENTENCEPIECE if metadata.get(f"{prefix}model") == "llama" else {})
    given = {key.removeprefix(prefix): value for key, value in metadata.items()}
    given = stated | given
    tokens = {n: token for n, token in enumerate(listed) if not FILLER.fullmatch(token)}
    config, theirs = (like.config, like.vocabulary) if like else ({}, None)
    rows = max(len(listed), *as_ids(config.get("vocab_size")), 0)
    # The converter has no place for XLM-R's mask token, which only pre-training uses.
    unused = (
        theirs.special.get("mask_token") if theirs and metadata.architecture == "bert" else None
    )
    for number, token in (theirs.tokens_from(0) if theirs else {}).items():
        # A token that has no row in the model cannot be exported.
        is_lost = number >= rows or (token == unused and number not in tokens)
        if is_lost or _plain(tokens.get(number)) == _plain(token):
            tokens[number] = token
    ids = {key.removesuffix("_id"): n for key, n in given.items() if key.endswith("_token_id")}
    kinds, merges = map(given.get, ("token_type", "merges"))
    adds_start, is_assumed = metadata.adds_start, "add_bos_token" not in given
    # For some architectures the converter sets it on purpose.
    if adds_start and (not metadata.is_known or (is_assumed and _template_starts(theirs))):
        adds_start = None
    numbered = enumerate(kinds if isinstance(kinds, list) else ())
    vocabulary = Vocabulary(
        {token: number for number, token in tokens.items()},
        complete=bool(tokens),
        special={role: tokens.get(n, f"id {n}") for role, n in ids.items() if type(n) is int},
        added=frozenset(tokens[n] for n, kind in numbered if kind in _NOT_TEXT and n in tokens),
        merges=merges if isinstance(merges, list) else None,
        adds_start=adds_start,
        adds_end=metadata.adds_end,
        template=metadata.get("tokenizer.chat_template"),
        stops=metadata.stops,
    )
    excused = [role for role, n in ids.items() if n in as_ids(config.get(f"{role}_id"))]
    return vocabulary, [*excused, *(["add_bos_token"] if is_assumed else [])]


def _template_starts(vocabulary: Vocabulary | None) -> bool:
    """Whether its chats begin with the start token. llama.cpp then adds no second one."""
    if not (vocabulary and isinstance(template := vocabulary.template, str)):
        return False
    return "bos_token" in template or vocabulary.special.get("bos_token", "bos_token") in template


def _plain(token: str | None) -> str | None:
    """The converter spells the spaces of added tokens out, and rewrites WordPiece's marks."""
    return token and token.removeprefix("##").translate({0x2581: " ", 0x120: " "}).strip()
