from __future__ import annotations

import re

from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice

APART = Rule(
    "fused-scales-differ",
    "warning",
    "Layers that servers fuse have different global scales.",
    "vLLM and TensorRT-LLM join q, k and v, or gate and up, into one FP4 matrix with one global "
    "scale. The parts that had another come out too large or too small.",
    "None. Quantize again with a release that shares the scale.",
)

_GLOBAL = re.compile(
    r"(.*)\.(?:([qkv]_proj)|gate_proj|up_proj|w1|w3)\.(?:weight_scale_2|weight_global_scale)"
)
_MOST_GROUPS = 256  # a model of experts has tens of thousands, all quantized alike


def check(case: Case) -> Effects:
    tensors = case.draft.tensors
    groups: dict[tuple[str, bool], list[str]] = {}
    for name, tensor in tensors.items():
        if (match := _GLOBAL.fullmatch(name)) and tensor.numel == 1 and case.values.readable(name):
            groups.setdefault((match[1], bool(match[2])), []).append(name)
    apart = [
        name
        for names in list(groups.values())[:_MOST_GROUPS]
        if len({float(tensors[name].values()[0]) for name in names}) > 1
        for name in names
    ]
    if apart:
        yield APART.found(
            f"Layers that servers fuse have different global scales: {brief(apart)}. vLLM keeps "
            "one for them all, which scales the others wrongly.",
            advice("quantize it again, with one global scale for q, k and v, and for gate and up"),
            tensors=apart,
        )
