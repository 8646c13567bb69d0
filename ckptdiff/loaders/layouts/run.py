"""A run folder stands for its newest complete checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import DamagedFile, NotACheckpoint
from ckptdiff.core.files import Folder
from ckptdiff.core.names import count
from ckptdiff.loaders.runs import numbered_folders, unfinished


def open_folder(
    folder: Folder, open_child: Callable[[Folder], Checkpoint | None]
) -> Checkpoint | None:
    if any(name.startswith("pytorch_lora_weights.") for name in folder.files):
        return None  # the run's final result
    children = numbered_folders(folder)
    passed_over: list[str] = []
    newest, refusal = None, None
    for child in reversed(children):
        try:
            checkpoint = open_child(child)
        except (NotACheckpoint, DamagedFile) as error:
            passed_over.append(f"passed over {child.name}: {error}")
            refusal = refusal or error
            continue
        problem = unfinished(checkpoint) if checkpoint else "it has no weights"
        if checkpoint and problem is None:
            checkpoint.notices += [
                f"{folder.path} is a run of {count(len(children), 'checkpoint')}; "
                f"took the newest complete one, {child.name}",
                *passed_over,
            ]
            return checkpoint
        passed_over.append(f"passed over {child.name}: {problem}")
        newest = newest or checkpoint
    if newest:
        newest.notices.append(
            f"{folder.path} has no complete checkpoint; took the newest, {newest.folder.name}"
        )
    elif refusal:
        raise refusal
    return newest
