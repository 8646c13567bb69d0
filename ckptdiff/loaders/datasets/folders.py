"""Which files of a folder are data, and of which split."""

from __future__ import annotations

import re

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import natural_sorted
from ckptdiff.storage import Location

_FORMS = (".arrow", ".parquet", ".jsonl", ".ndjson", ".csv", ".tsv")
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?)(?![a-z])"
)


def splits(location: Location) -> tuple[dict[str, list[Source]], list[str]]:
    """The files of each split, and the paths left unread. A lone split is named ""."""
    if location.file:
        return {"": [location.file]}, []
    found, unread = _splits_in(location.folder, "")
    if found:
        return found, unread
    unread = list(location.folder.files)
    for name, folder in location.folder.folders.items():
        inner, others = _splits_in(folder, name)
        found |= inner
        unread += others if inner else [f"{name}/"]
    if not found:
        raise CkptdiffError(
            f"{location.text} has no data files ({', '.join(_FORMS)}); name a .json or .txt file "
            "itself"
        )
    return found, [*unread, *location.folder.broken_links]


def _splits_in(folder: Folder, path: str) -> tuple[dict[str, list[Source]], list[str]]:
    groups: dict[str, list[Source]] = {}
    unread = []
    for name in natural_sorted(folder.files):
        # `datasets` leaves the results of map() beside the data, as cache-*.arrow.
        if name.lower().removesuffix(".gz").endswith(_FORMS) and not name.startswith("cache-"):
            match = _SPLIT.search(name.lower())
            groups.setdefault(match[1] if match else "", []).append(folder.files[name])
        else:
            unread.append(name)
    unread += [*folder.broken_links, *(f"{name}/" for name in folder.folders)]

    def below(name: str) -> str:
        return "/".join(filter(None, (path, name)))

    named = {below(split if len(groups) > 1 else ""): files for split, files in groups.items()}
    return named, list(map(below, unread))
