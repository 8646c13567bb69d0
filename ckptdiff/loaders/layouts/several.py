"""A folder that has no weights of its own, and models in its subfolders."""

from __future__ import annotations

from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.files import Folder
from ckptdiff.loaders.layouts.loose_files import weight_files
from ckptdiff.loaders.members import (
    PIPELINE_INDEX,
    has_diffusers_model,
    is_sentence_model,
    members_of,
    modules,
)
from ckptdiff.loaders.runs import numbered_folders
from ckptdiff.loaders.single_file import ready
from ckptdiff.loaders.training_files import folder_checkpoint, format_of, writer_of


def open_folder(folder: Folder) -> Checkpoint | None:
    # Published pipelines keep whole copies in single files beside their components.
    if PIPELINE_INDEX not in folder.files and (
        weight_files(folder) or (numbered_folders(folder) and not is_sentence_model(folder))
    ):
        return None
    if not (members := members_of(folder)):
        return None
    if PIPELINE_INDEX in folder.files or has_diffusers_model(members):
        format = formats.PIPELINE
    elif is_sentence_model(folder):
        routes = [module.kind for module in modules(folder) or ()][:1] in (["Router"], ["Asym"])
        if not (routes or any(name.startswith("0_") for name in members)):
            return None  # its first module is the folder itself, and has lost its weights
        format = formats.PRETRAINED
    elif writer_of(folder) == "accelerate":  # a save hook gave each model a folder
        format = formats.ACCELERATE
    else:
        return None
    checkpoint = folder_checkpoint(folder, format_of(folder, format), {"model": ready(Part())})
    checkpoint.config, checkpoint.only_members = None, True
    return checkpoint
