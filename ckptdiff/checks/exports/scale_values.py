from __future__ import annotations

import math

import numpy as np

from ckptdiff.convert.quantized import Packed, unpack
from ckptdiff.core.names import brief, count
from ckptdiff.diagnosis import Case, Effects, Known, Rule
from ckptdiff.diagnosis.identity_blocks import identity_blocks
from ckptdiff.diagnosis.needs import EVERY_NAME, needs
from ckptdiff.diagnosis.shared_rules import export_again

WRONG = Rule(
    "scales-wrong",
    "error",
    "A quantized layer's scales give it no values that a trained model has.",
    "They are all zero, were stored as their inverses, were left at 1, or were never applied to "
    "the stored numbers. The model loads, and yields nonsense or NaN.",
    "None. Quantize the model again.",
)

_SAMPLED_VALUES = 1 << 14
_LARGEST, _SMALLEST = 16.0, 1e-4  # root mean squares; real layers have 0.005 to 2
_CAUSES = {
    "zero": "are all zero, which leaves no weights",
    "inverted": "seem to be stored as their inverses: the weights come out as large as {size:.3g}",
    "one": "are all 1, so the stored numbers pass for the weights",
    "large": "make the weights as large as {size:.3g}",
    "small": "seem never to have been applied to the stored numbers: the weights come out as small "
    "as {size:.3g}",
}


@needs(EVERY_NAME)
def check(case: Case) -> Effects:
    if case.is_adapter:
        return
    tensors = case.draft.tensors
    unreadable = [name for name in tensors if not case.values.readable(name)]
    layers = [
        layer
        for layer in ({} if unreadable else unpack(tensors, case.quantization, ()).packed).values()
        if layer.values and layer.scale in tensors
        if not any(name in case.known.values_explained for name in (layer.name, *layer.pieces))
    ]
    by_cause: dict[str, dict[str, float]] = {}
    for layer in layers:
        assert layer.values
        size = math.sqrt(np.square(layer.values.values(0, _SAMPLED_VALUES), dtype=float).mean())
        if cause := _cause(case, layer, size):
            by_cause.setdefault(cause, {})[str(layer.scale)] = size
    for cause, sizes in by_cause.items():
        if cause == "small" and 2 * len(sizes) <= len(layers):  # one layer may have faded
            continue
        yield Known(values_explained=sizes)
        for names in identity_blocks(case, sizes).values() if cause == "zero" else ():
            sizes = {name: size for name, size in sizes.items() if name not in names}
        if not sizes:
            continue
        effect = _CAUSES[cause].format(size=max(sizes.values()))
        yield WRONG.found(
            f"The scales of {count(len(sizes), 'layer')} {effect}: {brief(sizes)}.",
            export_again(case),
            tensors=sizes,
        )


def _cause(case: Case, layer: Packed, size: float) -> str | None:
    scales = case.draft.tensors[str(layer.scale)]
    scan = case.values.scans().get(str(layer.scale)) if size == 0 or size > 1 else None
    if size == 0:
        return "zero" if scan and scan.max_abs == 0 and not scan.non_finite else None
    # FP8 may be a plain cast of ordinary weights.
    if scan and scan.max_abs == 1 == scales.values(0, _SAMPLED_VALUES).min():
        return "one"
    if _LARGEST < size < math.inf:
        return "inverted" if np.median(scales.values(0, _SAMPLED_VALUES)) > 1 else "large"
    return "small" if size < _SMALLEST else None
