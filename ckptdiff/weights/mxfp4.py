"""MXFP4 experts: blocks of 4-bit values, two to a byte, each block with a scale."""

from __future__ import annotations

from ckptdiff.weights.transform import Packed, Stored


def find(name: str, stored: Stored) -> Packed | None:
    tensor = stored.tensors[name]
    if not (name.endswith("_blocks") and len(tensor.shape) == 4 and tensor.dtype.kind == "int"):
        return None
    experts, columns, blocks, width = tensor.shape
    stem = name.removesuffix("_blocks")
    return Packed(stem, "mxfp4", (experts, 2 * blocks * width, columns), pieces=[f"{stem}_scales"])
