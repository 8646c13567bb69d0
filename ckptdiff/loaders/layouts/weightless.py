"""A folder with training state and no weights: a checkpoint, but a damaged one."""

from __future__ import annotations

from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Damage, Part
from ckptdiff.core.files import Folder
from ckptdiff.loaders.single_file import ready
from ckptdiff.loaders.training_files import folder_checkpoint, format_of, writer_of
from ckptdiff.loaders.weight_sets import SAFE_WEIGHTS


def open_folder(folder: Folder) -> Checkpoint | None:
    by_hand = "optimizer.pt" in folder.files or "scheduler.pt" in folder.files
    if not (by_hand or writer_of(folder)):
        return None
    message = f"the folder has training state but no {SAFE_WEIGHTS} or other weights"
    model = Part(damage=[Damage("missing", SAFE_WEIGHTS, message)])
    return folder_checkpoint(folder, format_of(folder, formats.TORCH), {"model": ready(model)})
