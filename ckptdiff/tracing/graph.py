"""A project's models, and the links between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.names import as_argument, step_or_epoch
from ckptdiff.core.run_results import StepKind
from ckptdiff.model import Model
from ckptdiff.tracing.search import Found, Run


@dataclass(frozen=True)
class Link:
    """How a model came about. A merge has its base first, and then the adapter."""

    kind: StepKind
    parents: list[Node]  # empty where the weights cannot decide
    summary: str
    evidence: str
    same_weights: bool = False  # as its last parent, apart from rounding
    among: list[Node] = field(default_factory=list)  # those that it may have come from


@dataclass(eq=False)
class Node:
    path: str
    found: Found | None = None  # None for a base outside the paths, which is not checked
    model: Model | None = None  # as it is stored; None if its weights cannot be read
    is_adapter: bool = False
    is_quantized: bool = False
    coarseness: float = 0.0  # the rounding error of its values, once they were sampled
    was_trained: bool = False  # going by what a trainer left in it or beside it
    is_final: bool = False  # an adapter that its user has to load, as nothing here merged it
    named: list[Node] = field(default_factory=list)  # the bases that its files name
    base: Node | None = None  # of an adapter
    link: Link | None = None

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.found.checkpoint if self.found else None

    @property
    def run(self) -> Run | None:
        return self.found.run if self.found else None

    @property
    def step(self) -> int | None:
        return self.found.member.number if self.found and self.found.member else None

    @property
    def is_converted(self) -> bool:
        return bool(self.checkpoint and self.checkpoint.format.exporter)

    @property
    def is_export(self) -> bool:
        return self.is_quantized or self.is_converted

    @property
    def parents(self) -> list[Node]:
        return self.link.parents if self.link else []

    @property
    def label(self) -> str:
        """What to call it beside its run."""
        return self.path if self.step is None else f"{step_or_epoch(self.path)} {self.step:,}"

    @property
    def argument(self) -> str:
        """Its path, for a suggested command."""
        return as_argument(self.path)

    @property
    def origin(self) -> Node:
        """The earliest model that has its weights: for a merge, the adapter."""
        node = self
        while node.link and node.link.same_weights:
            node = node.link.parents[-1]
        return node

    def ancestors(self) -> Iterator[Node]:
        seen, waiting = set(), [*self.parents]
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += node.parents
                yield node

    def descends_from(self, other: Node) -> bool:
        return other is self or other in self.ancestors()


def by_run(nodes: list[Node]) -> dict[str, list[Node]]:
    """The checkpoints of each run, oldest first."""
    runs: dict[str, list[Node]] = {}
    for node in nodes:
        if node.run:
            runs.setdefault(node.run.location.text, []).append(node)
    return runs
