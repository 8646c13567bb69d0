"""What no earlier rule could trace to a cause."""

from __future__ import annotations

import re

from ckptdiff.core.names import SPARE_MODULE, brief, count
from ckptdiff.diagnosis import Case, Effects, Rule, advice
from ckptdiff.diagnosis.config_fix import as_flags
from ckptdiff.diagnosis.shared_rules import MISSING, OFTEN_TIED, TIED_OR_LOST

SHAPE = Rule(
    "shape-mismatch",
    "error",
    "A tensor has another shape than the model's, and no config edit explains it.",
    "The tensor was cut, transposed or taken from another model. "
    "`ignore_mismatched_sizes=True` would replace it with random values.",
    "None. verify names a sound checkpoint of the same run if there is one.",
    loses_values=True,
)
UNEXPECTED = Rule(
    "tensor-unexpected",
    "warning",
    "A stored tensor matches no parameter of the model.",
    "from_pretrained drops it, so whatever it learned is not used. A spare pooler or pre-training "
    "head is only a note. Against a module of your own it is an error, as load_state_dict raises.",
    "None. If another class has a place for it, name that class with `--class`.",
)

BUILD_AS_TRAINED = (
    "build the model as it was trained; if only training needed those tensors, load it with "
    "strict=False"
)
_TRAINING_ONLY = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked")
_READS_POOLER = re.compile(
    r"(Sequence|Image|Video)Classification|MultipleChoice|NextSentence|PreTraining"
)
_PRETRAINING_CLASS = re.compile(r"MaskedLM|CausalLM|LMHead|PreTraining")


def check(case: Case) -> Effects:
    view = case.view
    if mismatched := case.mismatched:
        name, (found, expected) = next(iter(mismatched.items()))
        stored = view.stored_or_own(list(mismatched))
        more = (
            f" In all, {count(len(mismatched), 'shape')} differ: {brief(mismatched)}."
            if len(mismatched) > 1
            else ""
        )
        turned = " It looks transposed." if found[::-1] == expected else ""
        effect = "No config edit explains this, and from_pretrained stops with a size mismatch."
        remedy = "use another copy; ignore_mismatched_sizes would only put random values there"
        if not view.has_config:
            effect = f"{view.backend.call} stops with a size mismatch."
            remedy = "build the module with the sizes that it was trained with"
        yield SHAPE.found(
            f"{name} is {found}; the model needs {expected}.{turned}{more} {effect}",
            advice(remedy),
            tensors=stored,
        )
    yield from _missing(case)
    if view.backend.strict:
        if stored := view.stored_or_own(case.unexpected):
            yield UNEXPECTED.found(
                f"{case.blueprint.class_name} has no parameter for {brief(stored)}, so "
                f"{view.backend.call} raises.",
                advice(BUILD_AS_TRAINED),
                tensors=stored,
                severity="error",
            )
        return
    spare = [name for name in case.unexpected if SPARE_MODULE.search(name)]
    if strays := [name for name in case.unexpected if not SPARE_MODULE.search(name)]:
        stored = view.stored_or_own(strays)
        yield UNEXPECTED.found(
            f"{case.blueprint.class_name} has no parameter for {brief(stored)}, so from_pretrained "
            f"drops {count(len(stored), 'tensor')}.",
            advice("if that is another task's head, name its class with --class"),
            tensors=stored,
        )
    if spare:
        stored = view.stored_or_own(spare)
        message = f"Stored, but not used by {case.blueprint.class_name}: {brief(stored)}."
        yield UNEXPECTED.found(message, tensors=stored, severity="note")


def _twins(case: Case, lost: list[str]) -> list[str]:
    """A state dict as MODEL does not say which of its tensors are tied."""
    stored = case.view.found if all(map(OFTEN_TIED.search, lost)) else ()
    return list(filter(OFTEN_TIED.search, stored))


def _missing(case: Case) -> Effects:
    class_name, prefix = case.blueprint.class_name, case.blueprint.body
    never_had_head = (
        case.stored_as_base_model
        and bool(case.view.found and case.checkpoint.config)
        and not case.checkpoint.format.resumed_by
        and bool(_PRETRAINING_CLASS.search(class_name) or case.checkpoint.folder.published)
    )
    unused, head, lost = [], [], []
    for name in case.missing:
        if case.view.backend.strict:
            lost.append(name)
        elif _TRAINING_ONLY.search(name) or (
            "pooler" in name.split(".") and not _READS_POOLER.search(class_name)
        ):
            unused.append(name)
        elif never_had_head and not name.startswith(prefix):
            head.append(name)
        else:
            lost.append(name)
    if lost:
        pieces = set(lost) & set(case.view.load.unconvertible)
        effect = (
            "Some of the stored pieces are absent or misshapen, so from_pretrained raises."
            if pieces
            else case.view.unless_strict(
                "from_pretrained initialises those weights at random, and only warns."
            )
        )
        strays = [name for name in case.unexpected if not SPARE_MODULE.search(name)]
        remedy = "the values are not in this checkpoint; use another copy"
        remote = bool(strays) and "auto_map" in (case.draft.config or {})
        if case.view.backend.strict and all(
            case.view.found.keys() & case.blueprint.tie_of.get(name, ()) for name in lost
        ):
            remedy = "they are tied to stored tensors, so load it with strict=False"
        elif not case.blueprint.parameters and (twins := _twins(case, lost)):
            effect += f" Savers store a tied weight once, and {brief(twins, 1)} is stored."
            remedy = TIED_OR_LOST
        elif strays:
            remedy = f"if it is stored as {brief(strays, 1)}, say so with --rename OLD=NEW"
        if case.checkpoint.format.has_engine and not strays:
            effect += " DeepSpeed leaves out frozen weights if told to (exclude_frozen_parameters)."
        switches = [f for f, v in case.blueprint.fields.items() if "bias" in f and v is True]
        if switches and len(lost) > 1 and all(name.endswith(".bias") for name in lost):
            remedy = (
                f"if the model was built without them, repair with {as_flags({switches[0]: False})}"
            )
        if remote:
            effect += " The config names remote code, which may expect the stored names."
        lacks = (
            f"{count(len(lost), 'tensor')}: {brief(lost)}" if case.draft.tensors else "every tensor"
        )
        yield MISSING.found(
            f"The checkpoint lacks {lacks}. {effect}",
            advice(remedy),
            tensors=lost,
            severity="warning" if remote else "error",
        )
    if head:
        yield MISSING.found(
            f"The weights are those of the bare model, though the config names {class_name}. Load "
            f"it with AutoModel; under that class {brief(head)} would be random.",
            tensors=head,
            severity="warning",
        )
    if unused:
        yield MISSING.found(
            f"Not stored, and not used in ordinary inference: {brief(unused)}.",
            tensors=unused,
            severity="note" if all(map(_TRAINING_ONLY.search, unused)) else "warning",
        )
