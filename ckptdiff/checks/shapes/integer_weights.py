from __future__ import annotations

from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice

INTEGER = Rule(
    "integer-weights",
    "error",
    "A parameter that should hold floats is stored as integers.",
    "It was quantized and lost its scales, or was cast by mistake. transformers 5 converts the "
    "integers to floats as they are, without a warning.",
    "None: the scale is not in the checkpoint.",
    loses_values=True,
)


def check(case: Case) -> Effects:
    view, blueprint = case.view, case.blueprint
    exempt = {*blueprint.integers, *blueprint.buffers, *case.known.settled}
    integers = {
        name: dtype
        for name, tensor in case.draft.tensors.items()
        if (dtype := tensor.dtype).kind == "int"
        and name not in view.unpacked.pieces
        and name not in view.not_loaded
        and not exempt.intersection((name, view.load.model_name(name)))
    }
    if integers:
        kinds = " or ".join(sorted({dtype.name for dtype in integers.values()}))
        yield INTEGER.found(
            f"{brief(integers)} is stored as {kinds} where the model needs floats, and there is no "
            "scale to give those integers their meaning.",
            advice("use a copy from before the cast or the quantization"),
            tensors=integers,
        )
