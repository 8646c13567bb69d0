"""Packed weights, shown in the shapes of the layers that they stand for.

The loader is asked about these shapes, so no quantization package or GPU is needed.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from ckptdiff.expected import Headers
from ckptdiff.names import parent, pattern
from ckptdiff.tensors import Shape, Tensor

_BNB_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")
_BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_SCALE = re.compile(
    r"(_scale_inv|[._](weight|input|output|activation|[kvq]|kv)_(global_)?scale(_2|_ub)?"
    r"|\.(weight|input)_zero_point|\.weight_g_idx|\.weight_shape)$"
)


@dataclass(frozen=True)
class Packed:
    method: str
    shape: Shape | None  # None if the packing does not tell
    bits: int | None = None
    groups: int | None = None
    has_scale: bool = True


@dataclass
class Unpacked:
    headers: Headers
    packed: dict[str, Packed] = field(default_factory=dict)  # by the layer's plain weight name
    pieces: set[str] = field(default_factory=set)  # stored names that are not plain weights


def unpack(tensors: dict[str, Tensor], declared: bool, unreadable: set[str]) -> Unpacked:
    """`declared` says whether the config has a quantization section."""
    result = Unpacked({})
    shapes: dict[tuple[str, Shape], Shape | None] = {}

    def recorded_shape(name: str, packed: Tensor) -> Shape | None:
        # One read for each kind of layer: on the hub, each is a request.
        key = (pattern(name), packed.shape)
        if key not in shapes:
            shapes[key] = None if name in unreadable else _read_shape(tensors[name])
        return shapes[key]

    def add(name: str, packed: Packed, *pieces: str) -> None:
        result.packed[name] = packed
        result.pieces.update(piece for piece in (name, *pieces) if piece in tensors)

    for name, tensor in tensors.items():
        if name.endswith((".weight", ".bias")) and tensor.dtype.bits > 8:
            continue
        module, _, leaf = name.rpartition(".")
        weight = f"{module}.weight"
        if (match := _BNB_STATE.fullmatch(name)) and match[1] in tensors:
            packed = Packed("bitsandbytes", recorded_shape(name, tensors[match[1]]), 4)
            add(match[1], packed, name, *(f"{match[1]}.{part}" for part in _BNB_PARTS))
        elif leaf == "SCB" and weight in tensors:
            packed = Packed("bitsandbytes", tensors[weight].shape, 8)
            add(weight, packed, name, f"{module}.weight_format")
        elif leaf == "qweight":
            pieces = (f"{module}.{piece}" for piece in ("qzeros", "scales", "g_idx"))
            add(weight, _grouped_integers(module, tensors), name, *pieces)
        elif leaf == "weight_packed":
            record = f"{module}.weight_shape"
            shape = recorded_shape(record, tensor) if record in tensors else None
            add(weight, Packed("compressed-tensors", shape), name)
        elif leaf.endswith("_blocks") and len(tensor.shape) == 4 and tensor.dtype.kind == "int":
            experts, columns, blocks, width = tensor.shape
            stem = name.removesuffix("_blocks")
            add(
                stem,
                Packed("mxfp4", (experts, 2 * blocks * width, columns)),
                name,
                f"{stem}_scales",
            )
        elif tensor.dtype.bits == 8 and not _SCALE.search(name):
            scaled = any(name + end in tensors for end in ("_scale_inv", "_scale"))
            if tensor.dtype.kind == "float" and (scaled or declared):
                add(name, Packed("fp8", tensor.shape, 8, has_scale=scaled))
            elif scaled:  # unsigned bytes may hold two values each
                shape = tensor.shape if tensor.dtype.name == "int8" else None
                add(name, Packed("compressed-tensors", shape))
    if result.packed:
        result.pieces.update(name for name in tensors if _SCALE.search(name))
    result.headers = {
        n: (t.dtype.name, t.shape) for n, t in tensors.items() if n not in result.pieces
    }
    result.headers |= {n: ("float32", p.shape) for n, p in result.packed.items() if p.shape}
    return result


def _read_shape(record: Tensor) -> Shape | None:
    if record.nbytes > 1 << 16:
        return None
    try:
        is_json = record.dtype.name == "uint8"
        sizes = json.loads(record.read().tobytes())["shape"] if is_json else record.read().tolist()
        return tuple(sizes) if all(type(n) is int and 0 < n < 2**31 for n in sizes) else None
    except (ValueError, KeyError, TypeError):
        return None


def _grouped_integers(module: str, tensors: dict[str, Tensor]) -> Packed:
    """GPTQ packs along the inputs and AWQ along the outputs; scales are [groups, outputs]."""
    weight, zeros, scales = (tensors.get(f"{module}.{n}") for n in ("qweight", "qzeros", "scales"))
    if not (weight and zeros and scales):
        return Packed("", None, has_scale=scales is not None)
    if any(len(t.shape) != 2 or not t.numel for t in (weight, zeros, scales)):
        return Packed("", None)
    groups, outputs = scales.shape
    bits, remainder = divmod(zeros.shape[1] * 32, outputs)
    if remainder or not 0 < bits <= 8 or zeros.shape[0] != groups:
        return Packed("", None)
    if weight.shape[1] == outputs:
        return Packed("gptq", (outputs, weight.shape[0] * 32 // bits), bits, groups)
    if weight.shape[1] == zeros.shape[1]:
        return Packed("awq", (outputs, weight.shape[0]), bits, groups)
    return Packed("", None)


def packed_modules(unpacked: Unpacked) -> set[str]:
    return {parent(name) for name in unpacked.packed}
