"""Gives each model of a project its link, the surest kinds of link first."""

from __future__ import annotations

from itertools import pairwise

from ckptdiff.core.findings import Skipped
from ckptdiff.stats import Workers
from ckptdiff.tracing.copies import link_copies, link_exports, link_spoiled_copies
from ckptdiff.tracing.family import families_of
from ckptdiff.tracing.graph import Link, Node, by_run
from ckptdiff.tracing.merges import Merges
from ckptdiff.tracing.training import Training, link_related_roots


def link_models(nodes: list[Node], workers: Workers, shapes_only: bool) -> list[Skipped]:
    """Also says what stood in the way."""
    for run in by_run(nodes).values():
        for before, node in pairwise(run):
            evidence = f"It follows {before.path} in one run."
            node.link = Link("trained", [before], "trained", evidence)
    adapters = [node for node in nodes if node.is_adapter]
    whole = [node for node in nodes if not node.is_adapter]
    bases = {base for node in nodes for base in node.named}
    if shapes_only:
        _link_to_bases(adapters)
        return [Skipped("which model came from which, beyond what names show", "--shapes-only")]
    if any(not node.run for node in adapters):
        for family in families_of(adapters, workers):
            link_copies(family, bases)
    _link_to_bases(adapters)
    reasons: dict[str, Node] = {}
    # A base with nothing but adapters beside it need not be downloaded.
    for family in families_of(whole, workers) if whole[1:] else ():
        link_copies(family, bases)
        merges = Merges(family, [node for node in adapters if node.model])
        merges.link()
        reasons |= {reason: node for node, reason in merges.reasons.items()}
        _link_to_bases(adapters)
        link_spoiled_copies(family, bases)
        Training(family).link()
        link_exports(family)
        link_related_roots(family)
    for node in adapters:
        evidence = "The base that it names cannot be read, and no merge shows it."
        node.link = node.link or Link("trained", [], "trained", evidence)
    return [Skipped(f"whether {n.path} was merged", reason) for reason, n in reasons.items()]


def _link_to_bases(adapters: list[Node]) -> None:
    for node in adapters:
        if node.base and not node.link:
            named = node.base in node.named
            how = "its adapter_config.json names" if named else "it was merged into"
            evidence = f"{node.base.path} is the base that {how}."
            node.link = Link("trained", [node.base], "trained", evidence)
