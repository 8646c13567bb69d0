"""FP8 and 8-bit integers under the weight's own name, with a scale beside them."""

from __future__ import annotations

import re

from ckptdiff.weights.transform import Packed, Stored

SCALE = re.compile(
    r"(_scale_inv|[._](weight|input|output|activation|[kvq]|kv)_(global_)?scale(_2|_ub)?"
    r"|\.(weight|input)_zero_point|\.weight_g_idx|\.weight_shape)$"
)


def find(name: str, stored: Stored) -> Packed | None:
    tensor = stored.tensors[name]
    if tensor.dtype.bits != 8 or SCALE.search(name):
        return None
    scaled = any(name + end in stored.tensors for end in ("_scale_inv", "_scale"))
    if tensor.dtype.kind == "float" and (scaled or stored.declared):
        return Packed(name, "fp8", tensor.shape, 8, has_scale=scaled)
    shape = tensor.shape if tensor.dtype.name == "int8" else None  # a uint8 may hold two values
    return Packed(name, "compressed-tensors", shape) if scaled else None
