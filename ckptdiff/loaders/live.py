"""Live modules and state dicts as checkpoints. Their tensors are read in place, on any device."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Config, WeightFile
from ckptdiff.core.dtypes import BY_NAME, Array
from ckptdiff.core.errors import CkptdiffError, NotACheckpoint
from ckptdiff.core.files import Source
from ckptdiff.core.tensors import InMemory, Stored, Tensor, view
from ckptdiff.loaders.adapters import split_off_base
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from ckptdiff.loaders.single_file import ready
from ckptdiff.loaders.state_dicts import parts_of
from ckptdiff.observer.loads import random_layers
from ckptdiff.storage.memory import MemoryFolder

# Those of the wrappers that leave the tensors of the module inside whole, unlike FSDP.
_WRAPPED = ("module", "_orig_mod", "_module")


class _Storage(Source):
    def __init__(self, storage: Any) -> None:
        self.name = "memory"
        self.size = storage.nbytes()
        self._bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._bytes.is_meta:
            raise CkptdiffError(
                "a tensor is on the meta device, or offloaded: it has no values to read"
            )
        part: Array = self._bytes[offset : offset + len(out)].cpu().numpy()
        out[:] = part.data


def open_object(live: object) -> Checkpoint:
    is_module = isinstance(live, torch.nn.Module)
    if not (is_module or isinstance(live, Mapping)):
        raise CkptdiffError(
            f"expected a path, an nn.Module or a state dict, not a {type(live).__name__}"
        )
    label = f"<{type(live).__name__}>" if is_module else "<state dict>"
    root = _recipes(live, "", {})
    parts = parts_of(WeightFile(Source(), "torch", root))
    if not parts:
        raise NotACheckpoint(f"{label} holds no tensors")
    for part in parts.values():
        part.files = []
    config = config_of(live) if is_module else None
    files = _side_files(_unwrapped(live)) | (
        {CONFIG: json.dumps(config, indent=2)} if config else {}
    )
    folder = MemoryFolder(label, {name: text.encode() for name, text in files.items()})
    openers = {name: ready(part) for name, part in parts.items()}
    checkpoint = Checkpoint(
        label, formats.MEMORY, folder, openers, owns_folder=False, config=config
    )
    checkpoint.random_layers = random_layers(live) if is_module else []
    return split_off_base(checkpoint)


def config_of(live: object) -> Config | None:
    """A transformers model's config, or a config object, as its config.json would be."""
    model = _unwrapped(live)
    model = (
        model.get_base_model()
        if hasattr(model, "peft_config") and hasattr(model, "get_base_model")
        else model
    )
    config = getattr(model, "config", model)
    if not (hasattr(config, "to_json_string") and getattr(config, "model_type", None)):
        return None
    saved: Config = json.loads(config.to_json_string())
    if config is not model:
        # FSDP gives the model a class of its own making.
        saved["architectures"] = [type(model).__name__.removeprefix("FSDP")]
    return saved


def is_plain_module(live: object) -> bool:
    """A module of the user's own may keep its backbone's config, and is no transformers model."""
    model = _unwrapped(live)
    by_transformers = hasattr(model, "save_pretrained") and config_of(live) is not None
    return isinstance(live, torch.nn.Module) and not by_transformers


def _unwrapped(model: object) -> Any:
    while isinstance(model, torch.nn.Module) and len(model._modules) == 1:
        ((name, inner),) = model._modules.items()
        if name not in _WRAPPED:
            break
        model = inner
    return model


def _side_files(model: object) -> dict[str, str]:
    files = {}
    if len(adapters := getattr(model, "peft_config", {})) == 1:
        (settings,) = adapters.values()
        files[ADAPTER_CONFIG] = json.dumps(
            settings.to_dict(), default=lambda v: sorted(v) if isinstance(v, set) else str(v)
        )
    elif generation := getattr(model, "generation_config", None):
        files[GENERATION_CONFIG] = generation.to_json_string()
    return files


def _recipes(value: object, name: str, storages: dict[int, _Storage]) -> Any:
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping):
        return {key: _recipes(item, str(key), storages) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_recipes(item, name, storages) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.name in BY_NAME:
        return InMemory(value.astype(value.dtype.newbyteorder("="), copy=False))
    return _recipe(value, name, storages) if isinstance(value, torch.Tensor) else value


def _recipe(tensor: torch.Tensor, name: str, storages: dict[int, _Storage]) -> Tensor:
    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    plain = tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")
    if dtype is None or tensor.is_quantized or not plain:
        raise CkptdiffError(
            f"{name} is sharded, sparse or quantized by torch; gather it, or save the model and "
            "give the path"
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    storage = tensor.untyped_storage()
    if storage._cdata not in storages:  # so that tied tensors are seen to share one
        storages[storage._cdata] = _Storage(storage)
    if tensor.numel() and not storage.nbytes():
        raise CkptdiffError(f"{name} has given up its storage, as under FSDP; gather it first")
    whole = Stored(dtype, (storage.nbytes() // dtype.itemsize,), storages[storage._cdata], 0)
    return view(whole, tuple(tensor.shape), int(tensor.storage_offset()), tensor.stride())
