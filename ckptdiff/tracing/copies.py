"""Which models are copies, casts and exports of which."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ckptdiff.comparison.samples import (
    Sample,
    are_related,
    cosines,
    shared_rows,
    squares,
    unequal_rows,
)
from ckptdiff.core.config_edits import flat_fields
from ckptdiff.core.dtypes import Array
from ckptdiff.core.names import count, listing
from ckptdiff.core.run_results import StepKind
from ckptdiff.core.settings import is_harmless
from ckptdiff.tracing.family import Family
from ckptdiff.tracing.graph import Link, Node


def link_copies(family: Family, bases: set[Node]) -> None:
    """Equal weights have no direction, so something else must show which came first."""
    rank = {node: _rank(family, node, bases) for node in family.nodes}
    for node in sorted(_unlinked(family), key=rank.__getitem__, reverse=True):
        sample = family.samples[node]
        originals = [
            each
            for each in family.nodes
            if rank[each] > rank[node] and (each.is_quantized or not each.is_converted)
            if not len(unequal_rows(sample, family.samples[each]))
            and _has_the_tensors_of(family, node, each)
            and not each.descends_from(node)
        ]
        if originals:
            node.link = _copy_of(family, node, closest(family, node, originals), originals)


def link_spoiled_copies(family: Family, bases: set[Node]) -> None:
    """Those with most tensors equal, and the others unlike anything that training leaves."""
    rank = {node: _rank(family, node, bases) for node in family.nodes}
    for node in _unlinked(family):
        sample = family.samples[node]
        for each in reversed([n for n in family.nodes if not (n.is_adapter or n.is_export)]):
            theirs = family.samples[each]
            is_earlier = each.link or rank[each] > rank[node]
            is_earlier = is_earlier or sample.spoiled.sum() > theirs.spoiled.sum()
            if not is_earlier or each.descends_from(node) or _task(each) != _task(node):
                continue
            unequal, shared = unequal_rows(sample, theirs), len(shared_rows(sample, theirs))
            spoiled = len(unequal) + sample.spoiled.sum()
            if spoiled and 2 * len(unequal) < shared and _by_accident(sample, theirs, unequal):
                equal = f"{shared - len(unequal):,} of {count(shared, 'tensor')}"
                evidence = f"A sample of {equal} equals that of {each.path}."
                node.link = Link("copied", [each], f"copy{_of(each)}", evidence)
                break


def link_exports(family: Family) -> None:
    exports = [node for node in family.nodes if node.is_export and node.found and not node.link]
    for node in sorted(exports, key=lambda each: family.samples[each].coarseness):
        sample = family.samples[node]
        candidates = [
            each
            for each in family.nodes
            if not each.is_export or _could_be_converted_again(family, each, node)
            if (each.base or not each.is_adapter) and not each.descends_from(node)
            if are_related(family.samples[each], sample)
        ]
        if candidates:
            node.link = _export_of(family, node, family.sources_of(node, candidates))


def closest(family: Family, node: Node, equals: list[Node]) -> Node:
    """Among models with one set of weights: by the small files, then as people usually work."""

    def order(each: Node) -> tuple[object, ...]:
        assert each.model and node.model
        # An adapter's settings are of another kind, so only its tokenizer can be compared.
        lacks_tokenizer = node.model.has_tokenizer and not each.model.has_tokenizer
        made_from = each.is_converted and node.model.converter.is_second_stage
        return (
            each.is_adapter,
            lacks_tokenizer,
            0 if each.is_adapter or not equals[1:] else family.differences(each, node),
            not made_from,
            each.is_export,
            each.run is not None,
            -(each.step or 0),
            sum(1 for _ in each.ancestors()),
        )

    return min(equals, key=order)


def undecided(kind: str, rivals: list[Node]) -> str:
    names = listing([each.path for each in rivals], 4)
    return f"Its values fit {names} equally well, so they cannot show which was {kind}."


def _unlinked(family: Family) -> list[Node]:
    return [n for n in family.nodes if n.found and not (n.link or n.run or n.is_export)]


def _rank(family: Family, node: Node, bases: set[Node]) -> tuple[object, ...]:
    """Of two models with equal values, the higher is the original."""
    sample = family.samples[node]
    run = [each for each in family.nodes if each.run is node.run] if node.run else []
    # A run in which nothing moved has its base's weights, and is not the original of that.
    has_moved = len(run) == 1 or (bool(run) and not family.are_equal(run[0], run[-1]))
    return (
        node.is_quantized,
        -sample.coarseness,
        not node.found,
        has_moved,
        node in bases,
        node.was_trained and not run,
        not sample.is_upcast,
    )


def _task(node: Node) -> object:
    config = node.model.config if node.model else {}
    return config.get("architectures"), config.get("id2label")


def _config(node: Node) -> object:
    fields = flat_fields(node.model.config if node.model else {})
    return _task(node), {field: v for field, v in fields.items() if not is_harmless(field)}


def _has_the_tensors_of(family: Family, node: Node, original: Node) -> bool:
    """A new head on a frozen body, or a grown vocabulary, makes another model."""
    ours, theirs = family.samples[node], family.samples[original]
    shared = len(shared_rows(ours, theirs, matrices=True))
    if node.is_adapter != original.is_adapter or ours.vocabulary > theirs.vocabulary or not shared:
        return False
    has_lost_some = theirs.is_matrix.sum() > shared and _config(node) == _config(original)
    return bool(
        shared == ours.is_matrix.sum() and (shared == theirs.is_matrix.sum() or has_lost_some)
    )


def _by_accident(sample: Sample, original: Sample, rows: Array) -> bool:
    """Whether each of these rows is unrelated to the original's, or a multiple of it."""
    ours, theirs = sample.values[rows], original.values[rows]
    apart = np.sqrt(squares(ours - theirs) / (squares(theirs) + 1e-300))
    alike = cosines(sample, original, rows)
    is_far = (alike < 0.6) | ((alike > 0.999) & (apart > 0.2))
    # A bias that was zero is far from any trained one.
    return bool((is_far & (sample.is_matrix[rows] | ~sample.is_constant(rows))).all())


