"""From a location to a lazy Checkpoint, recognised by what is there."""

from __future__ import annotations

import os

from ckptdiff.checkpoint import Checkpoint
from ckptdiff.errors import NotACheckpoint
from ckptdiff.loaders.adapters import split_off_base
from ckptdiff.loaders.single_file import open_file
from ckptdiff.names import listing
from ckptdiff.plugins import modules_in_order
from ckptdiff.storage import Folder, Location, locate


def open_checkpoint(where: str | os.PathLike[str] | Location) -> Checkpoint:
    location = where if isinstance(where, Location) else locate(where)
    if location.file is not None:
        return split_off_base(open_file(location.text, location.folder, location.file))
    checkpoint = open_folder(location.folder)
    if checkpoint is None:
        names = [*location.folder.files, *(f"{name}/" for name in location.folder.folders)]
        holds = f"it holds {listing(names, 5)}" if names else "it is empty"
        raise NotACheckpoint(f"{location.text} has no model weights; {holds}")
    if checkpoint.folder is location.folder and location.folder.published:
        checkpoint.location = location.text  # offline, the folder is somewhere in the cache
    checkpoint.given = location.folder
    return checkpoint


def open_folder(folder: Folder) -> Checkpoint | None:
    for layout in modules_in_order("ckptdiff.loaders.layouts"):
        checkpoint: Checkpoint | None = layout.open_folder(folder)
        if checkpoint is not None:
            return split_off_base(checkpoint)
    return None
