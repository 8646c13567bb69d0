"""What from_pretrained was asked for, and what it left of the file's values."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .states import apart, sample_of

_UNRELATED, A_CAST = 0.5, 0.01  # in relative L2
_ANOTHER_FILE = (
    "subfolder",
    "variant",
    "revision",
    "gguf_file",
    "state_dict",
    "quantization_config",
)


def folder_of(name: object, options: Mapping[str, Any]) -> str | None:
    """On this machine. A hub model's is in the cache by now."""
    if not isinstance(name, (str, os.PathLike)):
        return None
    if os.path.isdir(name):
        return os.path.abspath(os.path.join(name, options.get("subfolder") or ""))
    hub = sys.modules.get("huggingface_hub")
    try:
        config = hub and hub.try_to_load_from_cache(os.fspath(name), "config.json")
    except ValueError:  # no hub id
        return None
    return os.path.dirname(config) if isinstance(config, str) else None


def weight_files(folder: str | None) -> list[str]:
    names = sorted(os.listdir(folder)) if folder and os.path.isdir(folder) else []
    chosen = [name for name in names if name.endswith((".safetensors", "model.bin"))]
    return [os.path.join(folder or "", name) for name in chosen]


def overrides(options: Mapping[str, Any]) -> dict[str, object]:
    """Only numbers and switches: a string may be an access token."""
    given = {**getattr(options.get("config"), "__dict__", {}), **options}
    if isinstance(labels := given.get("id2label"), dict):
        given.setdefault("num_labels", len(labels))
    return {name: value for name, value in given.items() if type(value) in (int, bool)}


def tied_parameters(model: Any) -> dict[str, Any]:
    named = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, named.values()))
    return {name: each for name, each in named.items() if uses[id(each)] > 1}


def overwritten(
    own: dict[str, Any], folder: str | None, options: Mapping[str, Any], beyond: float = _UNRELATED
) -> list[str]:
    """Those of these parameters that do not have the file's values."""
    if not own or any(map(options.get, _ANOTHER_FILE)) or "safetensors" not in sys.modules:
        return []
    found = []
    for path in (each for each in weight_files(folder) if each.endswith(".safetensors")):
        with sys.modules["safetensors"].safe_open(path, "pt") as file:
            for name in own.keys() & set(file.keys()):
                stored, tensor = file.get_slice(name), own[name]
                if tensor.dim() and list(tensor.shape) == stored.get_shape():
                    rows = slice(
                        len(tensor) // 2, len(tensor) // 2 + (1 if tensor.dim() > 1 else 32)
                    )
                    ours, theirs = sample_of(tensor.detach()[rows]), sample_of(stored[rows])
                    found += [name] if ours and theirs and apart(ours, theirs) > beyond else []
    return found


def ignored_rope(model: Any) -> dict[str, object]:
    """transformers 4 keeps 5's rope_parameters as a stray field, and uses its own defaults."""
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    stated = settings.get("rope_parameters")
    release = getattr(sys.modules.get("transformers"), "__version__", "")
    if not (isinstance(stated, dict) and release.startswith("4.")):
        return {}
    used = {"rope_theta": settings.get("rope_theta"), "rope_type": "default"} | (
        settings.get("rope_scaling") or {}
    )
    return {
        n: stated[n]
        for n in ("rope_theta", "rope_type")
        if used[n] and stated.get(n, used[n]) != used[n]
    }
