from __future__ import annotations

from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice

NEGATIVE = Rule(
    "variance-negative",
    "error",
    "A normalisation layer's running variance is negative.",
    "Training cannot make it so; extrapolating between models, or noise added to every tensor, "
    "can. In eval mode the layer takes its square root, and the output is NaN.",
    "None: clamping would invent statistics. Estimate them again, with forward passes in train "
    "mode.",
    loses_values=True,
)
_EPSILON = 1e-5  # BatchNorm's default, which is added before the root is taken
_MOST_CHANNELS = 1 << 24


def check(case: Case) -> Effects:
    negative = [
        name
        for name, tensor in case.draft.tensors.items()
        if name.endswith(("running_var", "moving_variance")) and tensor.dtype.kind == "float"
        if tensor.numel <= _MOST_CHANNELS and case.values.readable(name)
        if (tensor.values() < -_EPSILON).any()
    ]
    if negative:
        yield NEGATIVE.found(
            f"{brief(negative)} holds negative variances, so in eval mode the output is NaN.",
            advice("use another copy, or estimate the statistics again in train mode"),
            tensors=negative,
        )
