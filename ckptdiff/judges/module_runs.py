"""Runs a caller's own module on example inputs, and leaves it as it was."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map

from ckptdiff.core.errors import CkptdiffError, one_line

Values = list[torch.Tensor]


@dataclass
class Call:
    name: str
    description: str
    given: Values
    returned: Values
    before: list[str]  # the layers without weights that ran since the call before


@dataclass
class Run:
    calls: list[Call] = field(default_factory=list)  # in the order in which they ended
    passed: list[str] = field(default_factory=list)  # the layers without weights after the last
    output: Values = field(default_factory=list)
    logits: torch.Tensor | None = None
    loss: float | None = None


def check_runnable(module: Any, side: str) -> None:
    if not isinstance(module, nn.Module):
        raise CkptdiffError(f"inputs are for two nn.Modules, and {side} is none")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise CkptdiffError(f"{side} is TorchScript, whose layers cannot be watched")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise CkptdiffError(f"{side} has lazy layers, with no shapes yet; run it once first")


def described(inputs: Any) -> str:
    shapes = [str(list(each.shape)) for each in _values(inputs)]
    return f"your inputs ({', '.join(shapes[:4])})" if shapes else "your inputs"


def run(module: Any, inputs: Any, watched: Collection[str], side: str) -> Run:
    """In eval mode. `watched` names the submodules whose calls are kept."""
    found = Run()
    given: list[Values] = []
    last_linear: list[Any] = [None]

    def before(_part: Any, args: Any, kwargs: Any) -> None:
        given.append(_values((args, kwargs)))

    def after(name: str, part: Any, _args: Any, output: Any) -> None:
        call = Call(name, _description(part), given.pop(), _values(output), found.passed)
        found.calls.append(call)
        found.passed = []
        last_linear[0] = output if isinstance(part, nn.Linear) else None

    def passing(part: Any, _args: Any, _output: Any) -> None:
        found.passed.append(_description(part))

    with _restoring(module), _same_randomness(module), torch.no_grad(), ExitStack() as hooks:
        for name, part in module.named_modules():
            if name in watched:
                hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(partial(after, name)))
            elif not part._modules and not isinstance(part, (nn.Identity, nn.Dropout)):
                hooks.enter_context(part.register_forward_hook(passing))
        try:
            module.eval()
            own = dict(inputs) if isinstance(inputs, Mapping) else inputs
            own = tree_map(partial(_fitted, module), own)
            if isinstance(own, dict):
                output = module(**own)
            else:
                output = module(*own) if isinstance(own, tuple) else module(own)
        except Exception as error:  # the module's own code
            raise CkptdiffError(f"{side} fails on these inputs: {one_line(error)}") from error
        found.output = _values(output)
    if not found.output:
        raise CkptdiffError(f"{side} returns no tensor, but a {type(output).__name__}")
    named = output if isinstance(output, Mapping) else {}
    logits = named.get("logits", output if output is last_linear[0] else None)
    if torch.is_tensor(logits) and logits.dim() and logits.shape[-1] > 1 and logits.numel():
        found.logits = logits.detach().cpu()
    if torch.is_tensor(loss := named.get("loss")) and loss.numel() == 1:
        found.loss = float(loss)
    return found


def distance(ours: Values, theirs: Values) -> float:
    """The largest relative L2 among the pairs. NaNs in the same places are equal."""
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return math.inf
    errors = [0.0]
    for pair in zip(ours, theirs, strict=True):
        a, b = (
            t.detach().cpu().to(torch.cdouble if t.is_complex() else torch.double) for t in pair
        )
        gap = float((a - b)[(a != b) & ~(a.isnan() & b.isnan())].norm())
        size = float(a[a.isfinite()].norm())
        errors.append(gap and (gap / size if size and not math.isnan(gap) else math.inf))
    return max(errors)


def rounding_step(ours: Values, theirs: Values) -> float:
    """That of the coarser dtype, where the two sides have different ones."""
    pairs = ((a.dtype, b.dtype) for a, b in zip(ours, theirs, strict=False) if a.dtype != b.dtype)
    return max((torch.finfo(d).eps / 2 for p in pairs for d in p if d.is_floating_point), default=0)


def distributions(a: Run, b: Run) -> tuple[float, float] | tuple[None, None]:
    """The mean KL(A‖B), and the share of positions with the same top choice."""
    if a.logits is None or b.logits is None or a.logits.shape != b.logits.shape:
        return None, None
    log_a, log_b = (each.double().log_softmax(-1) for each in (a.logits, b.logits))
    kl = (log_a.exp() * (log_a - log_b).where(log_a > -torch.inf, 0)).sum(-1).mean().clamp_min(0)
    return float(kl), float((log_a.argmax(-1) == log_b.argmax(-1)).double().mean())


def _description(part: Any) -> str:
    return f"{type(part).__name__}({part.extra_repr()})".removesuffix("()")


def _values(tree: Any) -> Values:
    """Copies, as a later layer may work in place."""
    found: Values = []
    for leaf in tree_flatten(tree)[0]:
        if isinstance(leaf, Mapping) or hasattr(leaf, "__dataclass_fields__"):
            found += _values(dict(leaf) if isinstance(leaf, Mapping) else vars(leaf))
        elif torch.is_tensor(leaf) and leaf.layout == torch.strided and not leaf.is_nested:
            found.append(leaf.detach().to("cpu", copy=True))
    return found


def _fitted(module: Any, value: Any) -> Any:
    """A copy, on the module's device and in its dtype if it has only one."""
    if not torch.is_tensor(value):
        return value
    weights = [each for each in module.parameters() if each.is_floating_point()]
    dtypes, devices = {each.dtype for each in weights}, {each.device for each in weights}
    dtype = dtypes.pop() if len(dtypes) == 1 and value.is_floating_point() else value.dtype
    device = devices.pop() if len(devices) == 1 and value.is_floating_point() else value.device
    return value.detach().to(device, dtype, copy=True)


@contextmanager
def _restoring(module: Any) -> Iterator[None]:
    """A deep copy would fail on a lock, and its closures would still reach the original."""
    attributes = [vars(part) for part in module.modules()]
    inner = [v for each in attributes for v in each.values() if isinstance(v, (dict, list, set))]
    containers: list[tuple[Any, Any]] = [(c, copy.copy(c)) for c in (*attributes, *inner)]
    held = (v for c, _ in containers for v in (c.values() if isinstance(c, dict) else c))
    tensors = {id(v): v for v in held if torch.is_tensor(v) and v.layout == torch.strided}
    values = [(t, t.detach().to("cpu", copy=True)) for t in tensors.values() if not t.is_meta]
    try:
        yield
    finally:
        for container, before in containers:
            if isinstance(container, list):
                container[:] = before
            elif isinstance(container, set):
                container.intersection_update(before)
                container.update(before)
            else:
                for key in container.keys() - before.keys():
                    del container[key]
                for key, value in before.items():
                    if key not in container or container[key] is not value:
                        container[key] = value
        for tensor, before in values:
            if (tensor.shape, tensor.dtype) != (before.shape, before.dtype):
                tensor.data = before.to(tensor.device)
            elif not torch.equal(tensor.detach().cpu(), before):
                tensor.data.copy_(before)


@contextmanager
def _same_randomness(module: Any) -> Iterator[None]:
    """Both modules draw the same numbers, and the caller's next ones do not change."""
    devices = {each.device for each in (*module.parameters(), *module.buffers())}
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([]))
        for device in (each for each in devices if each.type not in ("cpu", "meta")):
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        stack.callback(random.setstate, of_python)
        stack.callback(np.random.set_state, of_numpy)
        yield
