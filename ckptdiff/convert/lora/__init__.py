"""An adapter on its base, as one model whose tensors are computed when they are read."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from ckptdiff.backends import PeftBackend, TransformersBackend, Unavailable
from ckptdiff.backends.answers import Change, headers_of
from ckptdiff.backends.respelling import respell
from ckptdiff.convert.converter import Conversion, Converter, Example
from ckptdiff.convert.lora.sums import Adapted, Factors, Sum, WithRows
from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import edited, flat_fields, leaf
from ckptdiff.core.dtypes import FLOAT32
from ckptdiff.core.names import brief
from ckptdiff.core.tensors import Cast, Joined, Tensor, repeat, shapes_of
from ckptdiff.stats import equal_values

_SAMPLED_VALUES = 1 << 12


@dataclass(frozen=True, kw_only=True)
class Merge(Conversion):
    """Names are spelled as the base stores them."""

    stored: dict[str, Tensor]  # the base's own
    before: dict[str, Tensor]  # what each change is measured from
    targets: list[str]  # those with a low-rank change
    saved: list[str]  # those that the adapter replaces, in whole or in some rows
    untied: bool
    # Why no config describes it, so that it can be compared but not written.
    unwritable: str | None = None
    adapter_settings: Config = field(default_factory=dict)
    adapter: str = ""  # its location
    named_base: str | None = None  # the one that the adapter names, if it has other weights


class Lora(Converter):
    """An adapter's tensors as a whole model. The example is its base."""

    needs_example = True

    def __init__(self, peft: PeftBackend) -> None:
        self._peft = peft

    def convert(self, stored: dict[str, Tensor], config: Config, like: Example | None) -> Merge:
        assert like
        changes = self._peft.changes(shapes_of(stored))
        merge = _Merger(self._peft.base, like.tensors, stored).merge(changes)
        return replace(merge, adapter_settings=self._peft.settings)


