"""A GGUF's metadata beside the config fields that the converter takes it from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields

_ROPE = ("rope_parameters.full_attention.{}", "rope_parameters.{}", "rope_scaling.{}", "{}")
# Each key, and the fields that it may come from; the first that the config has counts.
_FIELDS = {
    "block_count": ("num_hidden_layers", "n_layer"),
    "context_length": ("max_position_embeddings", "n_ctx", "n_positions"),
    "embedding_length": ("hidden_size", "n_embd"),
    "attention.head_count": ("num_attention_heads", "n_head"),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon"),
    "attention.sliding_window": ("sliding_window",),
    "attention.scale": ("attention_multiplier",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "rope.freq_base": tuple(each.format("rope_theta") for each in _ROPE),
    "rope.freq_base_swa": ("rope_parameters.sliding_attention.rope_theta", "rope_local_base_freq"),
    "rope.scaling.type": tuple(
        each.format(word) for word in ("rope_type", "type") for each in _ROPE[:3]
    ),
    "rope.scaling.factor": tuple(each.format("factor") for each in _ROPE[:3]),
    "rope.scaling.original_context_length": tuple(
        each.format("original_max_position_embeddings") for each in _ROPE
    ),
}
_LLAMA_CPP_THETA = 10000.0
_AS_TENSORS = {"llama3": "rope_freqs.weight", "longrope": "rope_factors_long.weight"}


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any  # as llama.cpp will take it
    field: str
    wanted: Any


def differing(metadata: dict[str, Any], tensors: Any, config: Config) -> list[Setting]:
    """`tensors` holds the GGUF's own names."""
    architecture, fields = metadata.get("general.architecture"), flat_fields(config)
    found = []
    for key, names in _FIELDS.items():
        spellings = (prefix + name for prefix in ("text_config.", "") for name in names)
        field = next((name for name in spellings if fields.get(name) is not None), None)
        value = metadata.get(f"{architecture}.{key}")
        if key == "rope.scaling.type":
            value = next((kind for kind, name in _AS_TENSORS.items() if name in tensors), value)
            value = "default" if value in (None, "none") else value
            if field is None:
                field = "text_config." * ("text_config" in config) + "rope_scaling.rope_type"
            # transformers rescales a dynamic one only beyond the trained length.
            same = {"dynamic": "default", "su": "longrope", "mrope": "default", "None": "default"}
            fields[field] = same.get(str(fields.get(field)), fields.get(field))
        elif key == "rope.scaling.factor" and (table := tensors.get(_AS_TENSORS["llama3"])):
            value = float(table.values(0, 1 << 12).max(initial=1))  # that of the slowest rotation
        elif key == "rope.freq_base" and value is None:
            value = _LLAMA_CPP_THETA
        if field and isinstance(value, (int, float, str)) and not _equal(value, fields[field]):
            value = float(f"{value:.7g}") if isinstance(value, float) else value
            found.append(Setting(f"{architecture}.{key}", value, field, fields[field]))
    return found


def between(ours: dict[str, Any], theirs: dict[str, Any]) -> list[Setting]:
    """The settings of the model in which two GGUFs differ."""
    keys = (
        key for key in {**theirs, **ours} if key.startswith(f"{ours.get('general.architecture')}.")
    )
    return [
        Setting(key, ours.get(key), key, theirs.get(key))
        for key in keys
        if ours.get(key) != theirs.get(key)
    ]


def _equal(value: Any, wanted: Any) -> bool:
    if isinstance(value, str) or not isinstance(wanted, (int, float)):
        return not isinstance(wanted, (str, int, float)) or value == wanted
    return math.isclose(value, wanted, rel_tol=1e-6)  # stored as float32


def tokens_of(metadata: dict[str, Any]) -> list[str]:
    tokens = metadata.get("tokenizer.ggml.tokens")
    return list(map(str, tokens)) if isinstance(tokens, list) else []
