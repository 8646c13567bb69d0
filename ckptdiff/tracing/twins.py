"""Two models with the same weights, where --source does not apply: adapters, pipelines, and
copies of which neither is known to be the original."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.comparison import Comparison
from ckptdiff.comparison.settings import differences_in
from ckptdiff.core.findings import Finding, Severity
from ckptdiff.core.names import brief
from ckptdiff.diagnosis import Options, advice
from ckptdiff.diagnosis.config_fix import in_words
from ckptdiff.loaders.side_files import ADAPTER_CONFIG
from ckptdiff.tracing.graph import Node
from ckptdiff.tracing.rules import COPIES_DIFFER


def differences(node: Node, other: Node, options: Options) -> tuple[list[Finding], bool]:
    """Also whether all of the two was compared."""
    if not (node.model and other.model and node.link and node.link.kind == "copied"):
        return [], False
    comparison = Comparison(other.model, node.model, options.workers)
    is_several = bool(node.checkpoint and node.checkpoint.only_members)
    return list(_findings(comparison, node, other)), not (is_several or comparison.left_out)


def _findings(comparison: Comparison, node: Node, other: Node) -> Iterator[Finding]:
    certain: Severity = "error" if node.parents else "warning"
    remedy = advice(f"copy it again from {other.path}" if node.parents else "keep the sound one")
    if unlike := comparison.labels(comparison.weights.pairs.keys() - comparison.copied):
        message = f"It has the weights of {other.path}, except in {brief(unlike)}."
        yield COPIES_DIFFER.found(message, remedy, tensors=unlike, severity=certain).finding
    # An adapter that was saved without a tokenizer uses its base's.
    apart = [
        each
        for each in differences_in(comparison.settings)
        if each.field not in ("model_max_length", "padding_side")
        if not (each.field in ("tokenizer", "processor") and None in (each.a, each.b))
    ]
    if apart:
        is_grave = any(each.file == ADAPTER_CONFIG or each.field == "vocab" for each in apart)
        yield COPIES_DIFFER.found(
            f"It has the weights of {other.path}, but {in_words(apart)}.",
            remedy,
            severity=certain if is_grave else "warning",
            fields=[each.field for each in apart],
        ).finding
