"""The folder of a checkpoint that is in no folder."""

from __future__ import annotations

from ckptdiff.storage.base import Folder, Source


class NoFolder(Folder):
    path = ""

    @property
    def files(self) -> dict[str, Source]:
        return {}

    @property
    def folders(self) -> dict[str, Folder]:
        return {}
