"""Turns text into token ids with the model's own tokenizer, which runs in the worker."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from pathlib import Path

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder
from ckptdiff.judges import TransformersJudge, Unavailable
from ckptdiff.loaders.harmless import harmless_copies


class Encoder:
    def __init__(self, folder: Folder, model: TransformersJudge) -> None:
        self._origin, self._model = folder.path, model
        self._copy = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, self._copy, ignore_errors=True)
        for name, content in harmless_copies(folder).items():
            Path(self._copy, name).write_bytes(content)

    def __call__(self, texts: list[str], targets: bool) -> list[list[int]]:
        try:
            return self._model.encode(self._copy, texts, targets)
        except Unavailable as reason:
            message = f"the tokenizer in {self._origin} does not load: {reason}"
            raise CkptdiffError(message) from reason
