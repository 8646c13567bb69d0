"""Shards as their names and their index describe them."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ckptdiff.core.checkpoint import Damage
from ckptdiff.core.errors import DamageForm
from ckptdiff.core.files import Folder

INDEX = ".index.json"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<ending>\.\w+)")
# save_pretrained(variant="fp16") writes model.fp16.safetensors, or this index.
_VARIANT_INDEX = re.compile(r"(\w+)\.(\w+)\.index\.([\w-]+)\.json")
MAX_SHARDS = 50_000


@dataclass
class Series:
    """The files of one save, known by the count at the end of their names."""

    stem: str
    total: str
    ending: str
    present: set[str] = field(default_factory=set)

    def name_of(self, number: int) -> str:
        return f"{self.stem}-{number:0{len(self.total)}}-of-{self.total}{self.ending}"

    @property
    def names(self) -> list[str]:
        return [self.name_of(number) for number in range(1, int(self.total) + 1)]

    @property
    def complete(self) -> bool:
        return len(self.present) == int(self.total)


def is_index(name: str) -> bool:
    return name.endswith(INDEX) or _VARIANT_INDEX.fullmatch(name) is not None


def shard_series(folder: Folder, index_name: str) -> list[Series]:
    found: dict[str, Series] = {}
    index_name = _VARIANT_INDEX.sub(rf"\1.\3.\2{INDEX}", index_name)
    for name in folder.files:
        match = SHARD.fullmatch(name)
        if match and match["stem"] + match["ending"] + INDEX == index_name:
            stem, number, total, ending = match.groups()
            series = found.setdefault(total, Series(stem, total, ending))
            if 1 <= int(number) <= int(total) and name == series.name_of(int(number)):
                series.present.add(name)
    return list(found.values())


def weight_map(index: dict[str, object] | None) -> dict[str, str]:
    """Each tensor's file, under one spelling of its path."""
    listed = (index or {}).get("weight_map")
    if not isinstance(listed, dict):
        return {}
    return {
        name: "/".join(step for step in file.split("/") if step != ".") if "/" in file else file
        for name, file in listed.items()
        if isinstance(file, str)
    }


def absent(folder: Folder, name: str, label: str | None = None) -> Damage:
    """Why a file was not found. Nothing outside the folder is opened on the word of an index."""
    form: DamageForm | None = None
    why = "missing"
    if name in folder.broken_links:
        why, form = f"a link to {folder.broken_links[name]}, which does not exist", "broken-link"
    elif name in folder.folders:
        why = "a folder, not a file"
    elif name.startswith("/") or ".." in name.split("/"):
        why = "outside the folder"
    return Damage("missing", name, f"{label or name} is {why}", form=form)
