"""With --source: the tensors that only the copy has, or only its source."""

from __future__ import annotations

from contextlib import suppress

from ckptdiff.backends import Blueprint, Unavailable
from ckptdiff.comparison import Comparison
from ckptdiff.comparison.ties import tied_copies
from ckptdiff.comparison.unneeded import unneeded
from ckptdiff.core.names import SPARE_MODULE, brief, count, is_constant, is_under, parent, unwrapped
from ckptdiff.core.tensors import Tensor
from ckptdiff.diagnosis import Case, Draft, Effects, undecided
from ckptdiff.diagnosis.shared_rules import SOURCE_DIFFERS, export_again
from ckptdiff.model import Model


def lost_tensors(case: Case, comparison: Comparison) -> list[str]:
    """What the source's own model would not load is no loss."""
    found = comparison.weights
    lone = _needed(found.only_a, *comparison.comparable)
    if not lone or not comparison.a.config:
        return lone
    tensors = {unwrapped(name): tensor for name, tensor in comparison.a.tensors.items()}
    try:
        view = case.view_of(Draft(case.draft.source, tensors, {}, comparison.a.config))
        needless = view.not_loaded if not view.load.missing else set()
    except Unavailable:
        needless = set()
    return [name for name in lone if unwrapped(name) not in needless]


def extra_tensors(case: Case, comparison: Comparison) -> list[str]:
    """Old GPTQ exports add biases of zeros."""
    found = comparison.weights
    lone = _needed(found.only_b, *comparison.comparable[::-1])
    unused = case.view.not_loaded if lone and case.has_model else set()
    return [
        name
        for name in lone
        if name not in unused and name.endswith(("weight", "bias"))
        if len(found.only_b[name].shape) != 1 or found.only_b[name].values().any()
    ]


def _needed(alone: dict[str, Tensor], holder: Model, other: Model) -> list[str]:
    """Less tied copies, constants, and tables that the other's loader computes."""
    copies = tied_copies(alone, holder, other, read_values=True)
    names = [n for n, tensor in alone.items() if not (is_constant(n, tensor) or n in copies)]
    with suppress(Unavailable):
        excused = unneeded(names, holder, other, read_values=True)
        return [name for name in names if name not in excused]
    return names


def report_lost(case: Case, comparison: Comparison, lost: list[str]) -> Effects:
    message = f"It lacks {count(len(lost), 'tensor')} of {comparison.a.name}: {brief(lost)}."
    if case.has_model and _are_of_no_use(case.blueprint, comparison.a, lost):
        message += f" It was saved as {case.blueprint.class_name}, which has no use for them."
        yield SOURCE_DIFFERS.found(message, tensors=lost, severity="warning")
    else:
        yield SOURCE_DIFFERS.found(message, export_again(case), tensors=lost)


def _are_of_no_use(blueprint: Blueprint, source: Model, lost: list[str]) -> bool:
    """Another task's head, or a part for pre-training that this config does not build."""
    classes = source.config.get("architectures")
    is_other_class = isinstance(classes, list) and blueprint.class_name not in classes

    def is_spare(name: str) -> bool:
        is_built = not blueprint.shapes.keys().isdisjoint(blueprint.spellings(name))
        return bool(SPARE_MODULE.search(name)) and not is_built

    return all(is_spare(n) or (is_other_class and not n.startswith(blueprint.body)) for n in lost)


def report_extra(case: Case, comparison: Comparison, extra: list[str]) -> Effects:
    source = comparison.a
    message = f"It has {count(len(extra), 'tensor')} that {source.name} lacks: {brief(extra)}."
    if source.base and _is_a_head(case, extra):
        head = brief(set(map(parent, extra)))
        possibilities = {
            "the training script itself merged it": "the head is the one from training",
            "it was merged later": "the head is random, and merging again cannot help",
        }
        yield SOURCE_DIFFERS.found(
            f"Its head ({head}) comes from neither the base nor the adapter.",
            undecided(possibilities),
            tensors=extra,
            severity="warning",
        )
    # Loading adds a pooler that the source's class did without.
    elif (source.base or case.has_model) and all(map(SPARE_MODULE.search, extra)):
        yield SOURCE_DIFFERS.found(message, tensors=extra, severity="warning")
    else:
        yield SOURCE_DIFFERS.found(message, export_again(case), tensors=extra)


def _is_a_head(case: Case, names: list[str]) -> bool:
    """Whether they are parameters of the checkpoint's class that lie outside its body."""
    if not case.has_transformers_model:
        return False
    blueprint = case.blueprint
    return blueprint.has_head and all(
        name in blueprint.parameters
        and (not is_under(name, blueprint.base_prefix) or SPARE_MODULE.search(name))
        for name in names
    )
