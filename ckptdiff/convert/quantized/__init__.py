"""Quantized layers among ordinary tensors, one format a file.

A backend is asked about the layers that they stand for, so it needs no quantizer and no GPU.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ckptdiff.backends.answers import headers_of
from ckptdiff.convert.converter import Conversion, Converter, Example
from ckptdiff.convert.quantized import (
    bitsandbytes,
    compressed_tensors,
    grouped_integers,
    mxfp4,
    scaled_bytes,
    torchao,
)
from ckptdiff.convert.quantized.transform import Packed, Stored, Transform
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import without
from ckptdiff.core.names import is_conv1d
from ckptdiff.core.tensors import Shape, Tensor, transposed

__all__ = [
    "QUANTIZED", "Packed", "Unpacked", "as_stored", "packed_alike", "quantization_of", "unpack",
]  # fmt: skip
# The first that knows a tensor takes it.
_TRANSFORMS: tuple[Transform, ...] = (
    bitsandbytes.find,
    grouped_integers.find,
    compressed_tensors.find,
    mxfp4.find,
    torchao.find,
    scaled_bytes.find,
)


@dataclass
class Unpacked:
    headers: dict[str, tuple[str, Shape]]
    packed: dict[str, Packed] = field(default_factory=dict)  # by the layer's plain weight name
    pieces: set[str] = field(default_factory=set)  # stored names that are not plain weights


def as_stored(tensors: dict[str, Tensor]) -> Unpacked:
    return Unpacked(headers_of(tensors))


def unpack(
    tensors: dict[str, Tensor], section: Config, unreadable: Collection[str], kind: object = None
) -> Unpacked:
    """`kind` is the model type, by which a packed layer gets the orientation that the model has."""
    stored, result = Stored(tensors, section, unreadable), as_stored(tensors)
    for name, tensor in tensors.items():
        if name in result.pieces or (name.endswith((".weight", ".bias")) and tensor.dtype.bits > 8):
            continue
        if packed := next(filter(None, (find(name, stored) for find in _TRANSFORMS)), None):
            result.packed[packed.name] = _turned(packed) if is_conv1d(kind, name) else packed
            result.pieces.update(tensors.keys() & (name, packed.name, *packed.pieces))
    if result.packed:
        result.pieces.update(filter(scaled_bytes.SCALE.search, tensors))
        result.headers = {n: each for n, each in result.headers.items() if n not in result.pieces}
        result.headers |= {n: ("float32", p.shape) for n, p in result.packed.items() if p.shape}
    return result


def _turned(layer: Packed) -> Packed:
    """Quantizers store a Conv1D layer as a linear one, which is transposed."""
    values = layer.values and transposed(layer.values)
    return replace(layer, values=values, shape=layer.shape and layer.shape[::-1])


def packed_alike(a: Example, b: Example) -> bool:
    """Whether equal values are equal bytes too, so that the two can be compared as stored."""

    def forms(model: Example) -> set[object]:
        layers = unpack(model.tensors, quantization_of(model.config), ()).packed.values()
        return {(p.method, p.variant, p.bits, p.values and p.values.rounding) for p in layers}

    def described(model: Example) -> tuple[object, ...]:
        return quantization_of(model.config), as_stored(model.tensors).headers

    # Unpacking every layer takes seconds where there are thousands of experts.
    return described(a) == described(b) or forms(a) == forms(b)


def quantization_of(config: Config | None) -> Config:
    if isinstance(of_mlx := (config or {}).get("quantization"), dict) and "group_size" in of_mlx:
        return of_mlx | {"quant_method": "MLX"}  # its section names no method
    for section in (config, (config or {}).get("text_config")):
        if isinstance(section, dict) and isinstance(section.get("quantization_config"), dict):
            return dict(section["quantization_config"])
    return {}


class Quantized(Converter):
    """A model with no packed layer passes through as it is."""

    def convert(
        self, stored: dict[str, Tensor], config: Config, like: Example | None
    ) -> Conversion:
        plain = all(t.dtype.is_plain_float for t in stored.values())
        if plain and not quantization_of(config):
            return Conversion(stored, config)
        tensors, undecoded = _real_values(stored, config)
        left_out = dict.fromkeys(undecoded, "ckptdiff cannot decode how they are stored")
        return Conversion(tensors, without(config, ("quantization_config",)), left_out=left_out)


QUANTIZED = Quantized()


def _real_values(tensors: dict[str, Tensor], config: Config) -> tuple[dict[str, Tensor], list[str]]:
    """The plain model's tensors, and the names of the weights that cannot be decoded."""
    section = quantization_of(config)
    found = unpack(tensors, section, (), config.get("model_type"))
    plain: dict[str, Tensor] = {}
    by_module = {name.rpartition(".")[0]: name for name in found.packed}
    for name, tensor in tensors.items():  # in the stored order
        weight = name if name in found.packed else by_module.get(name.rpartition(".")[0])
        if name not in found.pieces:
            plain[name] = tensor
        elif weight:
            plain[weight] = tensor
    plain |= {name: layer.values for name, layer in found.packed.items() if layer.values}
    undecoded = [name for name, layer in found.packed.items() if not layer.values]
    if section:  # in a form that no transform knows
        narrow = (
            n for n, t in plain.items() if t.dtype.bits <= 8 or t.dtype.name.endswith("int32")
        )
        undecoded += [n for n in narrow if "weight" in n and n not in found.packed]
    lost = set(undecoded)
    return {name: plain[name] for name in plain if name not in lost}, undecoded
