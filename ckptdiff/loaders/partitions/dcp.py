"""torch.distributed.checkpoint folders, bare or as Accelerate and Trainer arrange them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ckptdiff.checkpoint import Damage, Part, WeightFile
from ckptdiff.containers import read_file
from ckptdiff.containers.inert import PICKLE_ERRORS, InertUnpickler
from ckptdiff.containers.records import Record, origin_of
from ckptdiff.containers.torch_pickle import sizes
from ckptdiff.containers.walk import check_extent
from ckptdiff.dtypes import BY_NAME, Array, DType
from ckptdiff.errors import BeyondLimit, DamagedFile, Unsupported
from ckptdiff.loaders.partitions.common import (
    Partitions,
    Tile,
    as_name,
    assemble,
    holes,
    structure_of,
)
from ckptdiff.loaders.shards import absent
from ckptdiff.loaders.state_dicts import STEP_KEYS, parts_of
from ckptdiff.names import natural_sorted
from ckptdiff.storage import Folder, Slice, Source
from ckptdiff.storage.memory import held_if_small
from ckptdiff.tensors import Shape, Tensor

METADATA = ".metadata"
_SUBFOLDER = re.compile(r"(?:pytorch_(model)_fsdp|(optimizer))_(\d+)")


def find(folder: Folder) -> Partitions | None:
    if _is_dcp(folder):
        saved = _Save(folder)
        parts = {name: partial(saved.part, name) for name in saved.parts}
        return Partitions("dcp", folder.path, dict(parts), saved.step)
    openers: dict[str, Callable[[], Part]] = {}
    for name in natural_sorted(folder.folders):
        if (match := _SUBFOLDER.fullmatch(name)) and _is_dcp(folder.folders[name]):
            kind = match[1] or match[2]
            suffix = f"_{match[3]}" if int(match[3]) else ""
            openers[kind + suffix] = partial(_Save(folder.folders[name]).part, kind)
    if "model" not in openers:
        return None
    return Partitions("dcp", folder.path_of("pytorch_model_fsdp_0"), dict(sorted(openers.items())))


def _is_dcp(folder: Folder) -> bool:
    if any(name.endswith(".distcp") for name in folder.files):
        return True
    metadata = folder.files.get(METADATA)
    return metadata is not None and b"torch.distributed.checkpoint" in metadata.read(0, 256)


def _data_file(source: Source) -> WeightFile:
    with suppress(DamagedFile):  # read_file reports it
        if source.read(8, 1) != b"{":
            return WeightFile(source, "torch", embedded=[])
    return read_file(source)


class _Chunk(Tensor):
    """One rank's block: a whole torch file inside a .distcp, parsed when it is first read."""

    __slots__ = ("_file", "_parsed", "_source")

    def __init__(self, dtype: DType, shape: Shape, source: Source, file: WeightFile) -> None:
        super().__init__(dtype, shape)
        self._file = file
        self._source = source
        self._parsed: Tensor | None = None

    def _stored(self) -> Tensor:
        if self._parsed is None:
            inner = read_file(held_if_small(self._source))
            self._file.note_globals(inner)
            found = inner.root
            fits = isinstance(found, Tensor) and found.dtype == self.dtype
            if not fits or found.shape != self.shape:
                raise DamagedFile(
                    self._source.name, f"is damaged, or from another save than {METADATA}"
                )
            self._parsed = found
        return self._parsed

    def read_into(self, start: int, out: Array) -> None:
        self._stored().read_into(start, out)

    def __reduce__(self) -> Any:
        # A cluster needs this block, and not the list of all the others in its file.
        return _Chunk, (self.dtype, self.shape, self._source, WeightFile(self._source, "torch"))

    def sources(self) -> Iterator[Source]:
        return self._stored().sources()


