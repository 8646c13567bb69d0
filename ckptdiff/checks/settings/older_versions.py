from __future__ import annotations

import re

from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.config_fix import as_flags

VERSION = Rule(
    "version-dependent",
    "note",
    "The checkpoint is known to load differently on transformers 4.",
    "Every verdict holds for the installed release. Experts stored as one 3-D tensor are unknown "
    "to most 4.x models; `rope_parameters` is ignored by them, so they use their default base; and "
    "a list in `extra_special_tokens` stops their tokenizer. With 4.x installed, the ignored base "
    "is an error.",
    "Only needed to use 4.x: save with `save_pretrained`, which writes experts one by one, and "
    "state the base the old way with `--set rope_theta=VALUE`.",
)

_FUSED = re.compile(r"\.experts\.(gate_up|down)_proj$")
# These were published fused, and 4.x builds them so.
_FUSED_ON_V4 = ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text")
_USUAL_BASE = 10_000


def check(case: Case) -> Effects:
    config = case.draft.config or {}
    fused = [name for name in case.draft.tensors if _FUSED.search(name)]
    if fused and config.get("model_type") not in _FUSED_ON_V4:
        yield VERSION.found(
            f"Experts are stored fused ({brief(fused, 1)}); transformers 4 would initialise them "
            f"at random.",
            advice("for 4.x, load with transformers 5 and save with save_pretrained"),
            tensors=fused,
        )
    fields = flat_fields(config)
    for field, base in fields.items():
        old = field.replace("rope_parameters.", "")
        if not field.endswith("rope_parameters.rope_theta") or old in fields:
            continue
        in_use = case.blueprint.fields.get(old) if case.has_model else None  # only 4.x has it
        scaled = fields.get(field.replace("rope_theta", "rope_type"), "default") != "default"
        if scaled or base != (in_use or _USUAL_BASE):
            yield VERSION.found(
                f"The rotary settings (base {base}) are only in rope_parameters, which "
                f"transformers 4 ignores: it would load the model with its defaults, and no "
                f"warning.",
                advice(
                    f"for 4.x, repair with {as_flags({old: base})}"
                    + ", and set rope_scaling" * scaled
                ),
                severity="error" if in_use else "note",
            )
    if isinstance(
        (case.side_files.json("tokenizer_config.json") or {}).get("extra_special_tokens"), list
    ):
        yield VERSION.found(
            "tokenizer_config.json has extra_special_tokens as a list, which transformers 4 cannot "
            "read.",
            advice("for 4.x, rename that field to additional_special_tokens"),
        )
