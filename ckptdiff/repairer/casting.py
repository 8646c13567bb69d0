"""Storing the weights in another dtype, on request."""

from __future__ import annotations

from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.dtypes import DType
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.libraries import TRANSFORMERS, library_of
from ckptdiff.core.names import brief
from ckptdiff.core.tensors import Cast, Tensor
from ckptdiff.diagnosis import Case


def cast_weights(case: Case, dtype: DType) -> None:
    if case.quantization:
        raise CkptdiffError("--dtype cannot be applied to a quantized checkpoint")
    exempt = case.blueprint.kept_in_float32 if case.has_model else []
    tensors = {
        name: tensor
        for name, tensor in case.draft.tensors.items()
        if tensor.dtype.is_plain_float and tensor.dtype != dtype
        if not any(f".{module}." in f".{name}." for module in exempt)
    }
    at_risk = {n for n, t in tensors.items() if t.dtype.format.largest > 2 * dtype.format.largest}
    too_large = {
        n: s.max_abs for n, s in case.values.scans(at_risk).items() if dtype.overflows(s.max_abs)
    }
    if too_large:
        raise CkptdiffError(
            f"{brief(too_large)} reaches {max(too_large.values()):.6g}, which overflows {dtype}; "
            "keep float32, or use bfloat16"
        )
    casts: dict[object, Tensor] = {}  # tied copies stay one tensor
    draft = case.draft.with_tensors(
        {name: casts.setdefault(t.identity(), Cast(t, dtype)) for name, t in tensors.items()}
    )
    if draft.config is not None and library_of(draft.config) is TRANSFORMERS:
        fields = [f for f in flat_fields(draft.config) if leaf(f) in ("dtype", "torch_dtype")]
        draft = draft.with_config(dict.fromkeys(fields or ["dtype"], dtype.name))
    case.draft = draft
