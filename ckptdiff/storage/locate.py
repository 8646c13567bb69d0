"""From what the user typed to a folder, and perhaps one file in it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.storage.local import LocalFile, LocalFolder

_HUB_ID = re.compile(r"(?P<repo>(?P<org>\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>[^\s@]+))?", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json", ".pkl")


@dataclass(frozen=True)
class Location:
    text: str
    folder: Folder
    file: Source | None = None


def locate(
    where: str | os.PathLike[str],
    revision: str | None = None,
    bare_ids: bool = False,
    hub_ids: bool = True,
) -> Location:
    """`bare_ids` admits old hub ids such as gpt2, which on a command line are likelier a typo."""
    if not isinstance(where, (str, os.PathLike)):
        raise CkptdiffError(f"expected a path, not a {type(where).__name__}; save it first")
    text = os.fspath(where)
    path = text if os.path.lexists(text) else os.path.expanduser(text)
    if os.path.isdir(path):
        return Location(text, LocalFolder(path))
    if os.path.isfile(path):
        folder = LocalFolder(os.path.dirname(path) or ".")
        return Location(text, folder, folder.files.get(os.path.basename(path)) or LocalFile(path))
    if os.path.islink(path) and not os.path.exists(path):
        raise CkptdiffError(f"{text} is a link to {os.readlink(path)}, which does not exist")
    if os.path.lexists(path):
        raise CkptdiffError(f"{text} is neither a regular file nor a folder")
    if "://" in text:
        from ckptdiff.storage.remote import open_url

        return Location(text, *open_url(text))
    match = _HUB_ID.fullmatch(text) if hub_ids and isinstance(where, str) else None
    if match is None or not (match["org"] or bare_ids) or text.endswith(_FILE_ENDINGS):
        hint = (
            " (a hub id is written org/name)" if hub_ids and re.fullmatch(r"[\w-]+", text) else ""
        )
        raise CkptdiffError(f"no such file or folder: {text}{hint}")

    from ckptdiff.storage.hub import open_repo  # huggingface_hub is slow to import

    return Location(text, open_repo(match["repo"], match["revision"] or revision))
