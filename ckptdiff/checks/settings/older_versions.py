"""What transformers 5 saves in the weights and the config, and 4.x does not read."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.backends import Environment
from ckptdiff.core.config_edits import edited, flat_fields
from ckptdiff.core.names import brief, listing
from ckptdiff.core.releases import edits_for_v4, release_of
from ckptdiff.diagnosis import Case, Effects, advice
from ckptdiff.diagnosis.config_fix import as_flags, config_fix, shown
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.shared_rules import VERSION
from ckptdiff.model import Model

_FUSED = re.compile(r"\.experts\.(gate_up|down)_proj$")
# These were published fused, and 4.x builds them so.
_FUSED_ON_V4 = ("gpt_oss", "llama4", "llama4_text", "qwen3_vl_moe", "qwen3_vl_moe_text")
_USUAL_BASE = 10_000


@needs(TRANSFORMERS)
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
    edits = edits_for_v4(config)
    unusual = {field: value for field, value in edits.items() if value not in (_USUAL_BASE, 1.0)}
    if unusual and not (on_v4 and case.has_model):
        yield VERSION.found(
            f"The config states {listing(list(unusual))} only as transformers 5 spells it. 4.x "
            "would load the model with its defaults, and no warning.",
            advice(
                f"for 4.x, repair with --python and that environment, or with {as_flags(edits)}"
            ),
        )


@needs(TRANSFORMERS)
def check_config(case: Case) -> Effects:
    """Before the tensors are checked against the config, which 4.x may have misread."""
    if not (case.options.environment.has_transformers_4 and case.draft.config and case.has_model):
        return
    saved, edits = case.model, edits_for_v4(case.draft.config)
    if edits and (meant := saved.for_this_release.fields) != saved.fields:
        facts = [
            f"{field} {shown(saved.fields.get(field))} in place of {shown(value)}"
            for field, value in meant.items()
            if saved.fields.get(field) != value
        ]
        fix, fixed = config_fix(
            case, edits, "those are the same settings as 4.x spells them, and it then reads them"
        )
        yield VERSION.found(
            f"{case.view.backend.library} ignores how transformers 5 spelled the config, and takes "
            f"{listing(facts, 5)}. The model loads without a warning, and computes something else.",
            fix,
            severity="error",
            fixed=fixed,
        )
    newer = release_of(saved.config.get("transformers_version")) >= (5,)
    if newer and case.options.environment.python and (lost := _lost_on_the_way(case, saved)):
        yield VERSION.found(
            f"{case.view.backend.library} has no setting for {listing(lost, 5)}, so it may compute "
            "something else than the release that saved the model.",
            advice("compare the two environments' outputs, or serve it with transformers 5"),
            severity="warning",
        )


def _lost_on_the_way(case: Case, saved: Model) -> list[str]:
    """Hands what the older release reads back to this one, which must find the same model."""
    home = Environment(cache=saved.environment.remembers)
    if home.has_transformers_4:
        return []
    kept = {f: v for f, v in flat_fields(saved.config or {}).items() if "token_id" in f}
    kept |= {"architectures": [case.blueprint.class_name], **case.model.fields}
    meant = replace(saved, environment=home).fields
    returned = replace(saved, environment=home, config=edited({}, kept)).fields
    return [f"{f} {shown(value)}" for f, value in meant.items() if returned.get(f) != value]
