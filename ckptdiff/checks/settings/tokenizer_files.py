from __future__ import annotations

import json
import re

from ckptdiff.core.files import Source
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.damage import report
from ckptdiff.diagnosis.needs import OWN_FOLDER, needs
from ckptdiff.diagnosis.shared_rules import TOKENIZER_INVALID
from ckptdiff.loaders.side_files import (
    CHAT_TEMPLATE,
    MAX_JSON_BYTES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    not_its_content,
)
from ckptdiff.storage.memory import MemoryFile

ENCODING = Rule(
    "text-encoding",
    "error",
    "A vocabulary, a list of merges or a chat template is not plain UTF-8.",
    "An editor saved it so. transformers refuses UTF-16, and takes a byte-order mark for part of "
    "the first token or of the prompt.",
    "repair saves it as plain UTF-8, if the file shows its encoding.",
)

_OLDER_TEXT = ("vocab.txt", "merges.txt")
_OLDER_BINARY = (".model", ".spm")
_MAY_BE = {"merges.txt": ("empty",), CHAT_TEMPLATE: ("empty", "web-page")}  # and still load
_ANY_VOCABULARY = re.compile(r"vocab|token(?!izer_config|s_map|s\.json)|tekken|bpe|\.(model|spm)")
_MOST_BYTE_TOKENS = 2000  # tokenizers of bytes or characters need no file


@needs(OWN_FOLDER)
def check(case: Case) -> Effects:
    files = case.checkpoint.folder.files
    for name, source in files.items():
        # Beside tokenizer.json, the older files are not read.
        older = TOKENIZER not in files and (name in _OLDER_TEXT or name.endswith(_OLDER_BINARY))
        if not (older or name == CHAT_TEMPLATE):
            continue
        damage = not_its_content(source)
        if damage and damage.form not in _MAY_BE.get(name, ()):
            yield report([damage], " The weights do not depend on it.")
        elif not name.endswith(_OLDER_BINARY) and source.size <= MAX_JSON_BYTES:
            yield from _encoding(case, source)
    if TOKENIZER not in files and not any(
        map(_ANY_VOCABULARY.search, (*files, *case.checkpoint.folder.broken_links))
    ):
        yield from _no_vocabulary(case)
    yield from _empty_end_token(case)


def _empty_end_token(case: Case) -> Effects:
    stated = {
        role: token.get("content") if isinstance(token, dict) else token
        for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS)
        for role, token in (case.side_files.json(name) or {}).items()
    }
    if stated.get("eos_token") == "":
        empty = [role for role in ("bos_token", "eos_token", "unk_token") if stated.get(role) == ""]
        yield TOKENIZER_INVALID.found(
            f"The tokenizer's settings have an empty text for {listing(empty)}. Training texts "
            "then get no true end token, so the model does not learn to stop; some releases fail "
            "to load it.",
            advice("take the tokenizer's files from a current copy of the base model"),
        )


def _encoding(case: Case, source: Source) -> Effects:
    raw, name = source.read(), source.name
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        message = f"{name} is not UTF-8 text (byte {error.start:,}), so the tokenizer fails."
        yield ENCODING.found(message, advice("copy the file again"), about_files=[name])
        return
    if encoding != "utf-8":
        saved = "with a byte-order mark" if encoding == "utf-8-sig" else f"as {encoding.upper()}"
        yield ENCODING.found(
            f"{name} was saved {saved}; transformers reads only plain UTF-8.",
            lossless("save it as plain UTF-8", "the file shows its encoding, and no text is lost"),
            fixed=case.draft.with_files({name: MemoryFile(name, text.encode())}),
            about_files=[name],
        )


def _no_vocabulary(case: Case) -> Effects:
    settings = case.side_files.json(TOKENIZER_CONFIG)
    size = (case.checkpoint.config or {}).get("vocab_size")
    if not settings or "auto_map" in settings:
        return
    fast = settings.get("backend") == "tokenizers" or "Fast" in str(settings.get("tokenizer_class"))
    if fast or (type(size) is int and size > _MOST_BYTE_TOKENS):
        yield TOKENIZER_INVALID.found(
            f"The folder has {TOKENIZER_CONFIG}, but no {TOKENIZER} or other vocabulary. The "
            "tokenizer fails to load, or loads empty.",
            advice("copy the tokenizer's other files from where it was saved"),
            about_files=[TOKENIZER],
        )
