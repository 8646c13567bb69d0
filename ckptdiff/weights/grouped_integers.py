"""GPTQ packs along the inputs and AWQ along the outputs; scales are [groups, outputs]."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.weights.transform import Packed, Stored


def find(name: str, stored: Stored) -> Packed | None:
    module, _, leaf = name.rpartition(".")
    if leaf != "qweight":
        return None
    pieces = [f"{module}.{piece}" for piece in ("qzeros", "scales", "g_idx")]
    weight, zeros, scales = map(stored.tensors.get, (name, *pieces[:2]))
    unknown = Packed(f"{module}.weight", "", None, has_scale=scales is not None, pieces=pieces)
    if not (weight and zeros and scales):
        return unknown
    if any(len(t.shape) != 2 or not t.numel for t in (weight, zeros, scales)):
        return unknown
    groups, outputs = scales.shape
    bits, remainder = divmod(zeros.shape[1] * 32, outputs)
    if remainder or not 0 < bits <= 8 or zeros.shape[0] != groups:
        return unknown
    known = replace(unknown, bits=bits, groups=groups)
    if weight.shape[1] == outputs:
        return replace(known, method="gptq", shape=(outputs, weight.shape[0] * 32 // bits))
    if weight.shape[1] == zeros.shape[1]:
        return replace(known, method="awq", shape=(outputs, weight.shape[0]))
    return unknown
