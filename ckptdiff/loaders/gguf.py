"""A GGUF file, with the other files of its split; or a folder that holds one."""

from __future__ import annotations

import re

from ckptdiff.containers import SNIFF_BYTES, read_file
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Damage, Part, WeightFile
from ckptdiff.core.errors import DamagedFile, NotACheckpoint
from ckptdiff.core.files import MACOS_ATTRIBUTES, Folder, Source
from ckptdiff.core.names import brief, listing, natural_sorted
from ckptdiff.loaders.ollama import modelfile_of

ENDING = ".gguf"
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def recognises(source: Source) -> bool:
    try:
        return source.read(0, SNIFF_BYTES).startswith(b"GGUF")
    except DamagedFile:
        return False


def models_in(folder: Folder) -> list[str]:
    """The first file of each."""
    models: dict[str, str] = {}
    for name in natural_sorted(folder.files):
        if name.lower().endswith(ENDING) and not name.startswith(MACOS_ATTRIBUTES):
            models.setdefault(_split_of(name)[0], name)
    return [name for name in models.values() if not is_projector(name)] or list(models.values())


def is_projector(name: str) -> bool:
    """A vision model's projector comes as a second file."""
    return "mmproj" in name


def open_folder(folder: Folder) -> Checkpoint | None:
    if len(names := models_in(folder)) > 1:
        choices = listing([folder.path_of(name) for name in names], 5)
        raise NotACheckpoint(f"{folder.path} holds several models; name one of {choices}")
    if not names:
        return None
    checkpoint = open_file(folder.path_of(names[0]), folder, folder.files[names[0]])
    checkpoint.picked = True
    return checkpoint


def open_file(location: str, folder: Folder, source: Source) -> Checkpoint:
    part, names = Part(), _split_of(source.name)
    for name in names:
        if found := (source if name == source.name else folder.files.get(name)):
            _add(part, _read(found))
        else:
            part.damage.append(
                Damage("missing", name, f"{name}, one of {len(names)}, is not there")
            )
    if not part.damage:
        part.damage += _misfit(part.files, len(part.tensors))
    checkpoint = Checkpoint(location, formats.GGUF, folder, {"model": lambda: part}, False)
    checkpoint.serving = modelfile_of(folder, source.name)
    metadata = (part.files[0].metadata or {}) if part.files else {}
    if isinstance(architecture := metadata.get("general.architecture"), str):
        checkpoint.model_type = architecture
    if (kind := metadata.get("general.type", "model")) != "model":
        hint = "; ckptdiff reads an adapter only as PEFT saves it" if kind == "adapter" else ""
        checkpoint.not_a_model = f"a GGUF of the type {kind}, not a model{hint}"
    return checkpoint


def _split_of(name: str) -> list[str]:
    if not ((match := _SPLIT.fullmatch(name)) and 0 < int(match[2]) <= int(match[3])):
        return [name]
    return [f"{match[1]}-{n:05}-of-{match[3]}{ENDING}" for n in range(1, int(match[3]) + 1)]


def _read(source: Source) -> WeightFile:
    from ckptdiff.containers.gguf import read_gguf  # the package takes a while to import

    if recognises(source):
        return read_gguf(source)
    message = f"{source.name} is no GGUF file"
    damage = read_file(source).damage or Damage("unreadable", source.name, message, form="foreign")
    return WeightFile(source, "unknown", damage=damage)


def _add(part: Part, file: WeightFile) -> None:
    name, tensors = file.source.name, file.root or {}
    if twice := part.tensors.keys() & tensors.keys():
        message = f"{name} repeats {brief(twice)}, so the files are not of one split"
        part.damage.append(Damage("unreadable", name, message))
    part.files.append(file)
    part.tensors |= tensors
    part.file_of |= dict.fromkeys(tensors, name)
    part.damage += filter(None, [file.damage])


def _misfit(files: list[WeightFile], tensors: int) -> list[Damage]:
    for place, file in enumerate(files):
        name, metadata = file.source.name, file.metadata or {}
        total, number = metadata.get("split.count") or 1, metadata.get("split.no", 0)
        if total != len(files):
            message = (
                f"{name} is one of {total} files, which llama.cpp finds only under names that end "
                "as -00001-of-00002.gguf does"
            )
            return [Damage("missing", name, message)]
        if number != place or metadata.get("split.tensors.count", tensors) != tensors:
            return [
                Damage("unreadable", name, f"{name} belongs to another split, or another place")
            ]
    return []
