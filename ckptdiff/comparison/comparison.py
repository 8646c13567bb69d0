"""Two models side by side. It finds differences; its callers say which ones they expect."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ckptdiff.comparison.gaps import Gap, Pair, gaps_of
from ckptdiff.comparison.pairing import Pairing, pair, plain_name
from ckptdiff.comparison.patterns import Match, Matcher
from ckptdiff.comparison.settings import settings_between
from ckptdiff.comparison.ties import is_head, is_vocabulary_matrix
from ckptdiff.core.findings import Skipped
from ckptdiff.core.lazy import cached_property
from ckptdiff.core.names import brief, listing
from ckptdiff.core.results import SettingDiff
from ckptdiff.core.tensors import Tensor, crop
from ckptdiff.loaders.members import is_sentence_model
from ckptdiff.model import Model
from ckptdiff.stats import Workers

_OF_NO_TOKENS = re.compile("pos|token_type|segment")  # embeddings that no head is tied to


@dataclass
class Weights:
    """The tensors that stand for the same thing in two models, under A's names."""

    pairs: dict[str, Pair]
    labels: dict[str, str]  # what B stores each pair under
    only_a: dict[str, Tensor]
    only_b: dict[str, Tensor]
    tied: dict[str, str] = field(default_factory=dict)  # what B lacks, and what it uses instead
    # Token tables of which only the rows that both have are paired: how many A and B have.
    rows: dict[str, tuple[int, int]] = field(default_factory=dict)

    @property
    def alike(self) -> int:
        """How many pairs agree in shape."""
        return sum(a.shape == b.shape for a, b in self.pairs.values())


class Comparison:
    """Where one model comes from the other, A is the earlier one.

    `a` and `b` have standard names and real values. Each value is read at most once for `gaps`.
    """

    def __init__(self, a: Model, b: Model, workers: Workers) -> None:
        self.stored, self.workers = (a, b), workers
        self.a = a.standard(None if b.converter.needs_example else b)
        self.b = b.standard(None if a.converter.needs_example else a)
        self._gaps: dict[str, Gap] = {}
        self._matches: dict[str, Match | None] = {}

    @cached_property
    def comparable(self) -> tuple[Model, Model]:
        """Both, less the tensors for which either has no values."""
        absent = {plain_name(name) for name in (*self.a.left_out, *self.b.left_out)}
        if not absent:
            return self.a, self.b
        a, b = (
            replace(
                each, given={n: t for n, t in each.tensors.items() if plain_name(n) not in absent}
            )
            for each in (self.a, self.b)
        )
        return a, b

    @property
    def left_out(self) -> list[Skipped]:
        by_reason: dict[str, set[str]] = {}
        for name, reason in (*self.a.left_out.items(), *self.b.left_out.items()):
            by_reason.setdefault(reason, set()).add(name)
        return [Skipped(brief(names), reason) for reason, names in by_reason.items()]

    @property
    def not_undone(self) -> str | None:
        """Says so, if a converter may have changed either in ways that ckptdiff does not know."""
        return self.a.conversion.not_undone or self.b.conversion.not_undone

    @cached_property
    def pairing(self) -> Pairing:
        a, b = self.comparable
        described = next((model for model in (a, b) if model.config), None)
        backend = replace(described.backend, class_name=None) if described else None
        return pair(a.tensors, b.tensors, backend)

    @cached_property
    def weights(self) -> Weights:
        pairing = self.pairing
        found = Weights({}, {}, dict(pairing.only_a), dict(pairing.only_b))
        for name, (stored, tensor) in pairing.pairs.items():
            found.pairs[name] = Pair(self.a.tensors[name], tensor)
            found.labels[name] = self.b.stored_name(stored)
        _pair_tied_heads(found)
        for name, (a, b) in found.pairs.items():
            if is_vocabulary_matrix(name, a) and a.shape != b.shape and a.shape[1:] == b.shape[1:]:
                shape = min(a.shape, b.shape)
                found.pairs[name] = Pair(crop(a, shape), crop(b, shape))
                found.rows[name] = (a.shape[0], b.shape[0])
        _crop_output_biases(found)
        return found

    def labels(self, names: Collection[str]) -> list[str]:
        return [self.weights.labels.get(name, name) for name in names]

    def gaps(self, names: Collection[str]) -> dict[str, Gap]:
        """How far these pairs are apart, and whether rounding explains it, if they can be read."""
        new = {name: self.weights.pairs[name] for name in names if name not in self._gaps}
        self._gaps |= gaps_of(new, self.workers)
        return {name: self._gaps[name] for name in names if name in self._gaps}

    @property
    def copied(self) -> set[str]:
        """The pairs that differ by no more than rounding."""
        return {name for name, gap in self.gaps(self.weights.pairs).items() if gap.explained}

    def match(self, name: str) -> Match | None:
        """What was done to A's tensor to give B's, if it is a known accident."""
        if name not in self._matches:
            a, b = self.weights.pairs[name]
            found = self._matcher.match(name, b, a)
            self._matches[name] = None if found and found.kind == "rounding" else found
        return self._matches[name]

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self.a.tensors, self.a.config)

    @cached_property
    def settings(self) -> list[SettingDiff | Skipped]:
        borrowed = [
            Skipped(listing(list(each.translation.borrowed)), f"{each.name} does not record that")
            for each in self.stored
            if each.translation and each.translation.borrowed
        ]
        return [*settings_between(self.a, self.b), *borrowed]

    @cached_property
    def members(self) -> dict[str, Comparison]:
        """Of the further models that both compute with, such as a sentence model's dense layers."""
        if not all(is_sentence_model(model.folder) for model in (self.a, self.b)):
            return {}
        return {
            name: Comparison(member, self.b.members[name], self.workers)
            for name, member in self.a.members.items()
            if name in self.b.members
        }


def _pair_tied_heads(found: Weights) -> None:
    """A side that stores one of two tied tables uses it for both."""
    tables = {name: p for name, p in found.pairs.items() if is_vocabulary_matrix(name, p.a)}
    for side, alone in enumerate((found.only_a, found.only_b)):
        for name, tensor in list(alone.items()):
            twins = (
                n
                for n, p in tables.items()
                if p[side].shape == tensor.shape and not _OF_NO_TOKENS.search(n)
            )
            is_end = is_vocabulary_matrix(name, tensor) and (
                is_head(name) or "embed_tokens" in name
            )
            if is_end and (twin := next(twins, None)):
                a, b = tables[twin]
                found.pairs[name] = Pair(a, tensor) if side else Pair(tensor, b)
                found.labels[name] = name
                found.tied |= {} if side else {name: twin}
                del alone[name]


def _crop_output_biases(found: Weights) -> None:
    """A bias has an entry for each token, and is resized with the tables."""
    sizes = set(found.rows.values())
    for name, (a, b) in found.pairs.items() if sizes else ():
        if not (a.is_matrix or b.is_matrix) and (a.numel, b.numel) in sizes:
            shape = min(a.shape, b.shape)
            found.pairs[name] = Pair(crop(a, shape), crop(b, shape))
            found.rows[name] = (a.numel, b.numel)
