from __future__ import annotations

import re
from collections import Counter
from typing import Any

from ckptdiff.core.names import brief, ranges
from ckptdiff.diagnosis import Case, Effects, Rule, Skipped
from ckptdiff.diagnosis.shared_rules import export_again
from ckptdiff.weights import gguf_settings

INCONSISTENT = Rule(
    "gguf-inconsistent",
    "error",
    "A GGUF's metadata contradicts its tensors.",
    "llama.cpp takes the layer count from the metadata and the vocabulary's size from the list of "
    "tokens, and refuses a file whose tensors do not match. A special id beyond the vocabulary is "
    "a warning, as llama.cpp falls back on a default.",
    "None: ckptdiff does not write GGUF. Verify the model that it came from, and convert that "
    "again.",
)

_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")
_MOST_LAYERS = 4096


def check(case: Case) -> Effects:
    metadata, tensors = case.checkpoint.gguf_metadata, case.draft.tensors
    if metadata is None or case.incomplete:
        return
    yield Skipped("llama.cpp's own load", "ckptdiff holds the tensors against the metadata instead")
    if metadata.get("general.type", "model") != "model":
        return
    for problem in (*_of_layers(metadata, list(tensors)), *_of_tables(case, metadata)):
        yield INCONSISTENT.found(f"{problem}, so llama.cpp refuses it.", export_again(case))
    tokens = len(gguf_settings.tokens_of(metadata))
    for key, value in metadata.items():
        if key.endswith("_token_id") and type(value) is int and 0 < tokens <= value < 2**31:
            message = f"{key} is {value:,}, but there are {tokens:,} tokens."
            yield INCONSISTENT.found(message, export_again(case), severity="warning")


def _of_layers(metadata: dict[str, Any], names: list[str]) -> list[str]:
    from ckptdiff.weights.llama_cpp import KNOWN  # the package takes a while to import

    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        return ["It names no general.architecture"]
    if architecture not in KNOWN:
        return []
    layers = [(int(match[1]), match[2]) for match in filter(None, map(_LAYER.fullmatch, names))]
    stored, key = {number for number, _ in layers}, f"{architecture}.block_count"
    stated = metadata.get(key)
    if type(stated) is not int or stated > _MOST_LAYERS or stored != set(range(stated)):
        return [f"{key} is {stated}, but the tensors are of the layers {ranges(stored) or 'none'}"]
    usual = [
        kind for kind, times in Counter(kind for _, kind in layers).items() if 2 * times >= stated
    ]
    if metadata.get(f"{architecture}.expert_count"):  # some layers may be dense
        usual = [kind for kind in usual if kind.startswith("attn")]
    wanted = {f"blk.{n}.{kind}" for n in stored for kind in usual if kind.endswith(".weight")}
    lost = (wanted | {"token_embd.weight"}).difference(names)
    return [f"It lacks {brief(lost)}"] if lost else []


def _of_tables(case: Case, metadata: dict[str, Any]) -> list[str]:
    tokens = len(gguf_settings.tokens_of(metadata))
    return [
        f"{name} has {table.shape[0]:,} rows for {tokens:,} tokens"
        for name in ("token_embd.weight",)
        if tokens and (table := case.draft.tensors.get(name)) and len(table.shape) == 2
        if table.shape[0] != tokens
    ]
