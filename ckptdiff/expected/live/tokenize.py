"""The model's real tokenizer, built from installed code alone."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from ckptdiff.checkpoint import Config
from ckptdiff.errors import CkptdiffError, one_line
from ckptdiff.expected.live.build import make_config
from ckptdiff.expected.live.session import quiet_and_offline
from ckptdiff.loaders.side_files import CONFIG, MODEL_FILE, json_object
from ckptdiff.storage import Folder

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")


def encoder(folder: Folder, config: Config) -> Callable[[list[str], bool], list[list[int]]]:
    """A function from texts, and whether they are a decoder's targets, to their token ids."""
    with tempfile.TemporaryDirectory() as copy:
        for name, source in folder.files.items():
            if name in _SETTINGS:
                Path(copy, name).write_text(json.dumps(_harmless(json_object(source))))
            elif MODEL_FILE.fullmatch(name) and not name.endswith(CONFIG):
                Path(copy, name).write_bytes(source.read())
        try:
            with quiet_and_offline():
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    copy, config=make_config(config), trust_remote_code=False, local_files_only=True
                )
        except Exception as error:
            message = f"the tokenizer in {folder.path} does not load: {one_line(error, 200)}"
            raise CkptdiffError(message) from error

    def encode(texts: list[str], targets: bool) -> list[list[int]]:
        given = {"text_target" if targets else "text": texts}
        return list(tokenizer(**given, verbose=False)["input_ids"])

    return encode


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    """They become the tokenizer's arguments, and so could name code or files elsewhere."""

    def names_a_file(value: Any) -> bool:
        if isinstance(value, (dict, list)):
            return any(map(names_a_file, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str) and os.path.exists(value) and not os.path.isdir(value)

    return {
        key: value
        for key, value in settings.items()
        if not (key.endswith(("auto_map", "_file", "_files", "_path")) or names_a_file(value))
    }
