"""torchao's tensors, as it flattens them for safetensors. Only 8-bit ones are decoded."""

from __future__ import annotations

from ckptdiff.weights.grid import with_scales
from ckptdiff.weights.transform import Packed, Stored

_PIECES = ("scale", "zero_point", "scale_and_zero", "act_pre_scale", "act_quant_scale")


def find(name: str, stored: Stored) -> Packed | None:
    module, _, leaf = name.rpartition(".")
    if not (leaf.startswith("_") and leaf.endswith("_qdata")):
        return None
    numbers, weight = stored.tensors[name], f"{module}.{leaf[1:].removesuffix('_qdata')}"
    pieces = [name.removesuffix("qdata") + piece for piece in _PIECES]
    scales, zeros, joint, before, _ = map(stored.tensors.get, pieces)
    if numbers.dtype.bits != 8 or numbers.dtype.name == "uint8" or joint or before:
        return Packed(weight, "torchao", None, pieces=pieces)
    layer = Packed(weight, "torchao", numbers.shape, 8, None, bool(scales), pieces, pieces[0])
    # Fewer bits may be stored unpacked, and then round more coarsely.
    coarser = "Intx" in str(stored.section.get("quant_type"))
    return with_scales(layer, numbers, scales, zeros, calibrated=coarser) if scales else layer
