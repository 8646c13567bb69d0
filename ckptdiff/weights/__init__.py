"""Stored tensors that mean something else, one format a file.

A judge is asked about the layers that they stand for, so no quantization package or GPU is needed.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.tensors import Shape, Tensor, transposed
from ckptdiff.weights import (
    bitsandbytes,
    compressed_tensors,
    grouped_integers,
    mxfp4,
    scaled_bytes,
    torchao,
)
from ckptdiff.weights.transform import Packed, Stored, Transform

__all__ = ["MLX", "Packed", "Unpacked", "as_stored", "quantization_of", "real_values", "unpack"]

MLX = "MLX"  # it has a section of its own, which names no method
# The first that knows a tensor takes it.
_TRANSFORMS: tuple[Transform, ...] = (
    bitsandbytes.find,
    grouped_integers.find,
    compressed_tensors.find,
    mxfp4.find,
    torchao.find,
    scaled_bytes.find,
)
# Quantizers store these models' Conv1D layers as linear ones, which is transposed.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


@dataclass
class Unpacked:
    headers: dict[str, tuple[str, Shape]]
    packed: dict[str, Packed] = field(default_factory=dict)  # by the layer's plain weight name
    pieces: set[str] = field(default_factory=set)  # stored names that are not plain weights


def as_stored(tensors: dict[str, Tensor]) -> Unpacked:
    return Unpacked({name: (t.dtype.name, t.shape) for name, t in tensors.items()})


def unpack(
    tensors: dict[str, Tensor], section: dict[str, Any], unreadable: Collection[str]
) -> Unpacked:
    stored, result = Stored(tensors, section, unreadable), as_stored(tensors)
    for name, tensor in tensors.items():
        if name in result.pieces or (name.endswith((".weight", ".bias")) and tensor.dtype.bits > 8):
            continue
        if packed := next(filter(None, (find(name, stored) for find in _TRANSFORMS)), None):
            result.packed[packed.name] = packed
            result.pieces.update(tensors.keys() & (name, packed.name, *packed.pieces))
    if result.packed:
        result.pieces.update(filter(scaled_bytes.SCALE.search, tensors))
        result.headers = {n: each for n, each in result.headers.items() if n not in result.pieces}
        result.headers |= {n: ("float32", p.shape) for n, p in result.packed.items() if p.shape}
    return result


def quantization_of(config: Config | None) -> dict[str, Any]:
    if isinstance(of_mlx := (config or {}).get("quantization"), dict) and "group_size" in of_mlx:
        return of_mlx | {"quant_method": MLX}
    for section in (config, (config or {}).get("text_config")):
        if isinstance(section, dict) and isinstance(section.get("quantization_config"), dict):
            return dict(section["quantization_config"])
    return {}


def real_values(
    tensors: dict[str, Tensor], config: Config | None
) -> tuple[dict[str, Tensor], list[str]]:
    """The plain model's tensors, and the names of the weights that cannot be decoded."""
    section = quantization_of(config)
    if not section and all(t.dtype.kind == "float" and t.dtype.bits > 8 for t in tensors.values()):
        return tensors, []
    found = unpack(tensors, section, ())
    plain: dict[str, Tensor] = {}
    by_module = {name.rpartition(".")[0]: name for name in found.packed}
    for name, tensor in tensors.items():  # in the stored order
        weight = name if name in found.packed else by_module.get(name.rpartition(".")[0])
        if name not in found.pieces:
            plain[name] = tensor
        elif weight:
            plain[weight] = tensor
    for name, layer in found.packed.items():
        turned = (config or {}).get("model_type") in _WITH_CONV1D and ".c_" in name
        if layer.values:
            plain[name] = transposed(layer.values) if turned else layer.values
    undecoded = [name for name, layer in found.packed.items() if not layer.values]
    if section:  # in a form that no transform knows
        narrow = (
            n for n, t in plain.items() if t.dtype.bits <= 8 or t.dtype.name.endswith("int32")
        )
        undecoded += [n for n in narrow if "weight" in n and n not in found.packed]
    lost = set(undecoded)
    return {name: plain[name] for name in plain if name not in lost}, undecoded
