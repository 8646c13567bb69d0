"""One file for each rank: pickled DTensors, or the distributed Hugging Face writer's slices."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ckptdiff.checkpoint import MAX_RANKS, Damage, Part, WeightFile
from ckptdiff.containers import read_file
from ckptdiff.containers.torch_pickle import Wrapped, sizes
from ckptdiff.errors import NotACheckpoint, Unsupported
from ckptdiff.loaders.partitions.common import (
    Partitions,
    Tile,
    assemble,
    copies_among,
    holes,
    structure_of,
)
from ckptdiff.loaders.state_dicts import model_of, optimizer_of
from ckptdiff.loaders.training_files import STATE_FILE
from ckptdiff.names import natural_sorted
from ckptdiff.storage import Folder, Source
from ckptdiff.tensors import Tensor

SHARDING_INFO = "DCP_SHARDING_INFO"

_RANK_FILE = re.compile(r"(.*?)(\d+)(\.(?:pt|pth|bin))")
_SLICE_FILE = re.compile(r"shard-(\d+)-model-\d+-of-(\d+)\.safetensors")


def find(folder: Folder) -> Partitions | None:
    sliced = folder.folders.get("sharded", folder)
    if names := natural_sorted(filter(_SLICE_FILE.fullmatch, sliced.files)):
        return Partitions("dcp", sliced.path, {"model": partial(_from_slices, sliced, names)})
    series: dict[str, dict[int, Source]] = {}
    for name, source in folder.files.items():
        if (match := _RANK_FILE.fullmatch(name)) and not STATE_FILE.fullmatch(name):
            series.setdefault(match[1], {})[int(match[2])] = source
    openers: dict[str, Callable[[], Part]] = {}
    for stem in natural_sorted(series):
        kind = "optimizer" if "optim" in stem else "model"
        first = series[stem][min(series[stem])]
        ranked = "rank" in stem or min(series[stem]) <= 1
        if ranked and _holds_dtensors(first, kind):
            number = sum(name.startswith(kind) for name in openers)
            opener = partial(_from_ranks, folder, series[stem], kind)
            openers[f"{kind}_{number}" if number else kind] = opener
    return (
        Partitions("dtensor", folder.path, dict(sorted(openers.items())))
        if "model" in openers
        else None
    )


def _read(source: Source, kind: str) -> Part:
    return (model_of if kind == "model" else optimizer_of)(read_file(source))


def _holds_dtensors(source: Source, kind: str) -> bool:
    try:
        part = _read(source, kind)
    except NotACheckpoint:  # such as a TorchScript export with a number in its name
        return False
    cut_off = bool(part.damage) and "rank" in source.name
    return cut_off or any(isinstance(tensor, Wrapped) for tensor in part.tensors.values())


def _from_ranks(folder: Folder, sources: dict[int, Source], kind: str) -> Part:
    ranks = {rank: _read(source, kind) for rank, source in sorted(sources.items())}
    whole = Part(damage=[damage for part in ranks.values() for damage in part.damage])
    whole.files = [file for part in ranks.values() for file in part.files]
    if whole.damage:
        return whole
    incomplete = []
    with structure_of(folder.name, whole):
        for name, tensor in next(iter(ranks.values())).tensors.items():
            if isinstance(tensor, Wrapped):
                tiles = [_tile(part.tensors[name], rank) for rank, part in ranks.items()]
                joined = assemble(tensor.full_shape, tiles)
                incomplete += [name] * (joined is None)
                tensor = joined or tensor
            whole.tensors[name] = tensor
        if kind == "model":  # a fresh optimizer's shares are all zeros
            whole.damage += copies_among(_one_for_each_share(ranks))
        for file in whole.files:
            file.rewritable = True  # joined, they are plain tensors
    whole.damage += [holes(folder.name, incomplete)] if incomplete else []
    if whole.damage:
        whole.tensors = {}
    return whole


def _one_for_each_share(ranks: dict[int, Part]) -> Iterable[WeightFile]:
    """Replicas hold the same share, and may well write the same bytes."""
    shares = {}
    for rank, part in ranks.items():
        tiles = (_tile(t, rank) for t in part.tensors.values() if isinstance(t, Wrapped))
        shares[tuple(corner for corner, tile in tiles if tile.numel)] = part.files[0]
    return shares.values()


def _tile(tensor: Any, rank: int) -> Tile:
    """Where this rank's block lies, by torch.chunk's rule along each dimension of the mesh."""
    spec = tensor.attributes["_spec"].attributes
    mesh = _mesh_shape(spec["mesh"].attributes)
    corner, extent = [0] * len(tensor.full_shape), list(tensor.full_shape)
    for dimension, placement in enumerate(spec["placements"]):
        kind = placement.origin.rpartition(".")[2]
        if kind == "Replicate":
            continue
        if kind != "Shard":
            raise Unsupported(f"ckptdiff does not read DTensors with the placement {kind}")
        axis = _shard_axis(placement)
        position = rank // math.prod(mesh[dimension + 1 :]) % mesh[dimension]
        length = -(-extent[axis] // mesh[dimension])
        start = min(position * length, extent[axis])
        corner[axis] += start
        extent[axis] = min(length, extent[axis] - start)
    if tensor.numel != math.prod(extent):
        raise ValueError(f"rank {rank} holds {list(tensor.shape)} where {extent} belongs")
    return tuple(corner), tensor


def _shard_axis(placement: Any) -> int:
    state = placement.attributes.get("dim", placement.state or placement.args)
    for _ in range(3):  # releases wrap it to different depths
        state = state[0] if isinstance(state, (tuple, list)) else state
    return int(state)


def _mesh_shape(mesh: dict[str, Any]) -> tuple[int, ...]:
    if isinstance(mesh.get("mesh"), Tensor):
        return tuple(mesh["mesh"].shape)
    layout = mesh["_layout"].attributes
    axes = (
        [axis.attributes["shape"] for axis in layout["axes"]]
        if "axes" in layout
        else layout["shape"]
    )
    axes = axes if isinstance(axes, (tuple, list)) else [axes]
    return sizes([math.prod(sizes(axis)) if isinstance(axis, tuple) else axis for axis in axes])


def _from_slices(folder: Folder, names: list[str]) -> Part:
    """Nothing records the full shapes, so only a config can show that the last rank is missing."""
    whole = Part(files=[read_file(folder.files[name]) for name in names])
    whole.damage = [file.damage for file in whole.files if file.damage]
    ranks = {int(name.split("-")[1]) for name in names}
    for rank in sorted(set(range(1, min(max(ranks), MAX_RANKS))) - ranks):
        name = f"shard-{rank:05}-*.safetensors"
        whole.damage.append(Damage("missing", name, f"{name} is missing"))
    if whole.damage:
        return whole
    with structure_of(folder.name, whole):
        tiles: dict[str, list[Tile]] = {}
        for file in whole.files:
            places = json.loads((file.metadata or {})[SHARDING_INFO])
            for name, tensor in file.root.items():
                tiles.setdefault(name, []).append((sizes(places[name]["saved_offsets"]), tensor))
        for name in natural_sorted(tiles):
            ends = ([c + n for c, n in zip(at, t.shape, strict=True)] for at, t in tiles[name])
            if joined := assemble(tuple(map(max, zip(*ends, strict=True))), tiles[name]):
                whole.tensors[name] = joined
        if incomplete := [name for name in tiles if name not in whole.tensors]:
            whole.damage.append(holes(folder.name, incomplete))
    return whole
