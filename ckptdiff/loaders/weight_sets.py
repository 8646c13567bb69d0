"""The sets of weight files that a folder may hold, in the order that from_pretrained tries them."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.checkpoint import Config, Damage, Part
from ckptdiff.containers import read_among_others
from ckptdiff.errors import NotACheckpoint
from ckptdiff.loaders.shards import INDEX, MAX_SHARDS, absent, shard_series, weight_map
from ckptdiff.loaders.side_files import read_json
from ckptdiff.loaders.state_dicts import model_of
from ckptdiff.names import count, natural_sorted
from ckptdiff.storage import Folder

SAFE_WEIGHTS = "model.safetensors"
LOAD_ORDER = (SAFE_WEIGHTS, SAFE_WEIGHTS + INDEX, "pytorch_model.bin", "pytorch_model.bin" + INDEX)
FSDP_WEIGHTS = "pytorch_model_fsdp.bin"  # only a resume reads it
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def weight_sets(folder: Folder, config: Config | None) -> list[str]:
    """Each set by its file or index. Shards that lost their index come last, under its name."""
    named = (config or {}).get("transformers_weights")
    if isinstance(named, str):
        return [named]
    present = [name for name in LOAD_ORDER if name in folder.files]
    orphans = [n for n in LOAD_ORDER[1::2] if n not in present and shard_series(folder, n)]
    return present + orphans or [name for name in LOAD_ORDER[::2] if name in folder.broken_links]


def read_weight_set(folder: Folder, name: str) -> Part:
    if not name.endswith(INDEX):
        return _read_files(folder, [name], {})
    index, damage = read_json(folder.find(name))
    listed = weight_map(index)
    files = natural_sorted(set(listed.values()))
    series = shard_series(folder, name)
    complete = [each.names for each in series if each.complete]
    # An index that is absent, or left over from another save, must not hide sound shards.
    if len(complete) == 1 and (set(files) < set(complete[0]) or not any(map(folder.find, files))):
        files = complete[0]
    elif not files and series:
        files = max(series, key=lambda each: len(each.present)).names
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
