"""Turns text into token ids with the model's own tokenizer, which runs in the worker."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder
from ckptdiff.judges import TransformersJudge, Unavailable
from ckptdiff.loaders.side_files import CONFIG, MODEL_FILE, json_object

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")


class Encoder:
    def __init__(self, folder: Folder, model: TransformersJudge) -> None:
        self._origin, self._model = folder.path, model
        self._copy = tempfile.mkdtemp()
        self.close = weakref.finalize(self, shutil.rmtree, self._copy, ignore_errors=True)
        for name, source in folder.files.items():
            if name in _SETTINGS:
                Path(self._copy, name).write_text(json.dumps(_harmless(json_object(source))))
            elif MODEL_FILE.fullmatch(name) and not name.endswith(CONFIG):
                Path(self._copy, name).write_bytes(source.read())

    def __call__(self, texts: list[str], targets: bool) -> list[list[int]]:
        try:
            return self._model.encode(self._copy, texts, targets)
        except Unavailable as reason:
            message = f"the tokenizer in {self._origin} does not load: {reason}"
            raise CkptdiffError(message) from reason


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
