"""Gives each leaf module of B the input that its twin in A gets, so that no error piles up."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map

from ckptdiff.backends.distances import relative_error
from ckptdiff.backends.outputs import LayerError
from ckptdiff.backends.worker.lazy import BLOCK_VALUES, Lazy, blocks, values_of
from ckptdiff.backends.worker.runner import bare
from ckptdiff.backends.worker.traces import first_float, watching
from ckptdiff.core.names import without_peft_layers

_PROBED_ROWS = 16
_HEAD_LAYERS = 4
# These hold their weights in children, and are one layer all the same.
_WHOLE_LAYERS = ("base_layer", "original_module", "token_adapter", "parametrizations")


@dataclass
class Leaf:
    name: str
    ours: nn.Module
    theirs: nn.Module
    # None if a parent reads its weights without calling it; then only they can be compared.
    error: float | None = None

    @property
    def weights(self) -> list[tuple[Lazy, Lazy]]:
        ours, theirs = (
            {without_peft_layers(name): tensor for name, tensor in own_tensors(module).items()}
            for module in (self.ours, self.theirs)
        )
        return [(ours[name], theirs[name]) for name in ours if name in theirs]


def layer_errors(
    leaves: list[Leaf], starts: dict[str, int], has_new_head: bool
) -> list[LayerError]:
    """`starts` has the place of each module that was called. Others follow the one before."""
    found, place = [], 0
    for leaf in leaves:
        place = starts.get(leaf.name, place)
        if leaf.error is None:
            leaf.error = max((_weight_error(*pair) for pair in leaf.weights), default=0.0)
        stored = sorted(name for ours, _ in leaf.weights for name in ours.recipe.stored)
        adapted = any(map(_is_adapted, (leaf.ours, leaf.theirs)))
        is_head = has_new_head and leaf in leaves[-_HEAD_LAYERS:]
        joined = {
            part: f"{leaf.name}.{name}"
            for name, tensor in own_tensors(leaf.ours).items()
            if len(tensor.recipe.stored) > 1
            for part in tensor.recipe.stored
        }
        found.append(LayerError(leaf.name, leaf.error, place, stored, adapted, is_head, joined))
    return found


def _weight_error(a: Lazy, b: Lazy) -> float:
    if a.shape != b.shape:
        return math.inf
    whole = a.recipe.compute_rows is None or b.recipe.compute_rows is None
    pairs = [(values_of(a), values_of(b))] if whole else zip(blocks(a), blocks(b), strict=True)
    return max(relative_error(x, y) for x, y in pairs)


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(module, "active_adapters")


def own_tensors(module: nn.Module) -> dict[str, Lazy]:
    deep = is_leaf(module)
    named = (*module.named_parameters(recurse=deep), *module.named_buffers(recurse=deep))
    return {name: tensor for name, tensor in named if isinstance(tensor, Lazy)}


def is_leaf(module: torch.nn.Module) -> bool:
    return not module._modules or any(name in module._modules for name in _WHOLE_LAYERS)


@contextmanager
def probing(a: object, b: object) -> Iterator[dict[str, Leaf]]:
    """While A runs, its leaves gather here in the order of their first use."""
    probe = _Probe(bare(a), bare(b))
    readers = [
        (tensor.recipe, name)
        for name, module in bare(a).named_modules()
        for tensor in own_tensors(module).values()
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
        self._ours = dict(a.named_modules())
        self._theirs = dict(b.named_modules(remove_duplicate=False))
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

    def after(self, name: str, output: object) -> None:
        if name != self._running:
            return
        ours, theirs = first_float(output), self._answer
        if ours is not None and theirs is not None and ours.numel():
            ours = ours if self._rows is None else ours.reshape(-1, ours.shape[-1])[self._rows]
            leaf = self.leaves[name]
            leaf.error = max(leaf.error or 0, relative_error(ours, theirs))
        self._running = self._answer = None
