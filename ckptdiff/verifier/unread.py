"""What a verdict does not cover: a file, a folder or a part is either read or listed here."""

from __future__ import annotations

from ckptdiff.core.checkpoint import is_optimizer
from ckptdiff.core.errors import DamagedFile
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import count, listing
from ckptdiff.diagnosis import Case
from ckptdiff.loaders.runs import is_numbered, numbered_folders
from ckptdiff.loaders.single_file import WEIGHT_ENDINGS
from ckptdiff.loaders.training_files import STATE_FILE

_PROSE = (".md", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".pdf", ".html", ".log")
_MOST_NAMES = 12


def list_unread(case: Case) -> None:
    checkpoint = case.checkpoint
    checked = (case.part_name, "optimizer" if case.part_name == "model" else None)
    others = [name for name in checkpoint.parts if name not in checked]
    if unscanned := [name for name in others if name not in case.known.scanned_parts]:
        case.skip(f"the values of {listing(unscanned, _MOST_NAMES)}", "choose a part with --part")
    if scanned := [n for n in others if n in case.known.scanned_parts and not is_optimizer(n)]:
        case.skip(f"the names and shapes of {listing(scanned)}", "choose a part with --part")
    if not (checkpoint.owns_folder or checkpoint.picked):
        return
    folder = checkpoint.folder
    if (inner := numbered_folders(folder)) and not case.options.traced:
        case.skip(
            f"the {count(len(inner), 'checkpoint')} inside it", "ckptdiff timeline checks them"
        )
    parts = [*checkpoint.opened_parts, *case.known.compared_copies]
    weights = {file.source for part in parts for file in part.files}
    unread = [
        name
        for name, source in folder.files.items()
        if not (_is_incidental(name) or _was_read(source, weights))
    ]
    unread += [
        f"{name}/"
        for name, child in folder.folders.items()
        if not any(path.partition("/")[0] == name for path in checkpoint.members)
        if not (_is_incidental(name) or is_numbered(child) or _was_entered(child, weights))
    ]
    if unread:
        case.skip(listing(unread, _MOST_NAMES), "not read")


def _is_incidental(name: str) -> bool:
    return name.startswith((".", "LICENSE", "__")) or name.lower().endswith(_PROSE)


def _was_read(source: Source, weights: set[Source]) -> bool:
    # Any pickle is opened for the calls that it makes, which says nothing of its tensors.
    holds_weights = source.name.endswith(WEIGHT_ENDINGS) and not STATE_FILE.fullmatch(source.name)
    return source in weights or (source.was_read and not holds_weights)


def _was_entered(folder: Folder, weights: set[Source]) -> bool:
    try:
        return any(_was_read(source, weights) for source in folder.files.values())
    except DamagedFile:  # it cannot be listed
        return False
