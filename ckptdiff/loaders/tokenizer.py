"""A tokenizer's ids, read from its files. Loading the real one would cost seconds."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.loaders.harmless import chat_template
from ckptdiff.loaders.side_files import (
    MAX_JSON_BYTES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    json_object,
)


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]
    # False if only added tokens are known, as beside a bare SentencePiece model.
    complete: bool
    # Such as {"eos_token": "</s>"}.
    special: dict[str, str]
    added: frozenset[str]
    # Each is None where the files do not say.
    merges: list[Any] | None = None  # of BPE: pairs, or both halves with a space between
    adds_start: bool | None = None  # whether a start token is put before every text
    adds_end: bool | None = None
    template: object = None
    stops: frozenset[int] | None = None  # where the format itself says what ends an answer

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    @property
    def size_before_additions(self) -> int:
        return max((n for token, n in self.ids.items() if token not in self.added), default=-1) + 1

    def tokens_from(self, first: int, stop: int | None = None) -> dict[int, str]:
        chosen = (
            (number, token)
            for token, number in self.ids.items()
            if number >= first and (stop is None or number < stop)
        )
        return dict(sorted(chosen))

    def id_of(self, role: str) -> int | None:
        return self.ids.get(self.special[role]) if role in self.special else None


def read_vocabulary(folder: Folder) -> Vocabulary | None:
    def side(name: str) -> Config:
        return json_object(folder.files.get(name))

    fast, settings = side(TOKENIZER), side(TOKENIZER_CONFIG)
    ids = _numbered(_as(dict, fast.get("model")).get("vocab")) or _numbered(side("vocab.json"))
    if not ids and (listed := folder.files.get("vocab.txt")):
        raw = listed.read(0, MAX_JSON_BYTES)
        lines = raw.decode(json.detect_encoding(raw), errors="replace").split("\n")
        ids = _numbered([[line.removesuffix("\r")] for line in lines])
        ids.pop("", None)
    complete = bool(ids)
    added = [(t.get("content"), t.get("id")) for t in _dicts(fast.get("added_tokens"))]
    added += [
        (_content(token), int(number))
        for number, token in _as(dict, settings.get("added_tokens_decoder")).items()
        if number.isdecimal() and len(number) <= 18
    ]
    additions = _numbered(side("added_tokens.json"))
    additions |= {token: n for token, n in added if isinstance(token, str) and type(n) is int}
    ids |= additions
    roles = {**side(SPECIAL_TOKENS), **settings}
    roles |= _as(dict, settings.get("extra_special_tokens"))
    special = {
        role: text
        for role, token in roles.items()
        if role.endswith("_token") and (text := _content(token))
    }
    if not ids:
        return None
    merges = _as(list, _as(dict, fast.get("model")).get("merges")) or None
    return Vocabulary(
        ids,
        complete,
        special,
        frozenset(additions),
        merges,
        adds_start=_adds(settings, "add_bos_token", fast, 0),
        adds_end=_adds(settings, "add_eos_token", fast, -1),
        template=chat_template(folder),
    )


def first_vocabulary(folders: Iterable[Folder]) -> Vocabulary | None:
    return next(filter(None, map(read_vocabulary, folders)), None)


def _adds(settings: Config, flag: str, fast: Config, place: int) -> bool | None:
    """None if the two files disagree: which of them counts depends on the tokenizer's class."""
    processor = fast.get("post_processor")
    steps = _dicts(_as(dict, processor).get("processors")) or _dicts([processor])
    outer = (pieces[place] for step in steps if (pieces := _dicts(step.get("single"))))
    adds = any("cls" in step for step in steps) or any("SpecialToken" in each for each in outer)
    answers = {adds} if fast else set()
    if flag in settings:
        answers.add(settings[flag] is True or (settings[flag] is None and place == 0))
    return answers.pop() if len(answers) == 1 else None


def _numbered(vocabulary: object) -> dict[str, int]:
    if isinstance(vocabulary, list):  # Unigram: [token, score] in the order of the ids
        return {str(e[0]): n for n, e in enumerate(vocabulary) if isinstance(e, list) and e}
    return {token: n for token, n in _as(dict, vocabulary).items() if type(n) is int}


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _dicts(value: object) -> list[Config]:
    return [item for item in _as(list, value) if isinstance(item, dict)]


def _as(kind: type, value: object) -> Any:
    return value if isinstance(value, kind) else kind()
