"""A tokenizer's and a processor's files, fit to be handed to transformers."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.files import Folder
from ckptdiff.loaders.side_files import (
    CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
    json_object,
    model_files,
)

_SETTINGS = (
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    "preprocessor_config.json",
    "processor_config.json",
)


def has_tokenizer(folder: Folder) -> bool:
    return any(
        re.search(r"^tokenizer\.json|^vocab\.|\.(model|spm)$", name) for name in folder.files
    )


def chat_template(folder: Folder) -> object:
    own = folder.files.get("chat_template.jinja")
    settings = json_object(folder.files.get(TOKENIZER_CONFIG))
    return own.read().decode(errors="replace") if own else settings.get("chat_template")


def harmless_copies(folder: Folder) -> dict[str, bytes]:
    copies = {}
    for name, source in model_files(folder).items():
        if name in _SETTINGS:
            copies[name] = json.dumps(_harmless(json_object(source))).encode()
        elif not name.endswith(CONFIG):
            copies[name] = source.read()
    return copies


def write_copies(copies: Mapping[str, bytes], folder: str | Path) -> None:
    for name, content in copies.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes(content)


def _harmless(settings: Config) -> Config:
    """They become the tokenizer's arguments, and so could name code or files elsewhere."""

    def names_a_file(value: object) -> bool:
        if isinstance(value, (dict, list)):
            return any(map(names_a_file, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and os.path.exists(value) and not os.path.isdir(value)

    return {
        key: value
        for key, value in settings.items()
        if not (key.endswith(("auto_map", "_file", "_files", "_path")) or names_a_file(value))
    }
