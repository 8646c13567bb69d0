"""Models of one kind and size, with a sample of each."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from ckptdiff.backends import Unavailable
from ckptdiff.comparison import Comparison
from ckptdiff.comparison.samples import VALUES, Frame, Sample, likeliest_sources, unequal_rows
from ckptdiff.comparison.settings import differences_in, settings_between
from ckptdiff.comparison.value_order import out_of_order
from ckptdiff.core.errors import DamagedFile
from ckptdiff.core.progress import Progress
from ckptdiff.model import Model
from ckptdiff.stats import Workers
from ckptdiff.tracing.graph import Node

_CLOSER_LOOK = 32  # times the values
_MOST_RIVALS = 12


class Family:
    """An adapter may join it too, as what its base computes with it."""

    def __init__(self, anchor: Model, workers: Workers) -> None:
        self.frame, self.workers = Frame(anchor, workers), workers
        self.nodes: list[Node] = []
        self.samples: dict[Node, Sample] = {}
        self.weights: dict[Node, Model] = {}

    def add(self, node: Node, weights: Model) -> bool:
        if sample := self.frame.take(weights):
            self.nodes.append(node)
            node.coarseness = node.coarseness or sample.coarseness
            self.samples[node], self.weights[node] = sample, weights
        return sample is not None

    def are_equal(self, a: Node, b: Node) -> bool:
        """Whether one has the other's values, perhaps in a narrower dtype."""
        x, y = self.samples[a], self.samples[b]
        return not (len(unequal_rows(x, y)) and len(unequal_rows(y, x)))

    def are_one(self, nodes: list[Node]) -> bool:
        first, *others = nodes
        return all(n.origin is first.origin or self.are_equal(first, n) for n in others)

    def sources_of(self, node: Node, candidates: list[Node]) -> list[Node]:
        """Those that its values may have been rounded from. It looks closer while several are."""
        rivals = likeliest_sources(self.samples[node], {c: self.samples[c] for c in candidates})
        if self.are_one(rivals) or len(rivals) > _MOST_RIVALS:
            return rivals
        frame = Frame(self.frame.anchor, self.workers, _CLOSER_LOOK * VALUES)
        larger = {each: s for each in (node, *rivals) if (s := frame.take(self.weights[each]))}
        rivals = likeliest_sources(larger.pop(node), larger)
        if self.are_one(rivals) or not node.is_quantized:
            return rivals
        pairs = {
            each: Comparison(self.weights[each], self.weights[node], self.workers).weights.pairs
            for each in rivals
        }
        return [each for each in rivals if not out_of_order(pairs[each])] or rivals

    def differences(self, source: Node, node: Node) -> int:
        """How many settings differ. Among equal weights, they show which one was copied."""
        assert source.model and node.model
        with suppress(Unavailable):
            comparison = Comparison(source.model, node.model, self.workers)
            return len(differences_in(settings_between(comparison.a, comparison.b)))
        return 0


def families_of(nodes: Iterable[Node], workers: Workers) -> list[Family]:
    """A plain model lends the names, where there is one."""
    readable = [(node, node.model) for node in nodes if node.model]
    readable.sort(key=lambda each: (each[0].is_converted, each[0].is_quantized, not each[1].config))
    families: list[Family] = []
    progress = Progress("sampling the models", len(readable) * 4 * VALUES)
    for node, model in readable:
        with suppress(DamagedFile):  # the checks report it
            model.fetch()
            if not any(family.add(node, model) for family in families):
                families += [new] if (new := Family(model, workers)).add(node, model) else []
        progress.advance(4 * VALUES)
    return families
