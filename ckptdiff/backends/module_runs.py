"""Runs a caller's own module on example inputs, and leaves it as it was."""

from __future__ import annotations

import copy
import math
import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map

from ckptdiff.backends import distances
from ckptdiff.backends.outputs import Distance, LayerError, Parting, SampleUsed, SideBySide
from ckptdiff.core.errors import CkptdiffError, one_line

Module = nn.Module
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


def runnable(module: object, side: str) -> Module:
    if not isinstance(module, nn.Module):
        raise CkptdiffError(f"inputs are for two nn.Modules, and {side} is none")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise CkptdiffError(f"{side} is TorchScript, whose layers cannot be watched")
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise CkptdiffError(f"{side} has lazy layers, with no shapes yet; run it once first")
    return module


def run_both(
    a: Module, b: Module, inputs: object, owners: set[tuple[str, str]], limit: float
) -> SideBySide:
    """`owners` are modules that hold the same weights. A parting is an error above `limit`."""
    in_a, in_b = dict(a.named_modules()), dict(b.named_modules())
    twins = {
        x: y for x, y in owners if x and y and x in in_a and y in in_b and _alike(in_a[x], in_b[y])
    }
    ours, theirs = _run(a, inputs, set(twins), "A"), _run(b, inputs, set(twins.values()), "B")
    waiting: dict[str, deque[Call]] = {}
    for call in theirs.calls:
        waiting.setdefault(call.name, deque()).append(call)
    calls = [
        (c, waiting[twins[c.name]].popleft()) for c in ours.calls if waiting.get(twins[c.name])
    ]
    errors = [_distance(x.returned, y.returned) for x, y in calls]
    place = next((n for n, error in enumerate(errors) if error > limit), len(calls))
    agreed = [call.name for call, _ in calls[:place]]
    parting = Parting(agreed, [ours.passed, theirs.passed])
    for x, y in calls[place : place + 1]:
        same = [_distance(x.given[:n], y.given[:n]) <= limit for n in (1, None)]
        descriptions = [x.description, y.description]
        parting = Parting(
            agreed, [x.before, y.before], x.name, y.name, same[0], same[1], descriptions
        )
    worst: dict[str, float] = {}
    for (call, _), error in zip(calls, errors, strict=True):
        worst[call.name] = max(error, worst.get(call.name, 0))
    kl = top1 = None
    if (
        ours.logits is not None
        and theirs.logits is not None
        and ours.logits.shape == theirs.logits.shape
    ):
        outputs = [distances.Output(each, True, {}) for each in (ours.logits, theirs.logits)]
        kl = float(distances.divergences(*outputs).mean().clamp_min(0))
        tops = distances.top_choices(*outputs)
        top1 = sum(x == y for x, y in tops) / len(tops)
    shapes = ", ".join(str(list(each.shape)) for each in _values(inputs)[:4])
    return SideBySide(
        SampleUsed(f"your inputs ({shapes})" if shapes else "your inputs"),
        [type(each).__name__ for each in (a, b)],
        [[size for each in run.output for size in each.shape] for run in (ours, theirs)],
        [LayerError(name, error, n, []) for n, (name, error) in enumerate(worst.items())],
        ours.loss,
        theirs.loss,
        Distance(_distance(ours.output, theirs.output), kl),
        top1,
        parting=parting,
    )


def _alike(a: Module, b: Module) -> bool:
    """A module with layers inside may have been cut up in another way."""
    return type(a).__name__ == type(b).__name__ or not (a._modules or b._modules)


def _run(module: Module, inputs: object, watched: Collection[str], side: str) -> Run:
    """In eval mode. `watched` names the submodules whose calls are kept."""
    found = Run()
    given: list[Values] = []
    last_linear: list[Any] = [None]

    def before(_part: torch.nn.Module, args: object, kwargs: object) -> None:
        given.append(_values((args, kwargs)))

    def after(name: str, part: torch.nn.Module, _args: object, output: object) -> None:
        call = Call(name, _description(part), given.pop(), _values(output), found.passed)
        found.calls.append(call)
        found.passed = []
        last_linear[0] = output if isinstance(part, nn.Linear) else None

    def passing(part: torch.nn.Module, _args: object, _output: object) -> None:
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


def _distance(ours: Values, theirs: Values) -> float:
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return math.inf
    real = (
        [(torch.view_as_real(t) if t.is_complex() else t).double() for t in side]
        for side in (ours, theirs)
    )
    return max(map(distances.relative_error, *real), default=0.0)


def rounding_step(a: Module, b: Module) -> float:
    """That of the coarser dtype, where the two sides have different ones."""
    dtypes = ([t.dtype for t in m.state_dict().values() if torch.is_tensor(t)] for m in (a, b))
    pairs = (pair for pair in zip(*dtypes, strict=False) if pair[0] != pair[1])
    return max((torch.finfo(d).eps / 2 for p in pairs for d in p if d.is_floating_point), default=0)


def _description(part: Module) -> str:
    return f"{type(part).__name__}({part.extra_repr()})".removesuffix("()")


def _values(tree: object) -> Values:
    """Copies, as a later layer may work in place."""
    found: Values = []
    for leaf in tree_flatten(tree)[0]:
        if isinstance(leaf, Mapping) or hasattr(leaf, "__dataclass_fields__"):
            found += _values(dict(leaf) if isinstance(leaf, Mapping) else vars(leaf))
        elif torch.is_tensor(leaf) and leaf.layout == torch.strided and not leaf.is_nested:
            found.append(leaf.detach().to("cpu", copy=True))
    return found


def _fitted(module: torch.nn.Module, value: object) -> Any:
    """A copy, on the module's device and in its dtype if it has only one."""
    if not torch.is_tensor(value):
        return value
    weights = [each for each in module.parameters() if each.is_floating_point()]
    dtypes, devices = {each.dtype for each in weights}, {each.device for each in weights}
    dtype = dtypes.pop() if len(dtypes) == 1 and value.is_floating_point() else value.dtype
    device = devices.pop() if len(devices) == 1 and value.is_floating_point() else value.device
    return value.detach().to(device, dtype, copy=True)


@contextmanager
def _restoring(module: torch.nn.Module) -> Iterator[None]:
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
def _same_randomness(module: torch.nn.Module) -> Iterator[None]:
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
