"""A case's small files, as the fixes so far would leave them."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptdiff.core.files import Source
from ckptdiff.loaders.side_files import json_object
from ckptdiff.loaders.tokenizer import Vocabulary, read_vocabulary

if TYPE_CHECKING:
    from ckptdiff.diagnosis.case import Case


class SideFiles:
    def __init__(self, case: Case) -> None:
        self._case = case
        checkpoint = case.checkpoint
        # A lone file may sit among unrelated ones; a model config beside it shows otherwise.
        self.present = checkpoint.owns_folder or checkpoint.config is not None or case.is_adapter

    def json(self, name: str) -> dict[str, Any] | None:
        on_disk = self._case.checkpoint.folder.files.get(name) if self.present else None
        content = self._case.draft.side_files.get(name, on_disk)
        return (json_object(content) or None) if isinstance(content, Source) else content

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return read_vocabulary(self._case.checkpoint.folder) if self.present else None
