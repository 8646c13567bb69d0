"""What the layouts share: cutting fused matrices, and the config of a Llama-like decoder."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.core.config_edits import Edits, without
from ckptdiff.core.errors import NeedsBase, Unsupported
from ckptdiff.core.tensors import Joined, Tensor, stretch

Tensors = dict[str, Tensor]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_SPELLED_ANEW = ("rope_parameters", "rope_scaling", "rope_theta", "num_local_experts")
_NOT_THIS_MODELS = ("quantization_config", "auto_map", "torch_dtype", "_name_or_path")
_MOST_SLICES = 1 << 16


@dataclass(frozen=True)
class Translated:
    tensors: Tensors
    config: Config
    unrecorded: dict[str, str] = field(default_factory=dict)  # as in Translation
    borrowed: Collection[str] = ()
    padded_rows: int | None = None


@dataclass(frozen=True)
class Layout:
    recognises: Callable[[Tensors, Config], bool]
    writer: Callable[[Tensors], str]
    # From the stored tensors, another model's config, and what --set gives. It raises Unsupported.
    convert: Callable[[Tensors, Checkpoint, Config, Edits], Translated]
    in_model_folder: bool = False


def rows(tensor: Tensor, start: int, count: int) -> Tensor:
    return stretch(tensor, (count, *tensor.shape[1:]), start * math.prod(tensor.shape[1:]))


def unstacked(tensor: Tensor) -> list[Tensor]:
    if len(tensor.shape) < 2 or tensor.shape[0] > _MOST_SLICES:
        raise Unsupported(f"a stack of layers or experts has the shape {list(tensor.shape)}")
    size = math.prod(tensor.shape[1:])
    return [stretch(tensor, tensor.shape[1:], n * size) for n in range(tensor.shape[0])]


def halves(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if not tensor.shape or tensor.shape[0] % 2:
        raise Unsupported(f"a fused gate and up has the shape {list(tensor.shape)}")
    half = tensor.shape[0] // 2
    return rows(tensor, 0, half), rows(tensor, half, half)


@dataclass(frozen=True)
class Heads:
    queries: int
    groups: int  # each has one key and one value
    size: int

    @staticmethod
    def of(settings: Config) -> Heads:
        queries, width = settings.get("num_attention_heads"), settings.get("hidden_size")
        if not (_is_count(queries) and _is_count(width)):
            raise NeedsBase("it does not record its heads; give its base with --against")
        assert queries and width
        groups = settings.get("num_key_value_heads") or queries
        size = settings.get("head_dim") or width // queries
        if not (_is_count(groups) and _is_count(size)) or queries % groups:
            raise Unsupported(f"its {queries} heads do not make {str(groups)[:20]} groups")
        return Heads(queries, groups, size)

    def require(self, tensor: Tensor, count: int) -> None:
        if tensor.shape[:1] != (count * self.size,):
            raise Unsupported(
                f"its attention has a matrix of {list(tensor.shape)}, which does not fit "
                f"{self.queries} heads of {self.size} in {self.groups} groups"
            )

    def unfused(self, fused: Tensor) -> dict[str, Tensor]:
        """Each group has its queries, then its key, then its value."""
        self.require(fused, self.queries + 2 * self.groups)
        each, own = fused.shape[0] // self.groups, self.size
        places = {"q": (0, each - 2 * own), "k": (each - 2 * own, own), "v": (each - own, own)}
        return {
            kind: Joined([rows(fused, n * each + start, count) for n in range(self.groups)])
            for kind, (start, count) in places.items()
        }


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= _MOST_SLICES


def family_of(tensors: Tensors, like: Config, otherwise: str = "llama") -> str:
    def has(part: str) -> bool:
        return any(part in name for name in tensors)

    if has(".experts.") and not has(".q_norm."):
        raise Unsupported("it has experts without Qwen3's norms of q and k")
    if has(".q_norm."):
        return "qwen3_moe" if has(".experts.") else "qwen3"
    if has(".q_proj.bias") and not has(".o_proj.bias"):
        return "qwen2"
    return str(like["model_type"]) if like.get("model_type") in ("llama", "mistral") else otherwise


def usable(like: Config, family: str) -> Config:
    """A config of another family lends nothing. --set alone gives one that has no type."""
    return like if like.get("model_type", family) == family else {}


def rope_of(config: Config) -> tuple[float | None, Config | None]:
    """The base and the scaling, in either release's spelling."""
    sections = (config.get(name) for name in ("rope_parameters", "rope_scaling"))
    stated = {k: v for each in sections if isinstance(each, dict) for k, v in each.items()}
    inner = stated.pop("rope_theta", None)
    is_plain = not stated or stated.get("rope_type", stated.get("type")) == "default"
    return config.get("rope_theta") or inner, None if is_plain else stated


def without_window(like: Config, length: object = None) -> Config:
    """For a run that had none. One that is longer than its sequences changed nothing in it."""
    window = like.get("sliding_window") if like.get("use_sliding_window", True) else None
    if type(window) is not int or (type(length) is int and length <= window):
        return like
    flag = {"use_sliding_window": False} if "use_sliding_window" in like else {}
    return without(like, ("layer_types",)) | {"sliding_window": None} | flag


def llama3_scaling(factor: object) -> Config:
    fixed = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        "rope_type": "llama3",
        "factor": factor,
        **fixed,
        "original_max_position_embeddings": 8192,
    }


def config_of(family: str, tensors: Tensors, recorded: Config, like: Config) -> Config:
    """What the checkpoint records or shows outranks `like`."""
    theta, scaling = rope_of(like)
    config = without(like, (*_SPELLED_ANEW, *_NOT_THIS_MODELS))
    config |= {"rope_scaling": scaling} | ({"rope_theta": theta} if theta else {})
    config |= {"model_type": family, "architectures": [_CLASSES[family]]} | _shown_by(tensors)
    config |= recorded
    if "model_type" not in like:  # a family's default ids are those of its first release
        config = dict.fromkeys(("bos_token_id", "eos_token_id")) | config
    heads = Heads.of(config)
    is_usual = heads.size * heads.queries == config["hidden_size"] and "qwen3" not in family
    if is_usual and not like.get("head_dim"):
        config.pop("head_dim", None)
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and len(kinds) != config.get("num_hidden_layers"):
        del config["layer_types"]
    if family == "mistral":
        config.setdefault("sliding_window", None)  # transformers' own default is 4,096
    return config


def _shown_by(tensors: Tensors) -> Config:
    if EMBEDDING not in tensors or len(tensors[EMBEDDING].shape) != 2:
        raise Unsupported("it has no embedding, so it may be one stage of a pipeline")
    table = tensors[EMBEDDING]
    shown: Config = {"vocab_size": table.shape[0], "hidden_size": table.shape[1]}
    shown["dtype"] = table.dtype.name
    dense = []
    for name, tensor in tensors.items():
        ending, size = name.split(".", 3)[-1], next(iter(tensor.shape), 0)
        if ending == "mlp.up_proj.weight":
            shown["intermediate_size"] = size
            dense.append(int(name.split(".")[2]))
        elif ending == "mlp.experts.0.up_proj.weight":
            shown["moe_intermediate_size"] = size
        elif ending == "mlp.gate.weight":
            shown["num_experts"] = size
        elif ending in ("self_attn.o_proj.bias", "mlp.down_proj.bias"):
            shown["attention_bias" if "attn" in ending else "mlp_bias"] = True
    if "num_experts" in shown:
        shown |= {"mlp_only_layers": sorted(dense), "decoder_sparse_step": 1}
    return shown
