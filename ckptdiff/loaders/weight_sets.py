"""The sets of weight files that a folder may hold, in the order that from_pretrained tries them."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.checkpoint import Config, Damage, Part
from ckptdiff.containers import read_file
from ckptdiff.loaders.side_files import read_json
from ckptdiff.loaders.state_dicts import model_of
from ckptdiff.names import count, natural_sorted
from ckptdiff.storage import Folder

INDEX = ".index.json"
SAFE_WEIGHTS = "model.safetensors"
LOAD_ORDER = (SAFE_WEIGHTS, SAFE_WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX)
FSDP_WEIGHTS = "pytorch_model_fsdp.bin"  # only a resume reads it
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<ending>\.\w+)")


def weight_sets(folder: Folder, config: Config | None) -> list[str]:
    """Each set by its file or index. Shards that lost their index come last, under its name."""
    named = (config or {}).get("transformers_weights")
    if isinstance(named, str):
        return [named]
    present = [name for name in LOAD_ORDER if name in folder.files]
    orphans = [n for n in LOAD_ORDER[1::2] if n not in present and shard_series(folder, n)]
    return present + orphans


def shard_series(folder: Folder, index_name: str) -> list[list[str]]:
    """For each shard count seen on disk, all the file names that such a save would have written."""
    series = {}
    for name in folder.files:
        match = SHARD.fullmatch(name)
        if match and match["stem"] + match["ending"] + INDEX == index_name:
            stem, _, total, ending = match.groups()
            series[total] = (stem, ending)
    return [
        [f"{stem}-{n:0{len(total)}}-of-{total}{ending}" for n in range(1, int(total) + 1)]
        for total, (stem, ending) in series.items()
    ]


def read_weight_set(folder: Folder, name: str) -> Part:
    if not name.endswith(INDEX):
        return _read_files(folder, [name], {})
    index, damage = read_json(folder.find(name))
    listed = weight_map(index)
    files = natural_sorted(set(listed.values()))
    series = shard_series(folder, name)
    complete = [names for names in series if all(n in folder.files for n in names)]
    # An index that is absent, or left over from another save, must not hide sound shards.
    if len(complete) == 1 and (set(files) < set(complete[0]) or not any(map(folder.find, files))):
        files = complete[0]
    elif not files and series:
        files = max(series, key=lambda names: sum(n in folder.files for n in names))
    part = _read_files(folder, files, listed)
    if not files:
        problem = "has no weight_map" if folder.find(name) else "is missing"
        part.damage.append(damage or Damage("unreadable", name, f"{name} {problem}"))
    return replace(part, index_name=name, index=index)


def weight_map(index: dict[str, object] | None) -> dict[str, str]:
    listed = (index or {}).get("weight_map")
    if not isinstance(listed, dict):
        return {}
    return {name: file for name, file in listed.items() if isinstance(file, str)}


def absence(name: str) -> str:
    """Why a file that an index names was not found. Nothing outside the folder is ever opened."""
    return "outside the folder" if name.startswith("/") or ".." in name.split("/") else "missing"


def _read_files(folder: Folder, names: list[str], listed: dict[str, str]) -> Part:
    whole = Part()
    for name in names:
        source = folder.find(name)
        if source is None:
            lost = tuple(tensor for tensor, file in listed.items() if file == name)
            message = f"{name} is {absence(name)}"
            message += f"; the index puts {count(len(lost), 'tensor')} in it" if lost else ""
            whole.damage.append(Damage("missing", name, message, lost))
            continue
        shard = model_of(read_file(source))
        whole.tensors.update(shard.tensors)
        whole.file_of.update(dict.fromkeys(shard.tensors, name))
        whole.files += shard.files
        whole.damage += shard.damage
    return whole
