"""Respells one checkpoint's tensors as another's, with the loader's own conversions.

The conversions run on meta tensors while every operation is recorded as a recipe, so stacked or
split experts can be compared without being assembled in memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckptdiff.checkpoint import Config
from ckptdiff.errors import one_line
from ckptdiff.expected.answers import Unavailable
from ckptdiff.expected.live.load import conversion_module, meta_state_dict, observe_load
from ckptdiff.expected.live.session import IS_V4, hooked
from ckptdiff.tensors import Joined, Tensor, view

# A recipe, and the names of the stored tensors that it draws on.
Traced = tuple[Tensor, tuple[str, ...]]


def respell(
    config: Config, tensors: dict[str, Tensor], like: dict[str, Tensor]
) -> dict[str, Traced]:
    """`tensors` under the names, and in the arrangement, that `like` uses."""
    target = observe_load(config, None, _meta(like))
    stored_name = {
        name: key for key, name in target.renamed.items() if not target.converted.get(key)
    }
    if IS_V4:
        renamed = observe_load(config, None, _meta(tensors)).renamed
        return {stored_name[n]: (tensors[k], (k,)) for k, n in renamed.items() if n in stored_name}

    state = _meta(tensors)
    loaded: dict[str, Any] = {}

    def keep(original: Any, model: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        loaded[name] = value
        return original(model, name, value, *args, **kwargs)

    with _Recorder() as recorder:
        for name, placeholder in state.items():
            recorder.remember(placeholder, (tensors[name], (name,)))
        with hooked(conversion_module(), "set_param_for_module", keep):
            observe_load(config, None, state)
        respelled = {stored_name[name]: v for name, v in loaded.items() if name in stored_name}
        fused = {name: value for name, value in loaded.items() if name not in stored_name}
        try:
            respelled |= conversion_module().revert_weight_conversion(target.model, fused)
        except Exception as error:  # each conversion has its own ways to refuse a shape
            raise Unavailable(one_line(error)) from error
    return {name: t for name, value in respelled.items() if (t := recorder.recipe(value))}


def _meta(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return meta_state_dict({name: ("float32", t.shape) for name, t in tensors.items()})


class _Recorder(TorchDispatchMode):
    """Knows each storage's content. Views need no recording: their strides say what they show."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._content: dict[int, tuple[Traced, Any]] = {}

    def remember(self, tensor: Any, traced: Traced) -> None:
        recipe, sources = traced
        # The storage holds the axes in the order of their strides.
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
        plain = torch.empty(recipe.shape, device="meta").stride()
        flat = view(recipe, [recipe.shape[a] for a in order], 0, [plain[a] for a in order])
        # Holding the tensor keeps its storage's address from being reused.
        self._content[tensor.untyped_storage()._cdata] = ((flat, sources), tensor)

    def recipe(self, tensor: Any) -> Traced | None:
        known = self._content.get(tensor.untyped_storage()._cdata)
        if known is None:
            return None
        flat, sources = known[0]
        return view(flat, tuple(tensor.shape), tensor.storage_offset(), tensor.stride()), sources

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket.__name__
        if operation in ("clone", "_to_copy"):
            if traced := self.recipe(args[0]):
                self.remember(result, traced)
        elif operation in ("cat", "stack"):
            self._join(result, args[0], args[1] if len(args) > 1 else 0, operation == "stack")
        elif operation.endswith("_") and args and isinstance(args[0], torch.Tensor):
            # Changed in place, in a way that no recipe describes.
            self._content.pop(args[0].untyped_storage()._cdata, None)
        return result

    def _join(self, result: Any, members: Any, axis: int, stacked: bool) -> None:
        traced = [t for member in members if (t := self.recipe(member))]
        if len(traced) < len(members) or len({recipe.dtype for recipe, _ in traced}) != 1:
            return
        axis %= result.dim()
        pieces = [recipe for recipe, _ in traced]
        if stacked:
            pieces = [view(p, (*p.shape[:axis], 1, *p.shape[axis:])) for p in pieces]
        sources = dict.fromkeys(name for _, names in traced for name in names)
        self.remember(result, (Joined(pieces, axis), tuple(sources)))
