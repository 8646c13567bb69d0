from __future__ import annotations

from ckptdiff.core.config_edits import flat_fields, leaf
from ckptdiff.core.dtypes import BY_NAME
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule
from ckptdiff.diagnosis.config_fix import config_fix

OVERFLOW = Rule(
    "dtype-overflow",
    "error",
    "Stored values are too large for the dtype that the config names.",
    "from_pretrained casts to the config's dtype, and float16 ends at 65,504: larger weights "
    "become infinite as they load.",
    "repair sets the config's dtype to the one that the tensors are stored in.",
)

_FIELDS = ("dtype", "torch_dtype")


def check(case: Case) -> Effects:
    config = case.draft.config or {}
    dtype = BY_NAME.get(str(config.get("dtype") or config.get("torch_dtype")))
    if dtype is None or dtype.kind != "float":
        return
    too_large = {
        name: scan.max_abs
        for name, scan in case.values.scans().items()
        if scan.max_abs > dtype.format.largest
        and dtype.overflows(scan.max_abs)
        and _is_cast(case, name)
    }
    if too_large:
        stored = max((case.draft.tensors[name].dtype for name in too_large), key=lambda d: d.bits)
        fields = [
            f for f, v in flat_fields(config).items() if leaf(f) in _FIELDS and v == dtype.name
        ]
        fix, fixed = config_fix(
            case, dict.fromkeys(fields, stored.name), "the values then load as they are stored"
        )
        yield OVERFLOW.found(
            f"{brief(too_large)} reaches {max(too_large.values()):.6g}, but {case.config_name} "
            f"asks for {dtype}, which ends at {dtype.format.largest:.6g}. Loading in that dtype "
            "makes those values infinite.",
            fix,
            tensors=too_large,
            fixed=fixed,
        )


def _is_cast(case: Case, name: str) -> bool:
    if not case.has_model:
        return name.endswith("weight")
    place = case.view.load.model_name(name)
    kept = any(f".{module}." in f".{place}." for module in case.blueprint.kept_in_float32)
    return place in case.blueprint.shapes and place not in case.blueprint.buffers and not kept
