"""A PEFT adapter folder, from save_pretrained or from Trainer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part, is_optimizer
from ckptdiff.core.files import Folder
from ckptdiff.core.names import natural_sorted
from ckptdiff.loaders.layouts.loose_files import weight_files
from ckptdiff.loaders.runs import is_numbered, numbered_folders
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.loaders.training_files import folder_checkpoint, format_of, writer_of
from ckptdiff.loaders.weight_sets import ADAPTER_WEIGHTS, FSDP_WEIGHTS, read_weight_set


def open_folder(folder: Folder) -> Checkpoint | None:
    notices = []
    named = _named_adapters(folder)
    if holds_adapter(folder):
        paths = {"model": _weights_name(folder)}
    elif named and not numbered_folders(folder) and set(weight_files(folder)) <= {FSDP_WEIGHTS}:
        first = min(named, key=lambda name: name == "ref")  # DPO's frozen reference
        paths = {"model": named.pop(first)}
        notices.append(f"took the adapter named {first}")
    else:
        return None
    for name, path in named.items():
        taken = name in ("model", "base") or is_optimizer(name)
        paths[f"adapter_{name}" if taken else name] = path
    openers: dict[str, Callable[[], Part]] = {
        name: partial(read_weight_set, folder, path) for name, path in paths.items()
    }
    checkpoint = folder_checkpoint(folder, format_of(folder, formats.PEFT), openers)
    checkpoint.notices += notices
    return checkpoint


def holds_adapter(folder: Folder) -> bool:
    return any(name in folder.files for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))


def _weights_name(folder: Folder) -> str:
    return next((name for name in ADAPTER_WEIGHTS if name in folder.files), ADAPTER_WEIGHTS[0])


def _named_adapters(folder: Folder) -> dict[str, str]:
    """PEFT gives each adapter that is not called "default" a subfolder, with no training state."""
    if not (holds_adapter(folder) or writer_of(folder) or "README.md" in folder.files):
        return {}  # not the folder of one save, which always has PEFT's model card
    children = {name: folder.folders[name] for name in natural_sorted(folder.folders)}
    return {
        name: f"{name}/{_weights_name(child)}"
        for name, child in children.items()
        if not (is_numbered(child) or child.is_link)
        and holds_adapter(child)
        and not writer_of(child)
    }
