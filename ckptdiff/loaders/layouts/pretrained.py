"""save_pretrained folders, and the Trainer and Accelerate folders built around the same files."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.files import Folder
from ckptdiff.core.names import natural_sorted
from ckptdiff.loaders.layouts.adapter import holds_adapter
from ckptdiff.loaders.side_files import CONFIG, json_object
from ckptdiff.loaders.training_files import folder_checkpoint, format_of, writer_of
from ckptdiff.loaders.weight_sets import FSDP_WEIGHTS, read_weight_set, weight_sets

_FURTHER_MODEL = re.compile(r"model_(\d+)\.safetensors|pytorch_model_(\d+)\.bin")


def open_folder(folder: Folder) -> Checkpoint | None:
    sets = weight_sets(folder, json_object(folder.files.get(CONFIG)))
    writer = writer_of(folder)
    # Beside an adapter, it is only the copy that a resume reads.
    if not sets and FSDP_WEIGHTS in folder.files and not holds_adapter(folder):
        sets = [FSDP_WEIGHTS]
    if not sets:
        return None
    openers: dict[str, Callable[[], Part]] = {"model": partial(read_weight_set, folder, sets[0])}
    if writer == "accelerate":
        for name in natural_sorted(folder.files):
            if match := _FURTHER_MODEL.fullmatch(name):
                opener = partial(read_weight_set, folder, name)
                openers.setdefault(f"model_{match[1] or match[2]}", opener)
    return folder_checkpoint(folder, format_of(folder, formats.PRETRAINED), openers)
