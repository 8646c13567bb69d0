"""A run folder stands for its newest complete checkpoint."""

from __future__ import annotations

from ckptdiff import loaders
from ckptdiff.checkpoint import Checkpoint
from ckptdiff.errors import DamagedFile, NotACheckpoint
from ckptdiff.loaders.runs import numbered_folders, unfinished
from ckptdiff.names import count
from ckptdiff.storage import Folder

ORDER = 60


def open_folder(folder: Folder) -> Checkpoint | None:
    children = numbered_folders(folder)
    passed_over: list[str] = []
    newest, refusal = None, None
    for child in reversed(children):
        try:
            checkpoint = loaders.open_folder(child)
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
