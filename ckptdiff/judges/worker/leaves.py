"""Gives each leaf module of B the input that its twin in A gets, so that no error piles up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ckptdiff.judges.worker.lazy import BLOCK_VALUES, Lazy, values_of
from ckptdiff.judges.worker.runner import bare
from ckptdiff.judges.worker.traces import first_float, watching

_PROBED_ROWS = 16
# These hold their weights in children, and are one layer all the same.
_WHOLE_LAYERS = ("base_layer", "original_module", "token_adapter", "parametrizations")


@dataclass
class Leaf:
    name: str
    ours: Any
    theirs: Any
    # None if a parent reads its weights without calling it; then only they can be compared.
    error: float | None = None


def relative_error(a: torch.Tensor, b: torch.Tensor) -> float:
    """The mean over positions. Over the whole tensor, the first token would drown the rest."""
    if a.shape[:-1] != b.shape[:-1] or a.dim() != b.dim():
        return math.inf
    a, b = (torch.atleast_2d(each).flatten(0, -2) for each in (a, b))
    width = min(a.shape[1], b.shape[1])  # one vocabulary may have grown
    sizes, gaps = [], []
    for ours, theirs in zip(a[:, :width].split(32), b[:, :width].split(32), strict=True):
        gaps.append((ours - theirs).where(ours != theirs, 0).norm(dim=1))
        sizes.append(ours.nan_to_num(0, 0, 0).norm(dim=1))
    size = torch.cat(sizes)
    error = float((torch.cat(gaps) / (size + 1e-3 * size.mean() + 1e-30)).mean())
    return math.inf if math.isnan(error) else error


def own_tensors(module: Any) -> dict[str, torch.Tensor]:
    deep = is_leaf(module)
    named = (*module.named_parameters(recurse=deep), *module.named_buffers(recurse=deep))
    return {name: tensor for name, tensor in named if isinstance(tensor, Lazy)}


def is_leaf(module: Any) -> bool:
    return not module._modules or any(name in module._modules for name in _WHOLE_LAYERS)


@contextmanager
def probing(a: Any, b: Any) -> Iterator[dict[str, Leaf]]:
    """While A runs, its leaves gather here in the order of their first use."""
    probe = _Probe(bare(a), bare(b))
    readers = [
        (tensor.recipe, name)
        for name, module in bare(a).named_modules()
        for tensor in own_tensors(module).values()
        if isinstance(tensor, Lazy)
    ]
    for recipe, name in reversed(readers):
        recipe.on_read = partial(probe.read, name)
    try:
        with watching(a, probe.before, probe.after):
            yield probe.leaves
    finally:
        for recipe, _ in readers:
            recipe.on_read = lambda: None


class _Probe:
    def __init__(self, a: Any, b: Any) -> None:
        self.leaves: dict[str, Leaf] = {}
        self._ours, self._theirs = (
            dict(a.named_modules()),
            dict(b.named_modules(remove_duplicate=False)),
        )
        self._prefixes = [f"{model.base_model_prefix}." for model in (a, b)]
        self._running: str | None = None
        self._answer: torch.Tensor | None = None
        self._rows: torch.Tensor | None = None

    def _leaf(self, name: str) -> Leaf | None:
        plain = name.removeprefix(self._prefixes[0])
        twins = (self._theirs.get(each) for each in (name, plain, self._prefixes[1] + plain))
        if (twin := next((each for each in twins if each is not None), None)) is None:
            return None
        return self.leaves.setdefault(name, Leaf(name, self._ours[name], twin))

    def read(self, owner: str) -> None:
        if self._running is None:
            self._leaf(owner)

    def before(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        if self._running is not None or not is_leaf(module):
            return
        self._running, self._answer, self._rows = name, None, None
        if (leaf := self._leaf(name)) is None:
            return
        if type(module) is torch.nn.Linear and module.weight.numel() > BLOCK_VALUES // 2 and args:
            flat = values_of(args[0]).reshape(-1, module.in_features)
            self._rows = torch.arange(len(flat))[:: max(len(flat) // _PROBED_ROWS, 1)]
            args = (flat[self._rows],)
        # A layer may change its input in place.
        args, kwargs = tree_map(lambda v: v.clone() if torch.is_tensor(v) else v, (args, kwargs))
        try:
            with torch.random.fork_rng([]):
                self._answer = first_float(leaf.theirs(*args, **kwargs))
        except (RuntimeError, ValueError, TypeError, IndexError):  # it is built otherwise
            leaf.error = math.inf

    def after(self, name: str, output: Any) -> None:
        if name != self._running:
            return
        ours, theirs = first_float(output), self._answer
        if ours is not None and theirs is not None and ours.numel():
            ours = ours if self._rows is None else ours.reshape(-1, ours.shape[-1])[self._rows]
            leaf = self.leaves[name]
            leaf.error = max(leaf.error or 0, relative_error(ours, theirs))
        self._running = self._answer = None
