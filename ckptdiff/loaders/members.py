"""The further models of a folder: a pipeline's components, or a sentence-transformers' modules."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from ckptdiff.core.errors import DamagedFile
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.libraries import DIFFUSERS, library_of
from ckptdiff.core.names import natural_sorted
from ckptdiff.loaders.runs import is_numbered
from ckptdiff.loaders.side_files import CONFIG, is_model_config, json_object
from ckptdiff.loaders.weight_sets import weight_sets

PIPELINE_INDEX = "model_index.json"
MODULES = "modules.json"
SENTENCE_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_bert_config.json"
SENTENCE_FILES = f"{MODULES}, {TRANSFORMER_SETTINGS}, {SENTENCE_SETTINGS} and the modules' folders"
_HAVE_WEIGHTS = ("LayerNorm", "SparseAutoEncoder", "LSTM", "CNN", "WeightedLayerPooling")
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Module:
    path: str  # empty for the folder itself
    kind: str  # such as "Pooling"
    built_in: bool


def components(folder: Folder) -> dict[str, str]:
    """Those that a pipeline's index lists, each with its class."""
    return {
        name: entry[1]
        for name, entry in json_object(folder.files.get(PIPELINE_INDEX)).items()
        if isinstance(entry, list) and len(entry) == 2 and not name.startswith("_")
        if all(isinstance(word, str) for word in entry)
    }


def modules(folder: Folder) -> list[Module] | None:
    """None if the file is absent, or is not what sentence-transformers writes."""
    try:
        source = folder.files.get(MODULES)
        listed: Any = source and json.loads(source.read(0, _MOST_BYTES))
        return [
            Module(each["path"] + "", each["type"].rpartition(".")[2], _is_built_in(each["type"]))
            for each in listed
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, DamagedFile):
        return None


def _is_built_in(kind: str) -> bool:
    return kind.startswith("sentence_transformers.")


def module_folders(folder: Folder) -> list[str]:
    """By their names, as the library numbers them."""
    numbered = (name for name in folder.folders if name.partition("_")[0].isdecimal())
    return natural_sorted(name for name in numbered if name.partition("_")[2][:1].isupper())


def is_sentence_model(folder: Folder) -> bool:
    named = folder.files.keys() & {MODULES, SENTENCE_SETTINGS, TRANSFORMER_SETTINGS}
    return bool(named) or "1_Pooling" in folder.folders


def members_of(folder: Folder) -> dict[str, Folder]:
    """By their paths: those that have weights, or that are of a kind that calls for some."""
    children, weighted = dict(folder.folders), set()
    if PIPELINE_INDEX in folder.files and (listed := list(components(folder))):
        names = listed + [name for name in children if name.removesuffix("_ema") in listed]
    elif is_sentence_model(folder):
        stated = modules(folder) or []
        names = [module.path for module in stated] or module_folders(folder)
        weighted = {module.path for module in stated if module.kind in _HAVE_WEIGHTS}
        for path in (module.path for module in stated if module.kind in ("Router", "Asym")):
            routes = children[path].folders if path in children else {} if path else folder.folders
            inner = {f"{path}/{n}".lstrip("/"): f for n, f in routes.items() if not is_numbered(f)}
            children, names = children | inner, [*names, *inner]
    else:
        names = [name for name, child in children.items() if not is_numbered(child)]
    present = {name: children[name] for name in natural_sorted(set(names)) if name in children}
    return {
        name: each for name, each in present.items() if name in weighted or _holds_a_model(each)
    }


def _holds_a_model(folder: Folder) -> bool:
    config = json_object(folder.files.get(CONFIG))
    return is_model_config(config) or bool(weight_sets(folder, None))


def has_diffusers_model(members: dict[str, Folder]) -> bool:
    configs = (json_object(each.files.get(CONFIG)) for each in members.values())
    return any(library_of(config) is DIFFUSERS for config in configs)


def companions(folder: Folder) -> dict[str, Source]:
    """The files that make a folder a pipeline or a sentence-transformers model, by their paths."""
    named = (PIPELINE_INDEX, MODULES, SENTENCE_SETTINGS, TRANSFORMER_SETTINGS)
    files = {name: source for name, source in folder.files.items() if name in named}
    inner = [*components(folder), *(module.path for module in modules(folder) or ())]
    if any(module.kind in ("Router", "Asym") for module in modules(folder) or ()):
        files |= {name: s for name, s in folder.files.items() if name == "router_config.json"}
        inner += [name for name in folder.folders if re.search(r"_\d+_[A-Z]", name)]
    for name in filter(folder.folders.__contains__, inner):
        child = folder.folders[name]
        for path, each in {
            name: child,
            **{f"{name}/{n}": f for n, f in child.folders.items()},
        }.items():
            files |= {f"{path}/{n}": source for n, source in each.files.items()}
    return files
