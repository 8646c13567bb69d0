"""A GGUF's tensors as a transformers model has them: what llama.cpp's converter did, undone."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import gguf

from ckptdiff.core.dtypes import FLOAT32, Array
from ckptdiff.core.rounding import Rounding
from ckptdiff.core.tensors import Cast, Computed, Joined, Tensor, crop, transposed, view

_ROTARY_ORDER = ("llama", "granite", "granitemoe", "olmo", "smollm3", "arcee")
_NORMS_PLUS_ONE = ("gemma", "gemma2", "gemma3")
_UNCHANGED = (
    "qwen2", "qwen3", "qwen2moe", "qwen3moe", "phi2", "phi3", "olmo2", "olmoe", "starcoder2",
)  # fmt: skip
KNOWN = (*_ROTARY_ORDER, *_NORMS_PLUS_ONE, *_UNCHANGED, "gpt2")
_MOST_LAYERS = 1024
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})(\..*)")
_FUSED = re.compile(
    r".*?(\d+)\.(\w+\.experts\.gate_up_proj|block_sparse_moe\.input_linear\.weight)"
)
_TEXT_MODEL = re.compile(r"(language|text)_model\.")


class LessOne(Computed):
    def __init__(self, base: Tensor) -> None:
        # Adding 1 cost the values their last bits.
        rounding = Rounding(base.dtype.name, 2.0**-23, absolute=2.0**-23)
        super().__init__(base.shape, 1, [base], rounding)

    def compute(self, first: int, stop: int) -> Array:
        return self.pieces[0].values(first, stop) - 1


@dataclass
class Restored:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)  # what the GGUF calls each
    no_place: list[str] = field(default_factory=list)  # the model's, which no GGUF would hold
    known: bool = True  # whether the converter's changes to this architecture are


def restore(
    tensors: dict[str, Tensor], metadata: dict[str, Any], like: dict[str, Tensor]
) -> Restored:
    """Under the names of `like`. A tensor that has none there keeps its own."""
    architecture = str(metadata.get("general.architecture"))
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    layers = [int(m[1]) + 1 for n in like if (m := re.search(r"\.(\d{1,9})\.", f".{n}"))]
    kind = numbers.get(architecture, gguf.MODEL_ARCH.LLAMA)
    names = gguf.get_tensor_name_map(kind, min(max(layers, default=0), _MOST_LAYERS))
    result, used = Restored(known=architecture in KNOWN), set()
    for name, wanted in like.items():
        places, expert = _places(name, names)
        if not places:
            result.no_place.append(name)
        elif (tensor := _assembled([tensors.get(place) for place in places], expert)) is not None:
            tensor = _undone(tensor, places[0], architecture, metadata)
            if tensor.numel == wanted.numel and _sizes(tensor) == _sizes(wanted):
                tensor = tensor if tensor.shape == wanted.shape else view(tensor, wanted.shape)
            result.tensors[name] = tensor
            result.labels[name] = " + ".join(places) + ("" if expert is None else f"[{expert}]")
            used.update(places)
    # The rotary factors are settings, which transformers computes from the config.
    left = {n: t for n, t in tensors.items() if n not in used and not n.startswith("rope_")}
    result.tensors |= {name: t for name, t in left.items() if name not in result.tensors}
    return result


def _sizes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size > 1]


def _places(name: str, names: gguf.TensorNameMap) -> tuple[list[str], int | None]:
    """The GGUF tensors that hold this one, and its place in them if it is one expert's."""
    name, expert = _TEXT_MODEL.sub("", name), None
    if name == "lm_head.weight":  # even where the converter drops it, as it takes it to be tied
        return ["output.weight"], None
    if match := _FUSED.fullmatch(name):
        return [f"blk.{match[1]}.ffn_{half}_exps.weight" for half in ("gate", "up")], None
    if match := _ONE_EXPERT.fullmatch(name):
        name, expert = match[1] + match[3], int(match[2])
    name += ".weight" * name.endswith("experts.down_proj")
    bare = re.sub(r"^(model\.)+", "", name)
    mixtral = bare.replace("block_sparse_moe.experts", "feed_forward.experts")
    for spelling in (name, f"model.{bare}", bare, f"transformer.{bare}", mixtral):
        if place := names.get_name(spelling, try_suffixes=(".weight", ".bias")):
            return [place], expert
    return [], None


def _assembled(found: list[Tensor | None], expert: int | None) -> Tensor | None:
    pieces = [piece for piece in found if piece is not None and piece.numel]
    if len(pieces) < len(found):
        return None
    first = pieces[0]
    if expert is not None:
        if len(first.shape) != 3 or expert >= first.shape[0]:
            return None
        return view(crop(first, (1, *first.shape[1:]), (expert,)), first.shape[1:])
    if len(pieces) == 1:
        return first
    alike = len(first.shape) == 3 and all(piece.shape == first.shape for piece in pieces)
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = [Cast(piece, FLOAT32) for piece in pieces]
    return Joined(pieces, 1) if alike else None


def _undone(tensor: Tensor, place: str, architecture: str, metadata: dict[str, Any]) -> Tensor:
    if architecture in _NORMS_PLUS_ONE and place.endswith("norm.weight"):
        return LessOne(tensor)
    if architecture == "gpt2" and place.startswith("blk.") and len(tensor.shape) == 2:
        return transposed(tensor)
    if architecture in _ROTARY_ORDER and (match := re.search(r"\.attn_([qk])\.", place)):
        heads = metadata.get(f"{architecture}.attention.head_count")
        if match[1] == "k":
            heads = metadata.get(f"{architecture}.attention.head_count_kv", heads)
        if type(heads) is int and heads > 0 and tensor.shape and not tensor.shape[0] % (2 * heads):
            # llama.cpp rotates neighbouring rows, and transformers a head's two halves.
            half, row = tensor.shape[0] // heads // 2, tensor.numel // tensor.shape[0]
            halves = view(tensor, (heads, 2, half, row), 0, (2 * half * row, row, 2 * row, 1))
            return view(halves, tensor.shape)
    return tensor


def without_a_place(architecture: str, names: Iterable[str]) -> list[str]:
    """Stored names that the package does not list for this architecture."""
    kind = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    # The rotary table is listed only so that converters can skip it.
    listed = set(gguf.MODEL_TENSORS[kind]) - {gguf.MODEL_TENSOR.ATTN_ROT_EMBD}
    places = {gguf.TENSOR_NAMES[each].format(bid=0, xid=0) for each in listed}
    return [
        name
        for name in names
        if re.sub(r"^blk\.\d+", "blk.0", name).rpartition(".")[0] not in places
        if not name.startswith(("rope_", "cls")) and not re.search(r"ffn_\w+\.\d+\.", name)
    ]
