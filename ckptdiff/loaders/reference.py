"""The MODEL that a checkpoint is held against."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder
from ckptdiff.core.libraries import kind_of
from ckptdiff.core.names import listing
from ckptdiff.loaders.adapters import is_diffusion_lora
from ckptdiff.loaders.layouts.several import open_folder as open_folder_of_several
from ckptdiff.loaders.members import members_of
from ckptdiff.loaders.side_files import (
    ADAPTER_CONFIG,
    CONFIG,
    is_model_config,
    json_object,
    read_json,
)
from ckptdiff.loaders.single_file import WEIGHT_ENDINGS
from ckptdiff.storage import Location, locate


@dataclass(frozen=True)
class Reference:
    name: str
    config: Config  # empty for a folder of several models
    folder: Folder | None  # None when only a config file was named


def open_reference(where: str | os.PathLike[str] | Location) -> Reference:
    location = where if isinstance(where, Location) else locate(where)
    if location.file and location.file.name.endswith((*WEIGHT_ENDINGS, ".gguf")):
        raise CkptdiffError(
            f"{location.text} holds weights; a model is given as a hub id, a folder or a {CONFIG}"
        )
    config, damage = read_json(location.file or location.folder.files.get(CONFIG))
    if config is None and not location.file and open_folder_of_several(location.folder):
        return Reference(location.text, {}, location.folder)
    if config is None and not location.file and ADAPTER_CONFIG in location.folder.files:
        raise CkptdiffError(f"{location.text} is an adapter, where a whole model is expected")
    if config is None:
        raise CkptdiffError(
            f"{location.text}: {damage.message if damage else f'no {CONFIG} there'}"
        )
    if not is_model_config(config):
        raise CkptdiffError(
            f"{location.text} is not a transformers config: it has no model_type. Nor is it one of "
            "diffusers or timm"
        )
    return Reference(location.text, config, None if location.file else location.folder)


def reference_for(
    checkpoint: Checkpoint, model: Reference | None, inside: bool = False
) -> Reference | None:
    """The part of MODEL that one model stands for: by its folder's name, else by its kind.

    `inside` says that the checkpoint is one of several, which MODEL need not all have.
    """
    if model is None or (model.config and not inside and kind_of(checkpoint.config) != "Dense"):
        return model
    if not (inside or checkpoint.config) and is_diffusion_lora(checkpoint.part()):
        return model
    folders = members_of(model.folder) if model.folder else {}
    parts = {
        name: Reference(f"{model.name}/{name}", json_object(each.files.get(CONFIG)), each)
        for name, each in folders.items()
    } | ({"": model} if model.config else {})
    if named := parts.get(checkpoint.folder.name.removesuffix("_ema")):
        return named if named.config else None
    kind = kind_of(checkpoint.config)
    alike = [each for each in parts.values() if kind and kind_of(each.config) == kind]
    if len(alike) == 1 and kind != "Dense":
        return alike[0]
    if inside or model.config:
        return None
    if kind and not alike:  # such as a ControlNet beside its pipeline
        checkpoint.notices.append(f"{model.name} has no {kind}; it was held against its own config")
        return None
    choices = listing([each.name for each in parts.values()], 6)
    raise CkptdiffError(f"{model.name} holds several models; give --against one of {choices}")
