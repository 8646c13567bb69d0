"""A GGUF's metadata beside the config fields that the converter takes it from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from zlib import crc32

from ckptdiff.convert.gguf.metadata import Metadata
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.tensors import Tensor

_ROPE = ("rope_scaling.{}", "rope_parameters.full_attention.{}", "rope_parameters.{}", "{}")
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
# What llama.cpp takes for an absent key.
_DEFAULTS = {"rope.freq_base": 10000.0, "embedding_scale": 1, "residual_scale": 1, "logit_scale": 1}
# Some architectures give these keys a meaning of their own, as DeepSeek's latent attention does.
_ONLY_IF_KNOWN = ("attention.head_count_kv", "attention.key_length", "rope.scaling")
_IN_THE_VOCABULARY = (
    ".tokens",
    ".merges",
    ".bos_token_id",
    ".eos_token_id",
    ".add_bos_token",
    ".chat_template",
)
_MOST_LISTED = 256
_LENGTH = "max_position_embeddings"
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_AS_TENSORS = {"llama3": "rope_freqs.weight", "longrope": "rope_factors_long.weight"}
# transformers rescales a dynamic one only beyond the trained length.
_SAME_ROPE = {"dynamic": "default", "su": "longrope", "mrope": "default", "None": "default"}
# What llama.cpp builds into an architecture, whatever the config said.
_NORMALISES_TOP_EXPERTS = {"qwen3moe": True, "qwen2moe": False, "olmoe": False}
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # that size scales its attention differently
_ACTIVATIONS = dict.fromkeys(("gemma", "gemma2", "gemma3", "gpt2", "phi2", "starcoder2"), "gelu")
_ACTIVATIONS |= {"bert": "gelu", "arcee": "relu2"}


@dataclass(frozen=True)
class Setting:
    """A field of the config, and the other value that llama.cpp will compute with."""

    field: str
    value: object
    key: str
    carried: bool = True  # whether a GGUF of this architecture can store it at all


def as_read(metadata: Metadata) -> Config:
    """The keys that change what it computes, with llama.cpp's defaults; less its Vocabulary's."""
    prefix = f"{metadata.architecture}."
    defaults = {prefix + key: value for key, value in _DEFAULTS.items() if metadata.is_known}
    elsewhere = (*_IN_THE_VOCABULARY, *([] if metadata.adds_end is None else [".add_eos_token"]))
    return defaults | {
        key: f"a list with the checksum {crc32(repr(value).encode()):08x}"
        if _is_long(value)
        else value
        for key, value in metadata.items()
        if key.startswith((prefix, "tokenizer.")) and not key.endswith(elsewhere)
    }


def _is_long(value: object) -> bool:
    return isinstance(value, list) and len(value) > _MOST_LISTED


def differing(metadata: Metadata, tensors: dict[str, Tensor], config: Config) -> list[Setting]:
    """`tensors` has the GGUF's own names."""
    section = "text_config." if isinstance(config.get("text_config"), dict) else ""
    fields = flat_fields(config)
    fields |= {name.removeprefix(section): value for name, value in fields.items()}
    if any(name.startswith("rope_scaling.") for name in fields):  # which then replaces them
        fields = {f: v for f, v in fields.items() if f.rpartition(".")[0] != "rope_parameters"}
    if skipped := skipped_positions(metadata, config):
        fields[_LENGTH] -= skipped
    found = [*_stored(metadata, tensors, fields), *_built_in(metadata, fields)]
    return [replace(each, field=section + each.field) for each in found]


def skipped_positions(metadata: Metadata, config: Config) -> int:
    """RoBERTa counts positions from after its pad id, and the converter cuts the rows before."""
    pad, length = config.get("pad_token_id"), config.get(_LENGTH)
    is_cut = metadata.architecture == "bert" and config.get("model_type") in _ROBERTAS
    return (
        pad + 1 if is_cut and type(pad) is int and type(length) is int and 0 <= pad < length else 0
    )