def _of(original: Node) -> str:
    return f" of {original.label}" if original.run else ""


def _copy_of(family: Family, node: Node, original: Node, equals: list[Node]) -> Link:
    assert node.checkpoint
    ours, theirs = (_stored_as(family, each) for each in (node, original))
    evidence = f"A sample of every tensor equals that of {original.path}"
    evidence += "." if ours == theirs else f", in {ours}."
    other_form = (
        original.checkpoint and original.checkpoint.owns_folder != node.checkpoint.owns_folder
    )
    summary = f"copy{_of(original)}" if ours == theirs else f"{ours} copy{_of(original)}"
    kind: StepKind = "converted" if other_form or original.is_quantized else "copied"
    return Link(kind, [original], summary, evidence + _twins(original, equals), same_weights=True)


def _twins(chosen: Node, equals: list[Node]) -> str:
    others = [each.path for each in equals if each is not chosen and not each.is_adapter]
    return f" The same weights are in {listing(others)}." if others else ""


def _stored_as(family: Family, node: Node) -> str:
    sizes: Counter[str] = Counter()
    for tensor in family.weights[node].standard().tensors.values():
        sizes[tensor.stored_as] += tensor.numel
    return sizes.most_common(1)[0][0] if sizes else "an unknown format"


def _could_be_converted_again(family: Family, source: Node, node: Node) -> bool:
    is_finer = 1.5 * family.samples[source].coarseness < family.samples[node].coarseness
    return is_finer and node.is_quantized and (node.is_converted or not source.is_converted)


def _export_of(family: Family, node: Node, rivals: list[Node]) -> Link:
    kind: StepKind = "quantized" if node.is_quantized else "converted"
    if not family.are_one(rivals):
        return Link(kind, [], kind, undecided(kind, rivals), among=rivals)
    source = closest(family, node, rivals)
    parents = [source.base, source] if source.base else [source]
    summary = f"{kind} from {source.label}" if source.run else kind
    evidence = f"Of the models here, its values fit those of {source.path} best."
    return Link(kind, parents, summary, evidence + _twins(source, rivals), same_weights=True)
