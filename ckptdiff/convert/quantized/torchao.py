"""torchao's tensors, from safetensors or a pickle. Only 8-bit ones are decoded."""

from __future__ import annotations

import re

from ckptdiff.convert.quantized.grid import with_scales
from ckptdiff.convert.quantized.transform import Packed, Stored

_NUMBERS = re.compile(r"(.+)\.(?:_(\w+)_qdata|qdata)")
_PIECES = ("scale", "zero_point", "scale_and_zero", "act_pre_scale", "act_quant_scale")


def find(name: str, stored: Stored) -> Packed | None:
    if not (match := _NUMBERS.fullmatch(name)):
        return None
    numbers, weight = stored.tensors[name], ".".join(filter(None, match.groups()))
    pieces = [name.removesuffix("qdata") + piece for piece in _PIECES]
    scales, zeros, joint, before, _ = map(stored.tensors.get, pieces)
    if numbers.dtype.bits != 8 or numbers.dtype.name == "uint8" or joint or before:
        return Packed(weight, "torchao", None, pieces=pieces)
    # Fewer bits may be stored unpacked, and then round more coarsely.
    narrow = re.search(r"weight_dtype.{1,60}?int([1-7])\b", str(stored.section.get("quant_type")))
    bits = int(narrow[1]) if narrow else 8
    layer = Packed(weight, "torchao", numbers.shape, bits, None, bool(scales), pieces, pieces[0])
    return with_scales(layer, numbers, scales, zeros) if scales else layer
