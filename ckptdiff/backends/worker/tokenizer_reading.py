"""Loads a tokenizer as AutoTokenizer does, and notes what it does."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from ckptdiff.backends.answers import Unavailable
from ckptdiff.backends.readings import (
    SAMPLE_TEXTS,
    Encoding,
    Refused,
    TokenizerReading,
    text_around,
)
from ckptdiff.backends.worker import templates
from ckptdiff.backends.worker.tokenize import error_on_every_text, loaded
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import one_line

_OPTIONS = ("padding_side", "truncation_side", "model_max_length")
_NO_LIMIT = 1 << 40
_TRIED_TOKENS = 128  # at each end of the added ones; some tokenizers reserve thousands


def read(folder: str, config: Config | None, renders: bool) -> TokenizerReading:
    tokenizer = loaded(folder, json.dumps(config))
    try:
        encoding = _encoding(
            lambda text, special: tokenizer(text, add_special_tokens=special)["input_ids"],
            tokenizer.convert_ids_to_tokens,
        )
        # Releases differ in whether they tidy the spaces before punctuation by default.
        decoded = [
            tokenizer.decode(s, clean_up_tokenization_spaces=False) for s in encoding.samples
        ]
    except Exception as error:
        if said := error_on_every_text(tokenizer):
            raise Refused(said.rstrip(".")) from error
        # Some take no plain text, or only words that they know.
        raise Unavailable(f"the tokenizer does not take sample texts: {one_line(error)}") from error
    ids, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    roles = {r: t for r, t in tokenizer.special_tokens_map.items() if isinstance(t, str)}
    special = {*tokenizer.all_special_tokens, *(t.content for t in added.values() if t.special)}
    tokens = {token.content: number for number, token in added.items()}
    marks = templates.Marks(tokens, special, roles)
    options = {name: getattr(tokenizer, name) for name in _OPTIONS}
    return TokenizerReading(
        type(tokenizer).__name__,
        max(ids.values(), default=-1) + 1,
        hashlib.sha256(json.dumps(sorted(ids.items())).encode()).hexdigest(),
        tokens,
        roles,
        sorted(special),
        {n: v for n, v in options.items() if not isinstance(v, (int, float)) or v < _NO_LIMIT},
        encoding,
        decoded,
        *_as_saved(Path(folder, "tokenizer.json")),
        {
            name: templates.rendered(tokenizer, text, marks)
            if renders and name == "default"
            else templates.parsed(text, marks)
            for name, text in _templates(tokenizer, Path(folder)).items()
        },
        _beside_added(tokenizer, list(tokens)),
        _marks_segments(tokenizer),
    )


def _beside_added(
    tokenizer: transformers.PreTrainedTokenizerBase, added: list[str]
) -> dict[str, list[int]]:
    tried = dict.fromkeys([*added[:_TRIED_TOKENS], *added[-_TRIED_TOKENS:]])
    try:
        return {t: tokenizer(text_around(t), add_special_tokens=False)["input_ids"] for t in tried}
    except Exception:  # it takes only words that it knows
        return {}


def _marks_segments(tokenizer: transformers.PreTrainedTokenizerBase) -> bool:
    try:
        return any(tokenizer(*SAMPLE_TEXTS[:2]).get("token_type_ids", ()))
    except Exception:  # it takes no pairs
        return False


def vocabulary(folder: str, config: Config | None) -> dict[str, int]:
    return dict(loaded(folder, json.dumps(config)).get_vocab())


def as_saved(folder: str) -> Encoding | None:
    return _as_saved(Path(folder, "tokenizer.json"))[0]


def _encoding(encode: Callable[[str, bool], list[int]], token_of: Callable[[int], Any]) -> Encoding:
    samples = [encode(text, False) for text in SAMPLE_TEXTS]
    bare, whole = samples[0], encode(SAMPLE_TEXTS[0], True)
    start = next(n for n in range(len(whole) + 1) if whole[n : n + len(bare)] == bare)
    before, after = whole[:start], whole[start + len(bare) :]
    return Encoding([str(token_of(n)) for n in before], [str(token_of(n)) for n in after], samples)


def _as_saved(path: Path) -> tuple[Encoding | None, str | None]:
    if not path.exists():
        return None, None
    try:
        core = tokenizers.Tokenizer.from_file(str(path))
    except BaseException as error:
        return None, one_line(error, 200)
    core.no_padding()
    core.no_truncation()
    try:
        return _encoding(
            lambda text, special: core.encode(text, add_special_tokens=special).ids,
            core.id_to_token,
        ), None
    except Exception:  # it has no token for the unknown
        return None, None


def _templates(tokenizer: transformers.PreTrainedTokenizerBase, folder: Path) -> Config:
    """Processors once kept theirs in a file of its own."""
    stated = tokenizer.chat_template
    if not stated and (older := folder / "chat_template.json").exists():
        stated = json.loads(older.read_bytes()).get("chat_template")
    return stated if isinstance(stated, dict) else {"default": stated} if stated else {}
