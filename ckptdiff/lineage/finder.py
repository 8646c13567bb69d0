"""The one finder of a model's relatives: other saves of its run, its base, adapters and sources.

It goes by names and configs, which are hints. It asks no hub, and reads no weights.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from ckptdiff.convert.quantized import quantization_of
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.files import Folder
from ckptdiff.core.libraries import kind_of
from ckptdiff.loaders.members import PIPELINE_INDEX
from ckptdiff.loaders.runs import is_numbered, numbered_folders
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, json_object
from ckptdiff.loaders.weight_sets import weight_sets
from ckptdiff.model import Model
from ckptdiff.storage import LocalFolder

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOST_NEIGHBOURS = 64
_SIZE = re.compile(
    r"(hidden|intermediate|vocab|embedding|patch)_size|(layers?|heads?|experts|channels|_dim)$"
    r"|^(n_embd|n_positions|dim|d_model|d_ff|d_kv|depths?)$"
)


def saves_of_its_run(folder: Folder) -> list[Folder]:
    """Oldest first, with this one among them. Empty if it is no numbered checkpoint."""
    return numbered_folders(folder.parent) if is_numbered(folder) and folder.parent else []


def other_saves(folder: Folder) -> list[Folder]:
    """The other checkpoints of its run, the nearest first."""
    saves = saves_of_its_run(folder)
    place = next((n for n, save in enumerate(saves) if save.name == folder.name), len(saves))
    nearest = sorted(range(len(saves)), key=lambda n: abs(n - place))
    return [saves[n] for n in nearest if n != place]


def saves_in_or_around(folder: Folder) -> list[Folder]:
    """Oldest first: those of its run, or for a run's own folder those inside it."""
    return saves_of_its_run(folder) if is_numbered(folder) else numbered_folders(folder)


def places_named(name: str, by: str) -> Iterator[str]:
    """The real paths that the model at `by` may mean by `name`, the nearest first.

    A relative path was relative to wherever the script ran, which is usually a folder above.
    """
    above = PurePosixPath(os.path.abspath(by)).parents
    with suppress(ValueError):  # a null character
        for path in (*(os.path.join(each, name) for each in above), name):
            yield os.path.realpath(path)


def base_from_elsewhere(name: str, adapter: Folder) -> str | None:
    """A model that the name would lead to from another working directory. It is only a hint."""
    places = places_named(name, adapter.path) if isinstance(adapter, LocalFolder) else ()
    return next((place for place in places if os.path.isfile(os.path.join(place, CONFIG))), None)


def places_after_a_move(name: str, by: str, places: Iterable[str]) -> list[str]:
    """In a project that was moved as a whole, the old absolute path ends as the new one does."""
    old, own = name.replace("\\", "/").rstrip("/"), os.path.abspath(by)

    def ending(place: str) -> str:
        return "/" + os.path.relpath(place, os.path.commonpath([own, os.path.abspath(place)]))

    is_absolute = re.match(r"/|\w:/", old)
    return [place for place in places if is_absolute and old.endswith(ending(place))]


def on_this_machine(name: str) -> LocalFolder | None:
    """The folder of a model that a file names by its path, or by its id in the hub's cache."""
    if os.path.isdir(name):
        return LocalFolder(name)
    if HUB_ID.fullmatch(name):
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # no hub id
            if isinstance(config := try_to_load_from_cache(name, CONFIG), str):
                return LocalFolder(os.path.dirname(config))
    return None


def likely_base(model: Model, folder: Folder) -> str | None:
    """The one that its files name; else the only model of its type and size that lies near."""
    if named := next((n for n in model.claimed_parents if _could_be_base(model, folder, n)), None):
        return named
    near = [
        each.path
        for each in (_neighbours(folder) if model.config and not is_numbered(folder) else ())
        if not is_numbered(each) and _could_be_base(model, folder, each.path)
        if weight_sets(each, config := _config_in(each)) and not quantization_of(config)
    ]
    return near[0] if len(near) == 1 else None


def likely_adapter(model: Model, folder: Folder) -> Folder | None:
    """The only LoRA, or run of one, that lies near and is for a base like this model."""
    found = {}
    for near in _neighbours(folder):
        adapter = near if ADAPTER_CONFIG in near.files else (numbered_folders(near) or [near])[-1]
        settings = json_object(adapter.files.get(ADAPTER_CONFIG))
        name = settings.get("base_model_name_or_path")
        is_lora = settings.get("peft_type") == "LORA" and isinstance(name, str)
        if is_lora and (base := _other_model(folder, str(name))):
            theirs = _config_in(base)
            if all(
                theirs.get(f) == model.config.get(f)
                for f in ("model_type", "hidden_size", "n_embd")
            ):
                found[os.path.realpath(near.path)] = near
    # A run stands for all of its checkpoints, and so for a final copy beside it.
    runs = [near for near in found.values() if numbered_folders(near)]
    only = runs if len(found) <= 2 and len(runs) == 1 else list(found.values())
    return only[0] if len(only) == 1 else None


def likely_source(export: Model, folder: Folder) -> Folder | None:
    """For one file that was exported: the model that lies near and could have given it."""

    def could_be(near: Folder) -> bool:
        config = _config_in(near)
        is_model = kind_of(config) and weight_sets(near, config)
        return bool(is_model) and export.converter.could_come_from(config)

    if isinstance(folder, LocalFolder) and could_be(folder):
        return folder
    found = list(filter(could_be, _neighbours(folder)))
    name = os.path.basename(export.name).lower()
    named = [near for near in found if name.startswith(near.name.lower())]
    found = sorted(named, key=lambda near: -len(near.name))[:1] or found
    return found[0] if len(found) == 1 else None


def _could_be_base(model: Model, folder: Folder, name: str) -> bool:
    """A base of another type or size, such as a VLM's language model, would call it broken."""
    if name == model.name or not (base := _other_model(folder, name)):
        return False
    if model.adapter_settings is not None or not model.config:
        return True
    fields = flat_fields(theirs := _config_in(base))
    sizes = ((f, value) for f, value in flat_fields(model.config).items() if _SIZE.search(leaf(f)))
    return kind_of(model.config) == kind_of(theirs) and all(fields.get(f, v) == v for f, v in sizes)


def _other_model(folder: Folder, name: str) -> Folder | None:
    other = on_this_machine(name)
    if other is None or os.path.realpath(other.path) == os.path.realpath(folder.path):
        return None
    return other if other.files.keys() & {CONFIG, PIPELINE_INDEX} else None


def _config_in(folder: Folder) -> Config:
    return json_object(folder.files.get(CONFIG))


def _neighbours(folder: Folder) -> Iterator[Folder]:
    """The folder above, and those in either. None if there are many: nearness then means little."""
    if above := folder.parent if isinstance(folder, LocalFolder) else None:
        near = [above, *folder.folders.values(), *above.folders.values()]
        yield from near if len(near) <= _MOST_NEIGHBOURS else ()
