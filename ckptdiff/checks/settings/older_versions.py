from __future__ import annotations

import re

from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.config_fix import as_flags

VERSION = Rule(
    "version-dependent",
    "note",
    "The checkpoint is known to load differently on transformers 4.",
    "Every verdict holds for the installed release. Experts stored as one 3-D tensor are unknown "
    "to most 4.x models; `rope_parameters` is ignored by them, so they use their default base; and "
    "a list in `extra_special_tokens` stops their tokenizer. Where 4.x judges, each is an "
    "error.",
    "Only needed to use 4.x: save with `save_pretrained`, which writes experts one by one, and "
    "state the base the old way with `--set rope_theta=VALUE`. repair renames the list.",
)

_FUSED = re.compile(r"\.experts\.(gate_up|down)_proj$")
# These were published fused, and 4.x builds them so.
_FUSED_ON_V4 = ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_USUAL_BASE = 10_000


def check(case: Case) -> Effects:
    config, on_v4 = case.draft.config or {}, case.options.environment.has_transformers_4
    fused = [name for name in case.draft.tensors if _FUSED.search(name)]
    if fused and config.get("model_type") not in _FUSED_ON_V4:
        yield VERSION.found(
            f"Experts are stored fused ({brief(fused, 1)}); transformers 4 would initialise them "
            f"at random.",
            advice("for 4.x, load with transformers 5 and save with save_pretrained"),
            tensors=fused,
            severity="error" if on_v4 and case.has_model and case.view.load.missing else "note",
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
    settings = dict(case.side_files.json(_TOKENIZER_CONFIG) or {})
    if isinstance(extra := settings.pop("extra_special_tokens", None), list):
        message = (
            f"{_TOKENIZER_CONFIG} has extra_special_tokens as a list, which transformers 4 cannot "
            "read."
        )
        step = "rename that field to additional_special_tokens"
        if not on_v4 or settings.get("additional_special_tokens"):
            yield VERSION.found(
                message, advice(f"for 4.x, {step}"), severity="error" if on_v4 else "note"
            )
            return
        yield VERSION.found(
            message,
            lossless(step, "that is the same list's name in transformers 4, and 5 reads it too"),
            severity="error",
            mended=case.draft.with_files(
                {_TOKENIZER_CONFIG: settings | {"additional_special_tokens": extra}}
            ),
            about_files=[_TOKENIZER_CONFIG],
        )
