"""A PEFT adapter folder, from save_pretrained or from Trainer."""

from __future__ import annotations

from functools import partial

from ckptdiff.checkpoint import Checkpoint
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.loaders.training_files import folder_checkpoint, writer_of
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, read_weight_set
from ckptdiff.storage import Folder

ORDER = 40


def open_folder(folder: Folder) -> Checkpoint | None:
    name = next((name for name in ADAPTER_WEIGHTS if name in folder.files), None)
    if name is None and ADAPTER_CONFIG not in folder.files:
        return None
    opener = partial(read_weight_set, folder, name or ADAPTER_WEIGHTS[0])
    return folder_checkpoint(folder, writer_of(folder) or "peft", {"model": opener})