def _stored(metadata: Metadata, tensors: dict[str, Tensor], fields: Config) -> Iterator[Setting]:
    for key, names in _FIELDS.items():
        if key.startswith(_ONLY_IF_KNOWN) and not metadata.is_known:
            continue
        field = next((name for name in names if fields.get(name) is not None), None)
        value, wanted = _as_read(metadata, tensors, key), fields.get(field or "")
        if key == "rope.scaling.type":
            field, wanted = field or "rope_scaling.rope_type", _SAME_ROPE.get(str(wanted), wanted)
        if field and isinstance(value, (int, float, str)) and not _equal(value, wanted):
            value = float(f"{value:.7g}") if isinstance(value, float) else value
            yield Setting(field, value, f"{metadata.architecture}.{key}")


def _as_read(metadata: Metadata, tensors: dict[str, Tensor], key: str) -> object:
    value = metadata.stated(key)
    if key == "rope.scaling.type":
        value = next((kind for kind, name in _AS_TENSORS.items() if name in tensors), value)
        return "default" if value in (None, "none") else value
    if key == "rope.scaling.factor" and (table := tensors.get(_AS_TENSORS["llama3"])):
        return float(table.values(0, 1 << 12).max(initial=1))  # that of the slowest rotation
    if value is None and key == "attention.head_count_kv":
        return metadata.stated("attention.head_count")
    if value is None and key == "attention.scale":
        width, heads = map(metadata.stated, ("embedding_length", "attention.head_count"))
        return (heads / width) ** 0.5 if type(width) is type(heads) is int and width else None
    return _DEFAULTS.get(key) if value is None and metadata.is_known else value


def _built_in(metadata: Metadata, fields: Config) -> Iterator[Setting]:
    if not metadata.is_known:
        return
    architecture, layers = metadata.architecture, fields.get("layer_types")
    built: Config = {"norm_topk_prob": _NORMALISES_TOP_EXPERTS.get(architecture)}
    stated = str(fields.get("hidden_activation") or fields.get("hidden_act"))
    if (activation := _ACTIVATIONS.get(architecture, "silu")) not in stated.replace(
        "swish", "silu"
    ):
        built["hidden_activation" if fields.get("hidden_activation") else "hidden_act"] = activation
    has_pattern = metadata.stated("attention.sliding_window_pattern") is not None
    if isinstance(layers, list) and architecture in _FULL_ATTENTION_EVERY and not has_pattern:
        kinds = ["sliding_attention"] * (_FULL_ATTENTION_EVERY[architecture] - 1)
        kinds.append("full_attention")
        built["layer_types"] = [kinds[n % len(kinds)] for n in range(len(layers))]
    if architecture in _LAYERS_OF_27B:
        built["query_pre_attn_scalar"] = _attention_scalar(metadata)
    if architecture == "smollm3" and isinstance(rotates := fields.get("no_rope_layers"), list):
        built["no_rope_layers"] = [int((n + 1) % 4 > 0) for n in range(len(rotates))]
    window, length = fields.get("sliding_window"), fields.get(_LENGTH)
    slides = fields.get("use_sliding_window") is not False and (
        not isinstance(layers, list) or "sliding_attention" in layers
    )
    in_use = slides and type(window) is type(length) is int and window < length
    if in_use and metadata.stated("attention.sliding_window") is None:
        built["sliding_window"] = length
    for field, value in built.items():
        if value is not None and fields.get(field) not in (None, value):
            yield Setting(field, value, f"llama.cpp's {field} for {architecture}", carried=False)


def _attention_scalar(metadata: Metadata) -> object:
    if metadata.stated("block_count") != _LAYERS_OF_27B[metadata.architecture]:
        return metadata.stated("attention.key_length")
    width, heads = map(metadata.stated, ("embedding_length", "attention.head_count"))
    return width // heads if type(width) is type(heads) is int and heads else None


def _equal(value: float | str, wanted: object) -> bool:
    if isinstance(value, str) or not isinstance(wanted, (int, float)):
        return not isinstance(wanted, (str, int, float)) or value == wanted
    return math.isclose(value, wanted, rel_tol=1e-6)  # stored as float32