class _Merger:
    def __init__(
        self,
        model: TransformersBackend,
        stored: dict[str, Tensor],
        adapter: dict[str, Tensor],
    ) -> None:
        self._model, self._adapter = model, adapter
        prefix = model.blueprint.body
        if not any(name.startswith(prefix) for name in stored):
            # Saved from the bare model. Beside a head, transformers 4 needs the prefix.
            stored = {
                prefix + name if prefix + name in model.blueprint.shapes else name: tensor
                for name, tensor in stored.items()
            }
        self._load = load = model.load(headers_of(stored))
        shapes, converted = model.blueprint.shapes, set(load.converted)
        self._stored = {name: t for name, t in stored.items() if load.model_name(name) in shapes}
        self._spelling = {load.model_name(n): n for n in self._stored if n not in converted}
        # From here on, by the model's names.
        self._tensors = {name: stored[spelled] for name, spelled in self._spelling.items()}
        self._tied: list[list[str]] = []
        for group in model.blueprint.tied:
            if owner := next((self._tensors[n] for n in group if n in self._tensors), None):
                self._tensors |= {n: owner for n in group if n not in self._tensors}
                # The loader does not tie what is stored with other values, as Flan-T5's head is.
                self._tied.append([n for n in group if equal_values(self._tensors[n], owner)])

    def merge(self, changes: list[Change]) -> Merge:
        fused = {c.target for c in changes} & set(map(self._load.model_name, self._load.converted))
        self._fuse(fused)
        before = dict(self._tensors)
        for change in changes:
            self._tensors[change.target] = self._changed(change)
        self._grow_logits_bias()
        parted = self._drop_tied_copies()
        # The flag parts every tie, such as that of an encoder's and a decoder's embeddings.
        has_flag = len(self._tied) == 1 and len(self._tied[0]) == 2
        unwritable = f"it changes the tied {brief(parted)} in different ways"
        # Each stored name, with its tensor and the model's names that it draws on.
        spelled = {
            self._spell(name): (tensor, (name,))
            for name, tensor in self._tensors.items()
            if name not in fused
        } | self._unfused(fused)
        tensors = self._stored | {name: tensor for name, (tensor, _) in spelled.items()}
        low_rank = {c.target for c in changes if c.kind in ("lora", "bias")}
        replaced = {c.target for c in changes if c.kind in ("whole", "tokens")}
        originals = {self._spell(name): tensor for name, tensor in before.items()} | self._stored
        # An adapted table is saved whole too; the low-rank change is then to that copy.
        for change in changes:
            if change.kind == "whole" and change.target in low_rank:
                originals[self._spell(change.target)] = self._adapter[change.stored[0]]
        return Merge(
            tensors,
            self._config(untied=bool(parted) and has_flag),
            stored=self._stored,
            before=originals,
            targets=[n for n, (_, of) in spelled.items() if low_rank & {*of} and n in originals],
            saved=[n for n, (_, of) in spelled.items() if (replaced - low_rank) & {*of}],
            untied=bool(parted),
            unwritable=unwritable if parted and not has_flag else None,
        )

    def _changed(self, change: Change) -> Tensor:
        own = [self._adapter[name] for name in change.stored]
        if change.kind == "whole":
            return own[0]
        base = self._tensors.get(change.target)
        shape = self._model.blueprint.shapes.get(change.target)
        if base is None or list(base.shape) != shape:
            raise Unavailable(f"its base has no {change.target} of the shape that it adapts")
        if change.kind == "tokens":
            return WithRows(base, own[0], change.tokens)
        if change.kind == "bias":
            return Sum(base, own[0], change.scaling)
        a, b, *magnitude = own
        return Adapted(
            base, Factors(a, b, change.scaling, change.transposed, change.experts, *magnitude)
        )

    def _grow_logits_bias(self) -> None:
        """resize_token_embeddings pads BART's with zeros, and PEFT does not save it."""
        name, shapes = "final_logits_bias", self._model.blueprint.shapes
        if (bias := self._tensors.get(name)) and (more := shapes[name][-1] - bias.numel) > 0:
            self._tensors[name] = Joined([bias, repeat(np.zeros(1), bias.dtype, (1, more))], 1)

    def _spell(self, name: str) -> str:
        return self._spelling.get(name, name)

    def _fuse(self, names: set[str]) -> None:
        """The loader stacks experts that are stored one by one, and the adapter is to the stack."""
        if names:
            shapes = self._model.blueprint.shapes
            like = {name: Tensor(FLOAT32, shape) for name, shape in shapes.items()}
            found = respell(self._model, self._stored, like)
            self._tensors |= {name: found[name][0] for name in names & found.keys()}

    def _unfused(self, names: set[str]) -> dict[str, tuple[Tensor, tuple[str, ...]]]:
        if not names:
            return {}
        tensors = {name: Cast(self._tensors[name], FLOAT32) for name in names}
        found = respell(self._model, dict(tensors), self._stored)
        wanted = [name for name in self._stored if self._load.model_name(name) in names]
        if lost := [name for name in wanted if name not in found]:
            raise Unavailable(
                f"its change to {brief(lost, 1)} cannot be told apart from the stack's"
            )
        return {name: found[name] for name in wanted}

    def _drop_tied_copies(self) -> list[str]:
        """Returns the tied tensors that the adapter changed in different ways."""
        parted = []
        for group in self._tied:
            alike = [n for n in group if _alike(self._tensors[group[0]], self._tensors[n])]
            parted += group if len(alike) < len(group) else []
            kept = [name for name in alike if name in self._spelling] or alike[:1]
            for name in set(alike).difference(kept):
                del self._tensors[name]
        return parted

    def _config(self, untied: bool) -> Config:
        config = self._model.config | {"architectures": [self._model.blueprint.class_name]}
        flags = [field for field in flat_fields(config) if leaf(field) == "tie_word_embeddings"]
        return (
            edited(config, dict.fromkeys(["tie_word_embeddings", *flags], False))
            if untied
            else config
        )


def _alike(a: Tensor, b: Tensor) -> bool:
    if a is b or not (isinstance(a, Adapted) and isinstance(b, Adapted)):
        return isinstance(a, Adapted) == isinstance(b, Adapted) and equal_values(a, b)
    # One product, taken in two orders, differs in its last bits.
    x, y = (each.values(0, _SAMPLED_VALUES) for each in (a, b))
    return bool(np.linalg.norm(x - y) < 1e-6 * np.linalg.norm(y))
