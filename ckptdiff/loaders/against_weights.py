"""A weights file given as MODEL."""

from __future__ import annotations

import re

from ckptdiff.core.checkpoint import Checkpoint, is_optimizer
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.tensors import Tensor
from ckptdiff.loaders.shards import SHARD, is_index
from ckptdiff.loaders.side_files import CONFIG, is_model_config, read_json
from ckptdiff.loaders.single_file import WEIGHT_ENDINGS
from ckptdiff.storage import Location

_BY_SAVE_PRETRAINED = re.compile(
    r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)


def names_weights(location: Location) -> bool:
    name = location.file.name if location.file else ""
    return name.endswith(WEIGHT_ENDINGS) or is_index(name)


def pretrained_folder(location: Location) -> Location | None:
    """What save_pretrained wrote leaves out tied weights, so only its config says what loads."""
    if location.file is None or not _BY_SAVE_PRETRAINED.fullmatch(location.file.name):
        return None
    if not is_model_config(read_json(location.folder.files.get(CONFIG))[0] or {}):
        return None
    text = location.text.removesuffix(location.file.name).rstrip("/") or "."
    return Location(text, location.folder, None)


def state_dict_in(checkpoint: Checkpoint) -> dict[str, Tensor]:
    part, where = checkpoint.part(), f"--against {checkpoint.location}"
    if part.damage:
        raise CkptdiffError(f"{where}: {part.damage[0].message}")
    if is_optimizer(checkpoint.parts[0]) or not part.tensors:
        raise CkptdiffError(f"{where}: it holds no model")
    shard = SHARD.fullmatch(part.files[0].source.name) if part.files else None
    if shard and not part.index_name and int(shard["total"]) > 1:
        raise CkptdiffError(f"{where}: it is one of several shards; give their index")
    return part.tensors
