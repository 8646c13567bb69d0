"""The sets of weight files that a folder may hold, in the order that from_pretrained tries them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from ckptdiff.containers import read_among_others
from ckptdiff.core.checkpoint import Config, Damage, Part
from ckptdiff.core.errors import NotACheckpoint
from ckptdiff.core.files import Folder
from ckptdiff.core.libraries import DIFFUSERS, library_of
from ckptdiff.core.names import count, natural_sorted
from ckptdiff.loaders.shards import (
    INDEX,
    MAX_SHARDS,
    SHARD,
    absent,
    is_index,
    shard_series,
    weight_map,
)
from ckptdiff.loaders.side_files import CONFIG, read_json
from ckptdiff.loaders.state_dicts import model_of

SAFE_WEIGHTS = "model.safetensors"
LOAD_ORDER = (SAFE_WEIGHTS, SAFE_WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX)
# diffusers looks for an index first.
_OF_DIFFUSERS = tuple(
    DIFFUSERS.weights + end for end in (f".safetensors{INDEX}", ".safetensors", ".bin")
)
WEIGHT_NAMES = (*LOAD_ORDER, *_OF_DIFFUSERS)
FSDP_WEIGHTS = "pytorch_model_fsdp.bin"  # only a resume reads it
VARIANT = re.compile(
    r"(?:(?:diffusion_)?pytorch_)?model\."
    r"(?:([\w-]+)\.(?:safetensors|bin)|(?:safetensors|bin)\.index\.([\w-]+)\.json)"
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def weight_sets(folder: Folder, config: Config | None) -> list[str]:
    """Each set by its file or index. Shards that lost their index come last, under its name."""
    named = (config or {}).get("transformers_weights")
    if isinstance(named, str):
        return [named]
    diffusing = any(
        name.startswith(DIFFUSERS.weights) for name in (*folder.files, *folder.broken_links)
    )
    order = _OF_DIFFUSERS if diffusing else LOAD_ORDER
    present = [name for name in order if name in folder.files]
    orphans = [n for n in order if is_index(n) and n not in present and shard_series(folder, n)]
    links = [name for name in order if not is_index(name) and name in folder.broken_links]
    return present + orphans or links or variants(folder)[:1]


def safe_weights(config: Config | None) -> str:
    """The file that this config's library looks for."""
    return f"{library_of(config).weights}.safetensors"


def variants(folder: Folder) -> list[str]:
    names = folder.files if CONFIG in folder.files else ()
    return [name for name in names if VARIANT.fullmatch(name) and not SHARD.fullmatch(name)]


def unlisted_saves(folder: Folder, index_name: str, read: Part) -> list[str]:
    """Whole series of shards besides those that were read, each by its first file."""
    taken = {file.path for file in read.files}
    series = shard_series(folder, index_name)
    return [each.names[0] for each in series if each.complete and taken.isdisjoint(each.names)]


def is_foreign(folder: Folder, listed: Collection[str]) -> bool:
    """Whether an index lists shards, and there is no trace of any."""
    return bool(listed) and not any(folder.find(n) or n in folder.broken_links for n in listed)


def read_weight_set(folder: Folder, name: str) -> Part:
    """`name` is a file, an index, or the first shard of a series that the index does not list."""
    chosen = None
    if shard := SHARD.fullmatch(name):
        chosen, name = name, shard["stem"] + shard["ending"] + INDEX
    elif not is_index(name):
        return _read_files(folder, [name], {})
    index, damage = read_json(folder.find(name))
    listed = weight_map(index)
    files = natural_sorted(set(listed.values()))
    series = shard_series(folder, name)
    for each in series:
        # An index that only overlooks a shard is still that series' own.
        if chosen in each.present or (each.complete and files and set(files) < set(each.names)):
            files = each.names
    # Nor does an index that describes none of the folder's files hide a whole save.
    if len(series) == 1 and series[0].complete and is_foreign(folder, files):
        files = []
    if not files and series:
        # Shards that are incomplete may be the newer save, and must not pass unseen.
        files = max(series, key=lambda each: (not each.complete, len(each.present))).names
    if len(files) > MAX_SHARDS:
        message = f"{name} would have {len(files):,} shards, beyond the limit of {MAX_SHARDS:,}"
        return Part(damage=[Damage("limit", name, message)], index_name=name, index=index)
    part = _read_files(folder, files, listed)
    if not files:
        problem = "has no weight_map" if folder.find(name) else "is missing"
        part.damage.append(damage or Damage("unreadable", name, f"{name} {problem}"))
    return replace(part, index_name=name, index=index)


def _read_files(folder: Folder, names: list[str], listed: dict[str, str]) -> Part:
    whole = Part()
    members: dict[str, list[str]] = {}
    for tensor, name in listed.items():
        members.setdefault(name, []).append(tensor)
    for name in names:
        source = folder.find(name)
        if source is None:
            damage, lost = absent(folder, name), tuple(members.get(name, ()))
            held = f"; the index puts {count(len(lost), 'tensor')} in it" if lost else ""
            whole.damage.append(replace(damage, message=damage.message + held, lost=lost))
            continue
        file = read_among_others(source, NotACheckpoint)
        file.subfolder = name[: name.rfind("/") + 1]
        shard = model_of(file)
        whole.tensors.update(shard.tensors)
        whole.file_of.update(dict.fromkeys(shard.tensors, name))
        whole.files += shard.files
        whole.damage += shard.damage
    return whole
