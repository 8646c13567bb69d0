"""Tensor names: their order, their wrappers, and folding many into a few."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it would import numpy, which `ckptdiff --help` does not wait for
    from ckptdiff.core.tensors import Tensor

# Segments that only wrappers add. "module" is absent: models use it for real submodules too.
WRAPPERS = {
    "_orig_mod": "torch.compile",
    "_module": "Opacus",
    "_fsdp_wrapped_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "_forward_module": "Lightning",
    "_original_module": "Lightning Fabric",
}

# Parameters that older releases spelled otherwise.
OLD_SPELLINGS = {
    "gamma": "weight",
    "beta": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
# The modules in which PEFT keeps a layer of the base, or its trained copy.
_PEFT_LAYER = re.compile(r"(?:^|\.)(?:base_layer|token_adapter|modules_to_save\.[^.]+)(?=\.|$)")
# Constants that older releases of transformers and torch saved among the weights.
OLD_BUFFER = re.compile(
    r"(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|(cos|sin)_cached|_float_tensor"
    r"|relative_position_index|num_batches_tracked|(en|de)coder\.version"
    r"|EncDecAttention\.relative_attention_bias\.weight)$"
)
# Parts of a pre-trained model that most task classes do without.
SPARE_MODULE = re.compile(
    r"(^|\.)(pooler|seq_relationship|sop_classifier|mask_token|masked_spec_embed)(\.|$)"
)
_MOST_NESTED_LISTS = 16
_INDEX = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.:])")


def natural_key(name: str) -> list[str | int]:
    """Sorts layers.2 before layers.10."""
    parts: list[str | int] = list(re.split(r"([0-9]{1,18})", name))
    parts[1::2] = map(int, parts[1::2])
    return parts


def natural_sorted(names: Iterable[str]) -> list[str]:
    return sorted(names, key=natural_key)


def without_segments(name: str, segments: Iterable[str]) -> str:
    """Drop whole module segments. The last one names the tensor itself, and stays."""
    *modules, leaf = name.split(".")
    return ".".join([*(module for module in modules if module not in segments), leaf])


def unwrapped(name: str) -> str:
    """Without what is surely a wrapper's: `module` counts only at the start."""
    return re.sub(r"^(module\.)+", "", without_segments(name, WRAPPERS))


def plain_name(name: str) -> str:
    """Under which two saves of one tensor agree, whatever wrapped it or spelled it."""
    path, _, leaf = without_segments(name, (*WRAPPERS, "module")).rpartition(".")
    if leaf in OLD_SPELLINGS and path and (leaf.startswith("weight") or path.endswith("LayerNorm")):
        leaf = OLD_SPELLINGS[leaf]
    return f"{path}.{leaf}" if path else leaf


def is_constant(name: str, tensor: Tensor) -> bool:
    """A mask or a buffer that older releases saved among the weights."""
    is_mask = len(tensor.shape) > 3 and name.endswith("bias")
    return is_mask or bool(OLD_BUFFER.search(name)) or tensor.dtype.kind != "float"


def is_conv1d(model_type: object, name: str) -> bool:
    """GPT-2 and its kin keep a layer's inputs first, unlike nn.Linear."""
    kin = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
    return model_type in kin and ".c_" in name


def without_peft_layers(name: str) -> str:
    """The name that a module or a tensor had before PEFT wrapped it."""
    return _PEFT_LAYER.sub("", name).removeprefix(".")


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith(prefix + ".")


def pattern(name: str) -> str:
    """The name with every layer or expert number replaced by a star."""
    return _INDEX.sub("*", name)


def indices(name: str) -> list[int]:
    return [int(number) for number in _INDEX.findall(name)]


def numbered_children(names: Iterable[str]) -> dict[str, set[int]]:
    """For each list of modules that the names pass through, the numbers seen in it."""
    children: dict[str, set[int]] = {}
    for name in names:
        for match in islice(_INDEX.finditer(name), _MOST_NESTED_LISTS):
            children.setdefault(name[: match.start()].rstrip("."), set()).add(int(match[1]))
    return children


def ranges(numbers: Iterable[int]) -> str:
    """0, 1, 2, 5 as "0..2,5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(low) if low == high else f"{low}..{high}" for low, high in runs)


def fold(names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """Group names that differ only in their numbers, as (`layers.{0..31}.mlp`, members)."""
    groups: dict[tuple[str, ...], list[tuple[str, list[str]]]] = {}
    for name in names:
        parts = _INDEX.split(name)
        groups.setdefault(tuple(parts[::2]), []).append((name, parts[1::2]))
    folded = []
    for texts, members in groups.items():
        label = texts[0]
        for column, text in enumerate(texts[1:]):
            numbers = {member[1][column] for member in members}
            label += f"{{{ranges(map(int, numbers))}}}" if len(numbers) > 1 else numbers.pop()
            label += text
        folded.append((label, [name for name, _ in members]))
    return folded


def listing(items: Sequence[str], most: int = 3) -> str:
    """ "a, b and c", or "a, b, c and 5 more"."""
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def brief(names: Iterable[str], most: int = 3) -> str:
    """Tensor names for a sentence: folded, and cut off after a few."""
    return listing([label for label, _ in fold(natural_sorted(names))], most)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def as_list(given: Iterable[str]) -> list[str]:
    """An argument that takes several strings also takes a single one."""
    return [given] if isinstance(given, str) else list(given)


def flag(name: str, value: str) -> str:
    """An option for the user to paste, whose value may come from a stranger's file."""
    return f"{name}{'=' if value.startswith('-') else ' '}{shell_word(value)}"


def as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path


def command_line(*arguments: str, comment: str = "") -> str:
    """A call of ckptdiff for the user to paste. Paths must have gone through `as_argument`."""
    line = " ".join(map(shell_word, ["ckptdiff", *arguments]))
    return f"{line}   # {comment}" if comment else line


def option(name: str, path: str | None) -> list[str]:
    """The arguments that give a path to an option; none without a path."""
    return [name, as_argument(path)] if path else []


def shell_word(text: str) -> str:
    """Quoted so that it survives being printed, which escapes control characters."""
    if text.isprintable():
        return shlex.quote(text)
    try:
        raw = os.fsencode(text)
    except UnicodeEncodeError:
        raw = text.encode(errors="replace")
    plain = (chr(b) if 32 < b < 127 and b not in b"'\\!" else f"\\x{b:02x}" for b in raw)
    return f"$'{''.join(plain)}'"


def step_or_epoch(path: str) -> str:
    """What the number in a checkpoint's name counts."""
    name = os.path.basename(path)
    return "epoch" if "epoch" in name and not re.search("step|iter", name) else "step"


def pattern_of_digits(name: str) -> str:
    """What files of one numbered series have in common."""
    return re.sub(r"[0-9]+(\.[0-9]+)?", "*", name)
