"""bitsandbytes' 4-bit and 8-bit layers."""

from __future__ import annotations

import re

from ckptdiff.weights.transform import Packed, Stored

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def find(name: str, stored: Stored) -> Packed | None:
    tensors = stored.tensors
    if (match := _STATE.fullmatch(name)) and match[1] in tensors:
        shape = stored.recorded_shape(name, tensors[match[1]])
        pieces = [f"{match[1]}.{part}" for part in _PARTS]
        return Packed(match[1], "bitsandbytes", shape, 4, pieces=pieces)
    module, _, leaf = name.rpartition(".")
    if leaf == "SCB" and (weight := f"{module}.weight") in tensors:
        pieces = [f"{module}.weight_format"]
        return Packed(weight, "bitsandbytes", tensors[weight].shape, 8, pieces=pieces)
    return None
