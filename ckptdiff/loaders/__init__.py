"""From a location to a lazy Checkpoint, recognised by what is there."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cache, partial

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import NotACheckpoint
from ckptdiff.core.files import Folder
from ckptdiff.core.names import listing
from ckptdiff.loaders import gguf, ollama
from ckptdiff.loaders.adapters import split_off_base
from ckptdiff.loaders.foreign import refuse_folder
from ckptdiff.loaders.layouts import (
    adapter,
    loose_files,
    partitioned,
    pretrained,
    run,
    several,
    weightless,
)
from ckptdiff.loaders.members import PIPELINE_INDEX, is_sentence_model, members_of
from ckptdiff.loaders.single_file import open_file
from ckptdiff.loaders.training_files import writer_of
from ckptdiff.storage import Location, locate

_Layout = Callable[[Folder], Checkpoint | None]


def exports_in(folder: Folder, whole_only: bool = False) -> list[str]:
    """The names of its files for another runtime; with `whole_only`, those of a whole model."""
    names = gguf.models_in(folder)
    return [name for name in names if not (whole_only and gguf.is_projector(name))]


def open_checkpoint(where: str | os.PathLike[str] | Location) -> Checkpoint:
    location = where if isinstance(where, Location) else locate(where)
    if led := ollama.leads_to_a_model(location):
        served = open_checkpoint(led[0])
        served.serving = led[1]
        served.notices.append(f"{location.text} stands for {led[0].text}")
        return served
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
    return _opened_by(_LAYOUTS, folder)


def open_own_model(folder: Folder, may_lack_weights: bool) -> Checkpoint | None:
    """Only if the folder is itself one save, and does not just have models in it or below it."""
    is_a_save = writer_of(folder) and may_lack_weights
    is_a_whole = is_a_save or PIPELINE_INDEX in folder.files or is_sentence_model(folder)
    wanted = {
        partitioned.open_folder: True,
        pretrained.open_folder: True,
        adapter.open_folder: is_a_save or adapter.holds_adapter(folder),
        several.open_folder: is_a_whole,
        weightless.open_folder: is_a_whole and not loose_files.weight_files(folder),
    }
    return _opened_by([layout for layout in wanted if wanted[layout]], folder)


def _opened_by(layouts: Iterable[_Layout], folder: Folder) -> Checkpoint | None:
    for recognise in layouts:
        if checkpoint := recognise(folder):
            several_models = checkpoint.only_members or is_sentence_model(folder)
            if several_models and checkpoint.folder is folder:  # and not a checkpoint of its run
                found = members_of(folder).items()
                checkpoint.members = {n: cache(partial(_open_member, each)) for n, each in found}
            return split_off_base(checkpoint)
    refuse_folder(folder)
    return None


def _open_member(folder: Folder) -> Checkpoint:
    for layout in (pretrained, adapter, loose_files):
        if checkpoint := layout.open_folder(folder):
            return split_off_base(checkpoint)
    return weightless.without_weights(folder)


# The first that knows the folder opens it.
_LAYOUTS: tuple[_Layout, ...] = (
    partitioned.open_folder,
    pretrained.open_folder,
    adapter.open_folder,
    several.open_folder,
    partial(run.open_folder, open_child=open_folder),
    loose_files.open_folder,
    gguf.open_folder,
    weightless.open_folder,
)