class _Save:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._places: dict[tuple[str, Any], dict[str, Any]] = {}
        self._files: dict[str, WeightFile] = {}

    def part(self, name: str) -> Part:
        return self.parts.get(name) or next(iter(self.parts.values()))

    @cached_property
    def parts(self) -> dict[str, Part]:
        whole = Part()
        source = self.folder.files.get(METADATA)
        if source is None:
            message = (
                f"{self.folder.name}/{METADATA} is missing, and only it says what the .distcp "
                "files hold. It is a hidden file, which rank 0 writes last"
            )
            return {"model": Part(damage=[Damage("missing", METADATA, message)])}
        listing = WeightFile(source, "torch")
        whole.files.append(listing)
        try:
            builders = {"torch.Size": sizes}
            metadata = InertUnpickler(source.open(), listing.globals, builders).load()
            with structure_of(METADATA, whole):
                listing.root = self._tree(metadata.attributes, whole)
                if not whole.damage:
                    check_extent(listing.root, sum(file.source.size for file in whole.files))
                    parts = parts_of(listing) or {"model": whole}
                    return {name: replace(part, files=whole.files) for name, part in parts.items()}
        except DamagedFile as damage:
            whole.damage = [Damage.of(damage)]
        except BeyondLimit as limit:
            whole.damage = [Damage("limit", METADATA, f"{self.folder.name}/{METADATA} {limit}")]
        except PICKLE_ERRORS:
            message = f"{self.folder.name}/{METADATA} is cut off or damaged"
            whole.damage = [Damage("unreadable", METADATA, message)]
        return {"model": whole}

    def _tree(self, metadata: dict[str, Any], whole: Part) -> dict[Any, Any]:
        """The state dict that was saved, nested as it was."""
        for index, place in metadata["storage_data"].items():
            fields = index.attributes
            corner = fields.get("offset")
            self._places[as_name(fields["fqn"]), corner and sizes(corner)] = place.attributes
        self._check_files(whole)
        for (_, corner), place in self._places.items():
            file = self._files.get(place["relative_path"])
            # With no tensors to be made, their blocks too are only files to be checked.
            loose = corner is None or whole.damage
            if loose and file and not file.damage and file.embedded is not None:
                file.embedded.append(self._bytes(place))
        root: dict[Any, Any] = {}
        incomplete = []
        for name, entry in {} if whole.damage else metadata["state_dict_metadata"].items():
            *path, key = (metadata.get("planner_data") or {}).get(name) or (name,)
            path, key = [as_name(step) for step in path], as_name(key)
            section = root
            for step in path:
                if step == "param_groups":
                    section[step] = []  # only marks an optimizer; its settings are not tensors
                    break
                section = section.setdefault(step, {})
            else:
                if "chunks" in entry.attributes:
                    section[key] = self._tensor(name, entry.attributes)
                    incomplete += [name] * (section[key] is None)
        if incomplete:
            whole.damage.append(holes(self.folder.name, incomplete))
        return root

    def _check_files(self, whole: Part) -> None:
        ends: dict[str, int] = {}
        for place in self._places.values():
            if place.get("transform_descriptors"):
                raise Unsupported(
                    f"{self.folder.path} is compressed or encrypted; ckptdiff cannot read it"
                )
            name = as_name(place["relative_path"])
            sizes([place["offset"], place["length"]])
            ends[name] = max(ends.get(name, 0), place["offset"] + place["length"])
        for name in natural_sorted(ends):
            source, label = self.folder.find(name), f"{self.folder.name}/{name}"
            if source is None:
                whole.damage.append(absent(self.folder, name, label))
                continue
            file = _data_file(source)
            self._files[name] = file
            if not file.damage and source.size < ends[name]:
                message = f"{label} ends after {source.size:,} of its {ends[name]:,} bytes"
                file.damage = Damage("truncated", name, message)
            whole.files.append(file)
            whole.damage += [file.damage] if file.damage else []

    def _tensor(self, name: str, entry: dict[str, Any]) -> Tensor | None:
        properties: Record = entry["properties"]
        kind = (
            properties.state[0]
            if isinstance(properties.state, tuple)
            else properties.state["dtype"]
        )
        dtype = BY_NAME[origin_of(kind).removeprefix("torch.")]
        tiles: list[Tile] = []
        for chunk in entry["chunks"]:
            corner, shape = sizes(chunk.attributes["offsets"]), sizes(chunk.attributes["sizes"])
            if 0 in shape:  # a rank with no rows may share its corner with the next
                tiles.append((corner, Tensor(dtype, shape)))
                continue
            place = self._places[name, corner]
            file = self._files[place["relative_path"]]
            plain = file.embedded is None
            tile = file.root[name] if plain else _Chunk(dtype, shape, self._bytes(place), file)
            tiles.append((corner, tile))
        return assemble(sizes(entry["size"]), tiles)

    def _bytes(self, place: dict[str, Any]) -> Source:
        source = self.folder.find(place["relative_path"])
        assert source is not None
        return Slice(source, place["offset"], place["length"])

    def step(self) -> int | None:
        if self.part("model").damage or any(f.embedded is None for f in self._files.values()):
            return None
        places = (self._places[key, None] for key in STEP_KEYS if (key, None) in self._places)
        values = (read_file(self._bytes(place)).root for place in places)
        return next((value for value in values if type(value) is int), None)
