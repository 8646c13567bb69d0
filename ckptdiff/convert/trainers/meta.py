"""The names of Meta's Llama code, which Mistral and torchtitan use too."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.convert.trainers import decoder
from ckptdiff.convert.trainers.decoder import EMBEDDING, HEAD, Heads, Layout, Tensors, Translated
from ckptdiff.core.checkpoint import Checkpoint, Config
from ckptdiff.core.config_edits import Edits
from ckptdiff.core.errors import Unsupported
from ckptdiff.core.names import natural_sorted, unwrapped
from ckptdiff.core.tensors import Tensor, view
from ckptdiff.loaders.partitions.consolidated import PARAMS
from ckptdiff.loaders.side_files import json_object

_LAYER = re.compile(r"layers\.(\d{1,6})\.(.+)")
_EXPERTS = re.compile(r"(?:moe|feed_forward)\.(?:routed_)?experts\.(w\d+)(?:\.weight|_E..)?")
# Tables that are built anew, and the state that torchtitan saves beside the model's own names.
_NO_WEIGHTS = re.compile(
    r"rope\..*|freqs_cis|rope_cache|(train_state|dataloader|lr_scheduler)\..*|.*\.tokens_per_expert\w*"
)
_OUTSIDE = {
    "tok_embeddings.weight": EMBEDDING,
    "output.weight": HEAD,
    "lm_head.weight": HEAD,
    "norm.weight": "model.norm.weight",
}
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_MODULES = {
    **{f"attention.w{kind}": f"self_attn.{kind}_proj" for kind in "qkvo"},
    **{f"feed_forward.{old}": f"mlp.{new}" for old, new in _PROJECTIONS.items()},
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.router.gate": "mlp.gate",
    "moe.router.gate": "mlp.gate",
}
_FIELDS = {
    "dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads", "head_dim": "head_dim", "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta", "sliding_window": "sliding_window",
    "max_position_embeddings": "max_position_embeddings", "tied_embeddings": "tie_word_embeddings",
}  # fmt: skip
# The tensors show these, or they change nothing.
_OTHER_FIELDS = (
    "vocab_size", "hidden_dim", "multiple_of", "ffn_dim_multiplier", "use_scaled_rope",
    "max_seq_len", "max_batch_size",
)  # fmt: skip
_SETTINGS = ("num_attention_heads", "rope_theta", "rms_norm_eps")


def _own_name(name: str) -> str:
    """torchtitan saves the model under the key `model`."""
    return unwrapped(unwrapped(name).removeprefix("model."))


def _recognises(tensors: Tensors, config: Config) -> bool:
    plain = (_own_name(name) for name in tensors if name.endswith("attention.wo.weight"))
    return config.get("model_type") in (None, "llama", "mistral") and any(map(_LAYER.match, plain))


def _writer(tensors: Tensors) -> str:
    is_fused = any(".qkv_linear." in name for name in tensors)
    return "torchtitan" if is_fused else "Meta's Llama, Mistral or torchtitan"


def _convert(stored: Tensors, checkpoint: Checkpoint, like: Config, asked: Edits) -> Translated:
    return convert(stored, json_object(checkpoint.folder.files.get(PARAMS)), like)


def convert(stored: Tensors, params: Config, like: Config) -> Translated:
    params = params if "n_heads" in params else {}
    known = (*_FIELDS, *_OTHER_FIELDS)
    if other := next((n for n, value in params.items() if value and n not in known), None):
        raise Unsupported(f"its {PARAMS} has {other}, which ckptdiff does not convert")
    recorded = {new: params[old] for old, new in _FIELDS.items() if params.get(old) is not None}
    is_mistral = "hidden_dim" in params
    if params:
        recorded.setdefault("num_key_value_heads", params["n_heads"])
        recorded["head_dim"] = Heads.of(recorded).size
        # Llama 2 has its base in its code. Mistral's code has changed its own.
        recorded = ({} if is_mistral else {"rope_theta": 10000.0}) | recorded
    heads = Heads.of(recorded or like)
    found = {
        new: piece
        for name, tensor in stored.items()
        for new, piece in _renamed(_own_name(name), tensor, heads)
    }
    family = decoder.family_of(found, like, "mistral" if is_mistral else "llama")
    # Qwen3 rotates the two halves of a head, as transformers does.
    for name in () if "qwen3" in family else [n for n in found if re.search(r"\.[qk]_proj\.", n)]:
        heads.require(found[name], heads.queries if ".q_" in name else heads.groups)
        found[name] = _in_halves(found[name], heads.size)
    tensors, like = {n: found[n] for n in natural_sorted(found)}, decoder.usable(like, family)
    like = decoder.without_window(like) if params else like
    if "moe" in family and "norm_topk_prob" not in like:
        recorded["norm_topk_prob"] = True  # as in torchtitan's Qwen3
    unrecorded, borrowed = {}, [name for name in _SETTINGS if name not in recorded]
    if params:
        factor = (decoder.rope_of(like)[1] or {}).get("factor")
        is_scaled = params.get("use_scaled_rope")
        recorded["rope_scaling"] = decoder.llama3_scaling(factor) if is_scaled and factor else None
        borrowed += ["the rope factor"] if is_scaled else []
        if is_scaled and "max_position_embeddings" not in like:
            recorded.setdefault("max_position_embeddings", 131072)  # of all who have that scaling
        if is_scaled and not factor:
            what = "its rope factor, which is 8 for Llama 3.1, and 32 for Llama 3.2's 1B and 3B"
            unrecorded["rope_scaling.factor"] = what
    if not like.get("model_type"):
        recorded.setdefault("tie_word_embeddings", HEAD not in tensors)
        needed = {*borrowed, *(["num_experts_per_tok"] if "moe" in family else [])}
        unrecorded |= {n: f"its {n}" for n in sorted(needed) if " " not in n and n not in like}
    if not params:
        recorded["num_hidden_layers"] = len({n.split(".")[2] for n in tensors if ".layers." in n})
    return Translated(
        tensors, decoder.config_of(family, tensors, recorded, like), unrecorded, borrowed
    )


def _in_halves(tensor: Tensor, size: int) -> Tensor:
    """In each head the even rows come first, and then the odd ones."""
    if size % 2:
        raise Unsupported(f"its heads have {size} rows, which do not make pairs")
    count, width = tensor.shape[0] // size, tensor.numel // tensor.shape[0]
    strides = (size * width, width, 2 * width, 1)
    return view(view(tensor, (count, 2, size // 2, width), 0, strides), tensor.shape)


def _renamed(name: str, tensor: Tensor, heads: Heads) -> Iterator[tuple[str, Tensor]]:
    if name in _OUTSIDE:
        yield _OUTSIDE[name], tensor
    elif _NO_WEIGHTS.fullmatch(name):
        return
    elif (match := _LAYER.fullmatch(name)) and (pieces := _of_a_layer(match[2], tensor, heads)):
        yield from ((f"model.layers.{int(match[1])}.{k}.weight", t) for k, t in pieces.items())
    else:
        raise Unsupported(f"it has {name}, which ckptdiff does not convert")


def _of_a_layer(name: str, tensor: Tensor, heads: Heads) -> Tensors:
    """By their modules. Empty if it is not known."""
    if match := _EXPERTS.fullmatch(name):
        return {
            module.replace("mlp.", f"mlp.experts.{number}.", 1): piece
            for number, each in enumerate(decoder.unstacked(tensor))
            for module, piece in _of_a_layer(f"feed_forward.{match[1]}.weight", each, heads).items()
        }
    if name == "attention.qkv_linear.wqkv.weight":
        return {f"self_attn.{kind}_proj": each for kind, each in heads.unfused(tensor).items()}
    if name == "feed_forward.w13.weight" and tensor.shape[:1] == (2,):
        return dict(zip(("mlp.gate_proj", "mlp.up_proj"), decoder.unstacked(tensor), strict=True))
    module = _MODULES.get(name.replace(".qkv_linear.", ".").removesuffix(".weight"))
    return {module: tensor} if module else {}


LAYOUT = Layout(_recognises, _writer, _convert)
