"""The MODEL that a checkpoint is held against."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.files import Folder
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, is_model_config, read_json
from ckptdiff.loaders.single_file import WEIGHT_ENDINGS
from ckptdiff.storage import Location, locate


@dataclass(frozen=True)
class Reference:
    name: str
    config: Config
    folder: Folder | None  # None when only a config file was named


def open_reference(where: str | os.PathLike[str] | Location) -> Reference:
    location = where if isinstance(where, Location) else locate(where)
    if location.file and location.file.name.endswith((*WEIGHT_ENDINGS, ".gguf")):
        raise CkptdiffError(
            f"{location.text} holds weights; a model is given as a hub id, a folder or a {CONFIG}"
        )
    config, damage = read_json(location.file or location.folder.files.get(CONFIG))
    if config is None and not location.file and ADAPTER_CONFIG in location.folder.files:
        raise CkptdiffError(f"{location.text} is an adapter, where a whole model is expected")
    if config is None:
        raise CkptdiffError(
            f"{location.text}: {damage.message if damage else f'no {CONFIG} there'}"
        )
    if not is_model_config(config):
        raise CkptdiffError(f"{location.text} is not a transformers config: it has no model_type")
    return Reference(location.text, config, None if location.file else location.folder)
