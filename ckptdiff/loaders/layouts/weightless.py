"""A folder with training state and no weights: a checkpoint, but a damaged one."""

from __future__ import annotations

from ckptdiff.checkpoint import Checkpoint, Damage, Part
from ckptdiff.loaders.single_file import ready
from ckptdiff.loaders.training_files import folder_checkpoint, writer_of
from ckptdiff.loaders.weight_sets import SAFE_WEIGHTS
from ckptdiff.storage import Folder

ORDER = 90


def open_folder(folder: Folder) -> Checkpoint | None:
    by_hand = "optimizer.pt" in folder.files or "scheduler.pt" in folder.files
    writer = writer_of(folder) or ("torch" if by_hand else None)
    if writer is None:
        return None
    message = f"the folder has training state but no {SAFE_WEIGHTS} or other weights"
    model = Part(damage=[Damage("missing", SAFE_WEIGHTS, message)])
    return folder_checkpoint(folder, writer, {"model": ready(model)})
