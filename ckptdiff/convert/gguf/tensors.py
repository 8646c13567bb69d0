"""A GGUF's tensors as a transformers model has them: what llama.cpp's converter did, undone."""

from __future__ import annotations

import re
from collections.abc import Iterable

import gguf
import numpy as np

from ckptdiff.containers.recipes import Unread
from ckptdiff.convert.converter import Conversion, Example
from ckptdiff.convert.gguf.metadata import EMBEDDING, HEAD, NORMS_PLUS_ONE, ROTARY_ORDER, Metadata
from ckptdiff.convert.gguf.settings import skipped_positions
from ckptdiff.core.dtypes import FLOAT32, Array
from ckptdiff.core.names import brief, is_constant, plain_name
from ckptdiff.core.rounding import Rounding
from ckptdiff.core.tensors import Cast, Computed, Joined, Tensor, crop, transposed, view

_MOST_LAYERS = 1024
_CLASSIFIER = "cls.output"
_POSITIONS = "position_embd.weight"
_COARSEST_ERROR = 0.5  # of any quantized type, in relative L2
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})(\..*)")
_FUSED = re.compile(
    r".*?(\d+)\.(\w+\.experts\.gate_up_proj|block_sparse_moe\.input_linear\.weight)"
)
_SHARED_EXPERT = re.compile(r".*?(\d+)\.shared_mlp\.input_linear\.weight")
_TEXT_MODEL = re.compile(r"(language|text)_model\.|^(ro|distil)?berta?\.")


class LessOne(Computed):
    def __init__(self, base: Tensor) -> None:
        # Adding 1 cost the values their last bits.
        rounding = Rounding(base.dtype.name, 2.0**-23, absolute=2.0**-23)
        super().__init__(base.shape, 1, [base], rounding)

    def compute(self, first: int, stop: int) -> Array:
        return self.pieces[0].values(first, stop) - 1


def restore(stored: dict[str, Tensor], metadata: Metadata, like: Example) -> Conversion:
    """Under the names of `like`. A tensor that has none there keeps its own."""
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    layers = [int(m[1]) + 1 for n in like.tensors if (m := re.search(r"\.(\d{1,9})\.", f".{n}"))]
    kind = numbers.get(metadata.architecture, gguf.MODEL_ARCH.LLAMA)
    names = gguf.get_tensor_name_map(kind, min(max(layers, default=0), _MOST_LAYERS))
    homes = {name: _places(plain_name(name), names) for name in (*like.tensors, *like.left_out)}
    shapes = {homes[n][0][0]: t.shape for n, t in like.tensors.items() if homes[n][0]}
    stored = _with_qkv_apart(stored, shapes)
    tensors, labels, left_out, dropped = {}, {}, {}, []
    for name, wanted in like.tensors.items():
        places, expert = homes[name]
        pieces = [stored.get(place) for place in places]
        if unread := next((piece for piece in pieces if isinstance(piece, Unread)), None):
            left_out[name] = f"they are {unread.reason}"
        elif "pooler" in name and metadata.architecture == "bert" and not any(pieces):
            dropped.append(name)
        elif not (places or is_constant(name, wanted)):
            left_out[name] = "a GGUF of this kind does not store them"
        elif places and (tensor := _assembled(pieces, expert)) is not None:
            tensor = _undone(tensor, places[0], metadata)
            if places == [_POSITIONS] and (skipped := skipped_positions(metadata, like.config)):
                tensor = _with_first_rows(tensor, wanted, skipped)
            if tensor.numel == wanted.numel and _sizes(tensor) == _sizes(wanted):
                tensor = tensor if tensor.shape == wanted.shape else view(tensor, wanted.shape)
            tensors[name] = tensor
            labels[name] = " + ".join(places) + ("" if expert is None else f"[{expert}]")
    used = {p for n in (*tensors, *left_out, *like.left_out) for p in homes[n][0]}
    if _is_cut_from_the_head(stored, metadata):
        used.add(f"{_CLASSIFIER}.weight")
    # The rotary factors are settings, which transformers computes from the config.
    tensors |= {n: t for n, t in stored.items() if n not in used and not n.startswith("rope_")}
    stand_ins = {name: like.tensors[name] for name in left_out if not homes[name][0]}
    if "lm_head.weight" in like.tensors.keys() - tensors.keys() and EMBEDDING in stored:
        stand_ins["lm_head.weight"] = stored[EMBEDDING]  # as llama.cpp does
    losses = []
    if dropped and "classifier.weight" in tensors:
        losses.append(
            f"llama.cpp's converter leaves out {brief(dropped)}, which the classifier reads, so "
            "the GGUF gives other scores than its source"
        )
        left_out |= dict.fromkeys(dropped, "llama.cpp's converter leaves them out")
        stand_ins |= {name: like.tensors[name] for name in dropped}
        dropped = []
    unknown = f"ckptdiff does not know what llama.cpp's converter does to {metadata.architecture}"
    return Conversion(
        tensors | {name: like.tensors[name] for name in dropped},
        {},
        labels,
        left_out,
        stand_ins,
        None if metadata.is_known else unknown,
        notices=[f"llama.cpp has no use for {brief(dropped)}, so no GGUF holds it"]
        if dropped
        else [],
        losses=losses,
    )


