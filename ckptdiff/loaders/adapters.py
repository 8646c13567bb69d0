"""PEFT's two spellings, and telling an adapter from the base that it was saved with."""

from __future__ import annotations

import re
from dataclasses import replace

from ckptdiff.checkpoint import Checkpoint, Part, is_optimizer
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.loaders.single_file import ready
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS
from ckptdiff.names import parent

PREFIX = "base_model.model."
LORA = re.compile(
    r"(?P<module>.+)\.(?P<piece>lora_(?:A|B|embedding_A|embedding_B|magnitude_vector))(?P<rest>(?:\.\w+)*)"
)

# In memory, the adapter's name follows each of its pieces.
_NAMED = re.compile(r"\.(lora_\w+|modules_to_save)\.(?!weight$|bias$)([\w-]+)(?=\.|$)")


def saved_spelling(name: str) -> str:
    """A state dict's name as save_pretrained writes it."""
    if "lora_" not in name and "modules_to_save" not in name:
        return name
    name = _NAMED.sub(lambda match: "" if match[1] == "modules_to_save" else f".{match[1]}", name)
    return name.replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")


def adapter_names(part: Part) -> set[str]:
    return {m[2] for name in part.tensors if "lora_" in name and (m := _NAMED.search(name))}


def is_adapter(checkpoint: Checkpoint, part_name: str) -> bool:
    if is_optimizer(part_name) or part_name == "base":
        return False
    part = checkpoint.part(part_name)
    if any(file.source.name in ADAPTER_WEIGHTS for file in part.files):
        return True
    if not part.tensors:
        return checkpoint.layout == "peft"
    has_config = ADAPTER_CONFIG in checkpoint.folder.files and checkpoint.config is None
    lora = [name for name in part.tensors if "lora_" in name and LORA.fullmatch(name)]
    # Some models have LoRA layers of their own, among all their other weights.
    return bool(lora) and (
        has_config or "base" in checkpoint.parts or 2 * len(lora) > len(part.tensors)
    )


def adapter_of(part: Part) -> Part:
    """The adapter in a PEFT model's full state dict; any other part as it is."""
    if not any(".base_layer." in name for name in part.tensors) or not adapter_names(part):
        return part
    # PEFT saves an adapted embedding whole, as its vocabulary may have grown.
    tables = {parent(parent(name)) for name in part.tensors if ".lora_embedding_A." in name}
    adapter = {
        name: tensor
        for name, tensor in part.tensors.items()
        if _NAMED.search(name) or name in part.trained or parent(parent(name)) in tables
    }
    return replace(part, tensors=adapter)


def split_off_base(checkpoint: Checkpoint) -> Checkpoint:
    """Where a PEFT model was saved whole, `model` becomes the adapter and `base` the rest."""
    whole = checkpoint.part()
    adapter = adapter_of(whole) if checkpoint.parts[0] == "model" else whole
    if adapter is not whole:
        base = {
            re.sub(r"\.(base_layer|original_module)\.", ".", name).replace(PREFIX, "", 1): tensor
            for name, tensor in whole.tensors.items()
            if not _NAMED.search(name)
        }
        rest = replace(whole, tensors=base)
        checkpoint.replace_parts({"model": ready(adapter), "base": ready(rest)})
        checkpoint.notices.append(
            "a PEFT model saved whole: took the adapter; --part base is the rest"
        )
    return checkpoint
