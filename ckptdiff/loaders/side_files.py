"""The small JSON files beside the weights."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

from ckptdiff.containers import SNIFF_BYTES, placeholder
from ckptdiff.core.checkpoint import Config, Damage
from ckptdiff.core.errors import DamagedFile, DamageForm
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.libraries import kind_of
from ckptdiff.core.secrets import SMALL_FILE_BYTES, remember_secrets
from ckptdiff.storage.memory import ChangedFolder, MemoryFile

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
TRAINER_STATE = "trainer_state.json"
PROCESSOR_FILES = (
    "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
# What from_pretrained, a tokenizer or a processor reads, apart from weights.
MODEL_FILE = re.compile(
    r"(generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|normalizer"
    r"|vocab[\w-]*|\w+_vocab|\w*processor_config|chat_template|config|adapter_config)\.json"
    r"|(vocab|merges)\.txt|chat_template\.jinja|[\w.]+\.(model|spm|tiktoken)|bpe\.codes"
)
TOKENIZER_FILE = re.compile(
    rf"tokenizer|\w*vocab|merges|(added|special)_tokens|normalizer|bpe|chat_template\.jinja"
    rf"|{MORE_TEMPLATES}|.*\.(model|spm|tiktoken)$"
)

MAX_JSON_BYTES = 1 << 30
MAX_JSON_DEPTH = 64

Parsed = tuple[Config | None, Damage | None]
# Files to write anew (a JSON object), to take from elsewhere, or to leave out (None).
Changes = Mapping[str, Config | Source | None]

# Several checks read the same file, and a tokenizer's can be tens of megabytes.
_parsed: WeakKeyDictionary[Source, Parsed] = WeakKeyDictionary()
_LARGE_BYTES, _MOST_LARGE = 1 << 18, 3  # every checkpoint of a long run has such files


def read_json(source: Source | None) -> Parsed:
    """The file's object, and what would make transformers refuse it. Both may be present."""
    if source is None:
        return None, None
    if (parsed := _parsed.get(source)) is None:
        parsed = _parsed[source] = _parse(source)
        if source.size > _LARGE_BYTES:
            for old in [each for each in _parsed if each.size > _LARGE_BYTES][:-_MOST_LARGE]:
                _parsed.pop(old, None)
    return parsed


def not_its_content(source: Source) -> Damage | None:
    """What a failed download or copy leaves in the place of any file."""
    try:
        return placeholder(source, source.read(0, SNIFF_BYTES))
    except DamagedFile as error:
        return Damage.of(error)


def _parse(source: Source) -> Parsed:
    def invalid(problem: str, form: DamageForm | None = None) -> tuple[None, Damage]:
        return None, Damage("invalid-json", source.name, f"{source.name} {problem}", form=form)

    if source.size > MAX_JSON_BYTES:
        return invalid(f"is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    if damage := not_its_content(source):
        unparsed = damage.form in ("empty", "web-page", "never-written")
        return None, replace(damage, kind="invalid-json") if unparsed else damage
    try:
        raw = source.read()
    except DamagedFile as error:
        return None, Damage.of(error)
    if not raw.strip():
        return invalid("is empty", "empty")
    try:
        content = json.loads(raw)
    except json.JSONDecodeError as error:
        return invalid(
            f"is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        )
    except UnicodeDecodeError as error:
        return invalid(f"is not UTF-8 text (byte {error.start:,})")
    except (ValueError, RecursionError):
        return invalid("holds JSON too deep or numbers too long to read")
    if not isinstance(content, dict):
        return invalid("does not hold a JSON object")
    # A tokenizer's file is large, and nothing walks it in depth.
    if source.name != TOKENIZER and _too_deep(content):
        return invalid(f"is nested beyond the limit of {MAX_JSON_DEPTH} levels")
    if source.name != TOKENIZER and source.size <= SMALL_FILE_BYTES:
        remember_secrets(content)
    encoding = json.detect_encoding(raw)
    if encoding == "utf-8":
        return content, None
    saved = "with a byte-order mark" if encoding == "utf-8-sig" else f"as {encoding.upper()}"
    message = f"{source.name} was saved {saved}; transformers reads only plain UTF-8"
    return content, Damage("encoding", source.name, message)


def _too_deep(content: Any) -> bool:
    level = [content]
    for _ in range(MAX_JSON_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [
            child for child in chain.from_iterable(children) if isinstance(child, (dict, list))
        ]
    return bool(level)


def json_object(source: Source | None) -> Config:
    """For callers that leave damage to others: an absent or broken file is an empty object."""
    return read_json(source)[0] or {}


def is_model_config(content: Config | None) -> bool:
    return content is not None and (kind_of(content) is not None or "architectures" in content)


def json_bytes(content: Config) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def with_changes(folder: Folder, changes: Changes) -> Folder:
    sources = {
        name: MemoryFile(name, json_bytes(content)) if isinstance(content, dict) else content
        for name, content in changes.items()
    }
    return ChangedFolder(folder, sources) if changes else folder


def model_files(folder: Folder) -> dict[str, Source]:
    """By their paths in the folder."""
    files = {name: source for name, source in folder.files.items() if MODEL_FILE.fullmatch(name)}
    more = folder.folders[MORE_TEMPLATES].files if MORE_TEMPLATES in folder.folders else {}
    return files | {f"{MORE_TEMPLATES}/{name}": source for name, source in more.items()}


def tokenizer_files(folder: Folder) -> dict[str, Source]:
    return {name: s for name, s in model_files(folder).items() if TOKENIZER_FILE.match(name)}
