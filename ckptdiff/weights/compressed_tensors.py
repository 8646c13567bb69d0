"""compressed-tensors' packed integers."""

from __future__ import annotations

from ckptdiff.weights.transform import Packed, Stored


def find(name: str, stored: Stored) -> Packed | None:
    module, _, leaf = name.rpartition(".")
    if leaf != "weight_packed":
        return None
    shape = stored.recorded_shape(f"{module}.weight_shape", stored.tensors[name])
    return Packed(f"{module}.weight", "compressed-tensors", shape)
