"""Respells one checkpoint's tensors as another's, with the loader's own conversions.

The conversions run on meta tensors while every operation is recorded as a step, so stacked or
split experts can be compared without being assembled in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ckptdiff.backends.answers import Headers, Respelling, RespellingStep, Unavailable
from ckptdiff.backends.blueprints import meta_state_dict
from ckptdiff.backends.worker.hooks import IS_V4, hooked
from ckptdiff.backends.worker.load import conversion_module, observe_load
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.errors import one_line


def respell(config: Config, class_name: str | None, headers: Headers, like: Headers) -> Respelling:
    target = observe_load(config, class_name, meta_state_dict(like))
    stored_name = {
        name: key for key, name in target.renamed.items() if not target.converted.get(key)
    }
    state, recorder = meta_state_dict(headers), _Recorder()
    if IS_V4:
        renamed = observe_load(config, class_name, state).renamed
        known = {stored_name[name]: key for key, name in renamed.items() if name in stored_name}
        results = {name: recorder.add(RespellingStep("stored", key)) for name, key in known.items()}
        return Respelling(recorder.steps, results)

    loaded: dict[str, Any] = {}

    def keep(original: Any, model: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        loaded[name] = value
        return original(model, name, value, *args, **kwargs)

    with recorder:
        for name, placeholder in state.items():
            recorder.remember(placeholder, recorder.add(RespellingStep("stored", name)))
        with hooked(conversion_module(), "set_param_for_module", keep):
            observe_load(config, class_name, state)
        respelled = {stored_name[name]: v for name, v in loaded.items() if name in stored_name}
        fused = {name: value for name, value in loaded.items() if name not in stored_name}
        try:
            respelled |= conversion_module().revert_weight_conversion(target.model, fused)
        except Exception as error:  # each conversion has its own ways to refuse a shape
            raise Unavailable(one_line(error)) from error
    steps = {name: recorder.step_of(value) for name, value in respelled.items()}
    return Respelling(recorder.steps, {n: step for n, step in steps.items() if step is not None})


class _Recorder(TorchDispatchMode):
    """Knows each storage's content. Views need no recording: their strides say what they show."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[RespellingStep] = []
        self._content: dict[int, tuple[int, Any]] = {}

    def add(self, step: RespellingStep) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _view(self, step: int, shape: Sequence[int], offset: int, strides: Sequence[int]) -> int:
        return self.add(
            RespellingStep("view", inputs=[step], shape=[*shape], offset=offset, strides=[*strides])
        )

    def remember(self, tensor: Any, step: int) -> None:
        # The storage holds the axes in the order of their strides.
        order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
        plain = torch.empty(tensor.shape, device="meta").stride()
        flat = self._view(step, [tensor.shape[a] for a in order], 0, [plain[a] for a in order])
        # Holding the tensor keeps its storage's address from being reused.
        self._content[tensor.untyped_storage()._cdata] = (flat, tensor)

    def step_of(self, tensor: Any) -> int | None:
        known = self._content.get(tensor.untyped_storage()._cdata)
        if known is None:
            return None
        return self._view(known[0], tensor.shape, tensor.storage_offset(), tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket.__name__
        if operation in ("clone", "_to_copy"):
            if (step := self.step_of(args[0])) is not None:
                self.remember(result, step)
        elif operation in ("cat", "stack"):
            self._join(result, args[0], args[1] if len(args) > 1 else 0, operation == "stack")
        elif operation.endswith("_") and args and isinstance(args[0], torch.Tensor):
            # Changed in place, in a way that no step describes.
            self._content.pop(args[0].untyped_storage()._cdata, None)
        return result

    def _join(self, result: Any, members: Any, axis: int, stacked: bool) -> None:
        axis %= result.dim()
        found = [self.step_of(member.unsqueeze(axis) if stacked else member) for member in members]
        if len(steps := [step for step in found if step is not None]) == len(found):
            self.remember(result, self.add(RespellingStep("join", inputs=steps, axis=axis)))