def _with_qkv_apart(
    stored: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """The converter's --fuse-qkv joins what the model has apart. `shapes` are the model's."""
    tensors = dict(stored)
    for name, fused in stored.items():
        parts = [name.replace(".attn_qkv.", f".attn_{each}.") for each in "qkv"]
        if name in shapes or not all(part in shapes and shapes[part] for part in parts):
            continue
        heights = [shapes[part][0] for part in parts]
        if isinstance(fused, Unread):
            tensors |= dict.fromkeys(parts, tensors.pop(name))
        elif fused.shape[:1] == (sum(heights),):
            del tensors[name]
            for n, part in enumerate(parts):
                tensors[part] = crop(fused, (heights[n], *fused.shape[1:]), (sum(heights[:n]),))
    return tensors


def _with_first_rows(tensor: Tensor, whole: Tensor, rows: int) -> Tensor:
    """No token of a text has those positions, so the source's own rows fill the gap."""
    if len(whole.shape) != 2 or tensor.shape != (whole.shape[0] - rows, whole.shape[1]):
        return tensor
    return Joined([Cast(crop(whole, (rows, whole.shape[1])), tensor.dtype), tensor])


def _is_cut_from_the_head(stored: dict[str, Tensor], metadata: Metadata) -> bool:
    """A reranker's classifier is the output layer's rows for its labels, such as yes and no."""
    classifier = stored.get(f"{_CLASSIFIER}.weight")
    head = stored.get(HEAD) or stored.get(EMBEDDING)
    labels, tokens = metadata.stated("classifier.output_labels"), metadata.tokens
    if not (classifier and head and isinstance(labels, list) and head.shape[:1] == (len(tokens),)):
        return False
    if classifier.shape != (len(labels), *head.shape[1:]) or any(n not in tokens for n in labels):
        return False
    rows = np.concatenate([head.matrix(n, n + 1) for n in map(tokens.index, labels)])
    return bool(np.linalg.norm(classifier.array() - rows) <= _COARSEST_ERROR * np.linalg.norm(rows))


def _sizes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size > 1]


def _places(name: str, names: gguf.TensorNameMap) -> tuple[list[str], int | None]:
    """The GGUF tensors that hold this one, and its place in them if it is one expert's."""
    name, expert = _TEXT_MODEL.sub("", name), None
    if name == "lm_head.weight":  # even where the converter drops it, as it takes it to be tied
        return [HEAD], None
    if name in ("classifier.weight", "classifier.bias"):
        return [name.replace("classifier", _CLASSIFIER)], None
    if match := _SHARED_EXPERT.fullmatch(name):
        return [f"blk.{match[1]}.ffn_{half}_shexp.weight" for half in ("gate", "up")], None
    if match := _FUSED.fullmatch(name):
        return [f"blk.{match[1]}.ffn_{half}_exps.weight" for half in ("gate", "up")], None
    if match := _ONE_EXPERT.fullmatch(name):
        name, expert = match[1] + match[3], int(match[2])
    name += ".weight" if name.endswith(("experts.down_proj", "layer_scalar")) else ""
    name = name.replace("e_score_correction_bias", "e_score_correction.bias")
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
    alike = len(first.shape) in (2, 3) and all(piece.shape == first.shape for piece in pieces)
    if len({piece.dtype for piece in pieces}) > 1:
        pieces = [Cast(piece, FLOAT32) for piece in pieces]
    return Joined(pieces, len(first.shape) - 2) if alike else None


def _undone(tensor: Tensor, place: str, metadata: Metadata) -> Tensor:
    architecture = metadata.architecture
    if architecture in NORMS_PLUS_ONE and place.endswith("norm.weight"):
        return LessOne(tensor)
    if architecture == "gpt2" and place.startswith("blk.") and len(tensor.shape) == 2:
        return transposed(tensor)
    if architecture in ROTARY_ORDER and (match := re.search(r"\.attn_([qk])\.", place)):
        shared = metadata.stated("attention.head_count_kv") if match[1] == "k" else None
        heads = shared or metadata.stated("attention.head_count")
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
    listed.add(gguf.MODEL_TENSOR.ATTN_QKV)  # newer builds take q, k and v fused
    places = {gguf.TENSOR_NAMES[each].format(bid=0, xid=0) for each in listed}
    return [
        name
        for name in names
        if re.sub(r"^blk\.\d+", "blk.0", name).rpartition(".")[0] not in places
        if not name.startswith(("rope_", "cls")) and not re.search(r"ffn_\w+\.\d+\.", name)
    ]
