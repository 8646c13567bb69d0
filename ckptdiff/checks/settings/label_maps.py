from __future__ import annotations

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import is_label_id, label_names
from ckptdiff.core.names import listing, ranges
from ckptdiff.diagnosis import Case, Diagnosis, Effects, Rule, advice, lossless, undecided
from ckptdiff.diagnosis.labels import as_edit, has_classes, is_made_up, naming, reordered
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs

INVALID = Rule(
    "label-map-invalid",
    "error",
    "id2label does not number the head's outputs from 0.",
    "The model loads, and a pipeline raises KeyError for the class that has no name. The others "
    "get their neighbour's.",
    "repair renumbers a classifier's names that count from 1. Otherwise give them with "
    "`--set id2label=...`.",
)
DISAGREE = Rule(
    "label-order",
    "warning",
    "id2label names the classes in another order than label2id, or than MODEL does.",
    "Pipelines go by id2label, and zero-shot classification and many training scripts by label2id. "
    "If the wrong one is used, the classes are swapped and nothing fails.",
    "repair fills in an id2label that has only made-up names. Otherwise choose with "
    "`--set id2label=...`; label2id follows.",
)


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    config = case.draft.config or {}
    stated = config.get("id2label")
    if not (has_classes(case.blueprint) and isinstance(stated, dict) and stated):
        return
    if not all(map(is_label_id, stated)):  # the library refuses the config, which has its finding
        return
    numbers = sorted(map(int, stated))
    if numbers != list(range(len(numbers))):
        yield _misnumbered(case, stated, numbers)
    elif "id2label" not in case.options.config_edits:
        yield from _ordered(case, label_names(config), config.get("label2id"))


def _misnumbered(case: Case, stated: Config, numbers: list[int]) -> Diagnosis:
    outputs = len(numbers)
    absent = next(n for n in range(outputs) if n not in numbers)
    message = (
        f"id2label has the ids {ranges(numbers)}, and the head's classes are "
        f"{ranges(range(outputs))}. A pipeline raises KeyError {absent}, or gives a class the name "
        "of another."
    )
    if "Classif" not in case.blueprint.class_name:
        # Such a head has one more output, or an id that the loss ignores, so training ran.
        message += f" If it was trained on these ids, class {outputs} was taken for the background."
        return INVALID.found(message, advice("name every id from 0, as training used them"))
    if numbers != list(range(1, outputs + 1)):
        return INVALID.found(message, advice("number the names from 0, with --set id2label=..."))
    names = {str(int(number) - 1): stated[number] for number in sorted(stated, key=int)}
    other = _names_in((case.draft.config or {}).get("label2id"), outputs)
    if reordered(list(names.values()), other):
        possibilities = {"training went by id2label": list(names.values()), "by label2id": other}
        return INVALID.found(
            f"{message} label2id counts from 0, and has the classes in another order.",
            undecided({history: naming(order) for history, order in possibilities.items()}),
        )
    witness = f"the head has no output {outputs}, so training cannot have used these ids"
    fix = lossless("number the same names from 0", witness)
    return INVALID.found(message, fix, fixed=case.draft.with_config({"id2label": names}))


def _ordered(case: Case, names: list[str], inverse: object) -> Effects:
    other = _names_in(inverse, len(names))
    model = case.reference if case.reference_fields else None
    theirs = label_names(model.config) if model else []
    if other and is_made_up(names) and not is_made_up(other):
        yield DISAGREE.found(
            f"Only label2id has the classes' names ({listing(other, 4)}), so a pipeline answers "
            "with LABEL_0 and the like.",
            lossless("fill id2label from label2id", "id2label has only the library's own names"),
            fixed=case.draft.with_config(as_edit(other)),
        )
    elif swapped := reordered(names, other):
        message = f"id2label and label2id contradict each other: {swapped} in label2id."
        # The map that is as in MODEL may be the stale one, so MODEL is no evidence.
        possibilities = {"training went by id2label": names, "by label2id": other}
        yield DISAGREE.found(message, undecided({k: naming(v) for k, v in possibilities.items()}))
    elif model and (swapped := reordered(names, theirs)):
        yield DISAGREE.found(
            f"It has the classes of {model.name} in another order: {swapped} there.",
            undecided(
                {"its head was retrained": "nothing needs to be done", "not": naming(theirs)}
            ),
        )


def _names_in(inverse: object, outputs: int) -> list[str]:
    """By their ids; empty unless each output has one. Ids are often saved as text."""
    if not isinstance(inverse, dict) or not all(map(is_label_id, inverse.values())):
        return []
    by_id = {int(number): name for name, number in inverse.items()}
    return [by_id[n] for n in range(outputs)] if by_id.keys() == set(range(outputs)) else []
