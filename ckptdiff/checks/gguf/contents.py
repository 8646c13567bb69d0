from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection

from ckptdiff.convert.gguf.metadata import Metadata, metadata_of
from ckptdiff.core import formats
from ckptdiff.core.names import brief, ranges
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Effects, Rule
from ckptdiff.diagnosis.needs import EVERY_NAME, needs, stored_as
from ckptdiff.diagnosis.shared_rules import export_again

INCONSISTENT = Rule(
    "gguf-inconsistent",
    "error",
    "A GGUF's metadata contradicts its tensors.",
    "llama.cpp takes the layer count, the widths and the head counts from the metadata and the "
    "vocabulary's size from the list of tokens, and refuses a file whose tensors do not match. A "
    "special id beyond the vocabulary is a warning, as llama.cpp falls back on a default. So is a "
    "layer count in an architecture whose layers may be optional.",
    "None: ckptdiff does not write GGUF. Verify the model that it came from, and convert that "
    "again.",
)

_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")
_MOST_LAYERS = 4096
_REQUIRED = ("context_length", "embedding_length")
_WITH_LAYER_NORM = ("bert", "gpt2", "olmo", "phi2", "starcoder2")  # the others have RMSNorm
_WITHOUT_LAST_NORM = ("bert", "olmo")


@needs(stored_as(formats.GGUF), EVERY_NAME)
def check(case: Case) -> Effects:
    metadata, tensors = metadata_of(case.checkpoint), case.draft.tensors

    if metadata.get("general.type", "model") != "model":
        return
    from ckptdiff.convert.gguf.tensors import without_a_place  # gguf is slow to import

    architecture = metadata.get("general.architecture")
    problems = _of_tables(case, metadata)
    if not isinstance(architecture, str):
        problems.append("It names no general.architecture")
    elif metadata.is_known:
        strays = without_a_place(architecture, tensors)
        problems += _of_count(metadata, tensors) or _of_layers(metadata, tensors.keys() - strays)
        problems += _of_widths(metadata, tensors)[:1]
        if strays:
            yield INCONSISTENT.found(
                f"{architecture} has no place for {brief(strays)}. Unless it is newer than the "
                "installed gguf package, llama.cpp refuses it for a wrong number of tensors.",
                export_again(case),
                tensors=strays,
                severity="warning",
            )
    elif any(map(_LAYER.fullmatch, tensors)):
        for problem in _of_count(metadata, tensors):
            message = f"{problem}. Unless those layers are optional, llama.cpp refuses it."
            yield INCONSISTENT.found(message, export_again(case), severity="warning")
    for problem in problems:
        yield INCONSISTENT.found(f"{problem}, so llama.cpp refuses it.", export_again(case))
    tokens = len(metadata.tokens)
    for key, value in metadata.items():
        if key.endswith("_token_id") and type(value) is int and 0 < tokens <= value < 2**31:
            message = f"{key} is {value:,}, but there are {tokens:,} tokens."
            yield INCONSISTENT.found(message, export_again(case), severity="warning")


def _of_count(metadata: Metadata, names: Collection[str]) -> list[str]:
    stored = {int(match[1]) for match in filter(None, map(_LAYER.fullmatch, names))}
    stated = metadata.stated("block_count")
    if type(stated) is int and stated <= _MOST_LAYERS and stored == set(range(stated)):
        return []
    ahead = metadata.stated("nextn_predict_layers")
    return [
        f"{metadata['general.architecture']}.block_count is {stated}"
        + (
            f", with {ahead} for multi-token prediction, which fine-tunes do not save"
            if ahead
            else ""
        )
        + f", but the tensors are of the layers {ranges(stored) or 'none'}"
    ]


def _of_widths(metadata: Metadata, tensors: dict[str, Tensor]) -> list[str]:
    architecture = metadata["general.architecture"]
    epsilon = f"attention.layer_norm{'' if architecture in _WITH_LAYER_NORM else '_rms'}_epsilon"
    if absent := [key for key in (*_REQUIRED, epsilon) if metadata.stated(key) is None]:
        return [f"It has no {architecture}.{absent[0]}"]
    width, heads = metadata.stated("embedding_length"), metadata.stated("attention.head_count")
    # The key, the tensor and its axis, and how many of its entries each unit of the key takes.
    sizes = [("embedding_length", "token_embd.weight", 1, 1)]
    sizes += [("feed_forward_length", "blk.0.ffn_down.weight", 1, 1)]
    if type(width) is int and type(heads) is int and heads:
        head = metadata.stated("attention.key_length") or width // heads
        rotated = metadata.stated("rope.dimension_count")
        if architecture == "llama" and rotated not in (None, head):
            return [f"llama.rope.dimension_count is {rotated}, and a head has {head}"]
        shared = "_kv" if (metadata.stated("attention.head_count_kv") is not None) else ""
        sizes += [("attention.head_count", "blk.0.attn_q.weight", 0, head)]
        sizes += [(f"attention.head_count{shared}", "blk.0.attn_k.weight", 0, head)]
    return [
        f"{architecture}.{key} is {stated:,}, which asks for a size of {stated * unit:,} in "
        f"{name}; it is {list(tensor.shape)}"
        for key, name, axis, unit in sizes
        if type(stated := metadata.stated(key)) is int and type(unit) is int
        if (tensor := tensors.get(name)) and len(tensor.shape) == 2
        if tensor.shape[axis] != stated * unit
    ]


def _of_layers(metadata: Metadata, names: Collection[str]) -> list[str]:
    layers = [(int(match[1]), match[2]) for match in filter(None, map(_LAYER.fullmatch, names))]
    stated = metadata.stated("block_count")
    usual = [
        kind for kind, times in Counter(kind for _, kind in layers).items() if 2 * times >= stated
    ]
    if metadata.stated("expert_count"):  # some layers may be dense
        usual = [kind for kind in usual if kind.startswith("attn")]
    wanted = {
        f"blk.{n}.{kind}" for n in range(stated) for kind in usual if kind.endswith(".weight")
    }
    wanted |= set() if metadata.architecture in _WITHOUT_LAST_NORM else {"output_norm.weight"}
    lost = (wanted | {"token_embd.weight"}).difference(names)
    return [f"It lacks {brief(lost)}"] if lost else []


def _of_tables(case: Case, metadata: Metadata) -> list[str]:
    tokens = len(metadata.tokens)
    return [
        f"{name} has {table.shape[0]:,} rows for {tokens:,} tokens"
        for name in ("token_embd.weight", "output.weight")
        if tokens and (table := case.draft.tensors.get(name)) and len(table.shape) == 2
        if table.shape[0] != tokens
    ][:1]
