"""Stored tensors that mean something else, one format a file.

A judge is asked about the layers that they stand for, so no quantization package or GPU is needed.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from ckptdiff.core.tensors import Shape, Tensor
from ckptdiff.weights import bitsandbytes, compressed_tensors, grouped_integers, mxfp4, scaled_bytes
from ckptdiff.weights.transform import Packed, Stored, Transform

__all__ = ["Packed", "Unpacked", "as_stored", "unpack"]

# The first that knows a tensor takes it.
_TRANSFORMS: tuple[Transform, ...] = (
    bitsandbytes.find,
    grouped_integers.find,
    compressed_tensors.find,
    mxfp4.find,
    scaled_bytes.find,
)


@dataclass
class Unpacked:
    headers: dict[str, tuple[str, Shape]]
    packed: dict[str, Packed] = field(default_factory=dict)  # by the layer's plain weight name
    pieces: set[str] = field(default_factory=set)  # stored names that are not plain weights


def as_stored(tensors: dict[str, Tensor]) -> Unpacked:
    return Unpacked({name: (t.dtype.name, t.shape) for name, t in tensors.items()})


def unpack(tensors: dict[str, Tensor], declared: bool, unreadable: Collection[str]) -> Unpacked:
    stored, result = Stored(tensors, declared, unreadable), as_stored(tensors)
    for name, tensor in tensors.items():
        if name.endswith((".weight", ".bias")) and tensor.dtype.bits > 8:
            continue
        if packed := next(filter(None, (find(name, stored) for find in _TRANSFORMS)), None):
            result.packed[packed.name] = packed
            result.pieces.update(tensors.keys() & (name, packed.name, *packed.pieces))
    if result.packed:
        result.pieces.update(filter(scaled_bytes.SCALE.search, tensors))
        result.headers = {n: each for n, each in result.headers.items() if n not in result.pieces}
        result.headers |= {n: ("float32", p.shape) for n, p in result.packed.items() if p.shape}
    return result
