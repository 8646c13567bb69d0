from __future__ import annotations

import re
from collections.abc import Iterator

from ckptdiff.core.findings import Severity
from ckptdiff.core.names import brief, indices, listing
from ckptdiff.diagnosis import Case, Effects, Known, Rule, advice, undecided
from ckptdiff.diagnosis.config_fix import config_fix, own_config_agrees
from ckptdiff.diagnosis.corroboration import confirmed_by, run_configs
from ckptdiff.diagnosis.needs import TRANSFORMERS, needs
from ckptdiff.diagnosis.trained import TrainingEvidence
from ckptdiff.diagnosis.view import View
from ckptdiff.loaders.members import is_sentence_model

WRONG_CLASS = Rule(
    "class-mismatch",
    "error",
    "The weights belong to another class than the config's `architectures` names.",
    "The checkpoint holds one task's head and the config names another's, as when a fine-tune is "
    "checked against its base model's config. If the config names no class that transformers has, "
    "the best fit is taken and this is only a note. It is a warning if that name is a wrapper's or "
    "is misspelled, as servers go by it.",
    "A module of your own can have the same names and compute something else. So repair corrects "
    "`architectures` only if one class fits and there is evidence: training moved the pooler that "
    "it reads, the head stems from MODEL's, or the run's other checkpoints name it. Otherwise "
    "choose with `--class`.",
)


_WRAPPERS = re.compile(r"^(FSDP|Parametrized)+")


@needs(TRANSFORMERS)
def check_name(case: Case) -> Effects:
    """from_pretrained goes by model_type, but servers and converters by `architectures`."""
    config = case.draft.config or {}
    named = config.get("architectures")
    if not (isinstance(named, list) and named and isinstance(name := named[0], str)):
        return
    if name == case.blueprint.class_name or "auto_map" in config or case.options.model_class:
        return
    classes = {each.lower(): each for each in case.view.model.classes()}
    meant = classes.get(_WRAPPERS.sub("", name).lower())
    effect = "vLLM and llama.cpp's converter go by that name, and refuse it"
    if meant and meant != name:
        fix, fixed = config_fix(case, {"architectures": [meant]}, "it is that class's name")
        added = " The wrapper put its own name before it." if _WRAPPERS.match(name) else ""
        message = f"architectures names {name}, in place of {meant}: {effect}.{added}"
        yield WRONG_CLASS.found(message, fix, severity="warning", fixed=fixed)
    elif not meant and name.endswith(("CausalLM", "Module", "Parallel", "ValueHead")):
        yield WRONG_CLASS.found(
            f"architectures names {name}, which is no class of the type "
            f"{config.get('model_type')}: {effect}, or build another model.",
            advice("if it computes what a plain class does, name that with repair --class"),
            severity="warning",
        )


@needs(TRANSFORMERS)
def check_head(case: Case) -> Effects:
    """AutoModel drops the head without a word, and saves a folder that is sound in itself."""
    theirs = case.reference.config.get("architectures") if case.reference else None
    if not (isinstance(theirs, list) and theirs and str(theirs[0]).endswith("ForCausalLM")):
        return
    bare = not (case.blueprint.has_head or case.blueprint.generates or case.options.model_class)
    untied = case.blueprint.fields.get("tie_word_embeddings") is False
    if bare and untied and not is_sentence_model(case.checkpoint.folder):
        yield WRONG_CLASS.found(
            f"It was saved as the bare {case.blueprint.class_name}, as AutoModel loads it, without "
            f"the head of {theirs[0]}. It cannot generate text.",
            advice("unless it is to make embeddings, load it with AutoModelForCausalLM to save it"),
            severity="warning",
        )


@needs(TRANSFORMERS)
def check(case: Case) -> Effects:
    config = case.draft.config or {}
    current = case.blueprint.class_name
    named = config.get("architectures")
    declared = isinstance(named, (list, str)) and current in named
    if case.options.model_class:
        if not declared:
            fix, fixed = config_fix(case, {"architectures": [current]}, "you asked for it")
            message = f"Checked as {current}, as --class asks."
            yield WRONG_CLASS.found(message, fix, severity="note", fixed=fixed)
        return
    prefix, is_bare = case.blueprint.body, not case.blueprint.has_head
    prefixed = all(name.startswith(prefix) for name in case.draft.tensors)
    if not declared and is_bare and prefixed and case.view.found:
        yield from _saved_from_a_task_class(case)
        return
    # Without a stray head, a class that fits better would only hide a lost one.
    strays = [name for name in case.unexpected if len(indices(name)) < 2 and "pooler" not in name]
    if case.incomplete or not (strays and (case.missing or not declared or is_bare)):
        return
    if declared and any(indices(n) and (n.startswith(prefix) or is_bare) for n in case.missing):
        return  # every class needs the layers
    fitting = _best_classes(case, perfect=declared)
    if not fitting or current in fitting:
        return
    if not declared:
        yield Known(model_class=fitting[0])
        message = f"The config names no class that transformers has; checked as {fitting[0]}."
        yield WRONG_CLASS.found(message, severity="note", classes=fitting)
        return
    lacks = f" It would lack {brief(case.missing, 2)}." if case.missing else ""
    message = (
        f"The weights are those of {' or '.join(fitting)}, but {case.config_name} names {current}, "
        f"which has no parameter for {brief(strays, 2)}.{lacks}"
    )
    severity: Severity = "error" if case.missing else "warning"
    evidence = TrainingEvidence(case, case.draft.tensors)
    pooler = evidence.of(_pooler(case))
    if witness := not fitting[1:] and _shows_class(case, fitting[0], evidence):
        fix, fixed = config_fix(case, {"architectures": fitting}, witness)
        yield WRONG_CLASS.found(
            message, fix, tensors=strays, severity=severity, fixed=fixed, classes=fitting
        )
        return
    # Only a pooler may be left over, so a class that does without it is a possibility too.
    classes = [*fitting, *(name for name in _taking_the_head(case) if name not in fitting)]
    idle_pooler = pooler is not None and not pooler.trained
    if idle_pooler:
        classes.sort(key=lambda name: _reads_pooler(case, name))
    choices = {f"it was a {name}": f"repair with --class {name}" for name in classes}
    choices["it was a module of your own"] = "load it into that module"
    if own_config_agrees(case, {"architectures": fitting[:1]}):
        choices = {f"it is a {fitting[0]}": "load it with its own config.json, which says so"}
    else:
        message = (
            f"{case.config_name[0].upper()}{case.config_name[1:]} names {current}, which has no "
            f"parameter for {brief(strays, 2)}.{lacks} The names fit {listing(classes)}, but do "
            "not show which hidden states fed the head."
        )
        if idle_pooler:
            message += (
                f" The pooler equals that of {evidence.base_name} bit for bit, so it was either "
                "frozen or not used."
            )
    yield Known(model_class=fitting[0])
    yield WRONG_CLASS.found(
        message,
        undecided(choices),
        tensors=strays,
        severity=severity,
        blocks_repair=True,
        classes=classes,
    )


def _shows_class(case: Case, class_name: str, evidence: TrainingEvidence) -> str | None:
    """The evidence that the model was this class, and not a module with the same names."""
    if witness := confirmed_by(case, run_configs(case), {"architectures": [class_name]}):
        return witness
    # A new head is trained whatever feeds it. A pooler is trained only if the head reads it.
    if _reads_pooler(case, class_name):
        shown = evidence.of(_pooler(case))
        return f"the head reads the pooler: {shown.reason}" if shown and shown.trained else None
    named = case.reference.config.get("architectures") if case.reference else None
    gained = case.view.not_loaded - case.view_of(case.draft, class_name).not_loaded
    if named == [class_name] and evidence.stems_from_base(gained & case.draft.tensors.keys()):
        return f"the head stems from that of {evidence.base_name}, which is a {class_name}"
    return None


def _pooler(case: Case) -> list[str]:
    return [name for name in case.draft.tensors if "pooler" in name.split(".")]


def _reads_pooler(case: Case, class_name: str) -> bool:
    pooler = _pooler(case)
    return bool(pooler) and case.view_of(case.draft, class_name).not_loaded.isdisjoint(pooler)


def _views_by_class(case: Case) -> dict[str, View]:
    views = {name: case.try_view(case.draft, name) for name in case.view.model.classes()}
    return {name: view for name, view in views.items() if view}


def _taking_the_head(case: Case) -> Iterator[str]:
    for name, view in _views_by_class(case).items():
        load = view.load
        fixed_size = load.mismatched and name.endswith("MultipleChoice")
        if not (load.missing or fixed_size) and all("pooler" in n for n in load.unexpected):
            yield name


def _saved_from_a_task_class(case: Case) -> Effects:
    """The prefix shows that there was a head. It is tied, or it is lost."""
    message = "The config names no class that transformers has"
    if heads := [n for n in _best_classes(case, perfect=True) if n != case.blueprint.class_name]:
        yield Known(model_class=heads[0])
        yield WRONG_CLASS.found(
            f"{message}; checked as {heads[0]}.", severity="note", classes=heads
        )
    else:
        yield WRONG_CLASS.found(
            f"{message}. The names are those of a model with a head, but no head is stored.",
            advice("name the class with --class, to see what it would lack"),
            severity="warning",
        )


def _best_classes(case: Case, perfect: bool) -> list[str]:
    views = _views_by_class(case)
    # What no class has a place for, such as a loss's class weights, speaks against none of them.
    homeless = set(case.draft.tensors).intersection(*(view.not_loaded for view in views.values()))
    scores = {}
    for name, view in views.items():
        load = view.load
        strays = [key for key in view.stored_or_own(load.unexpected) if "pooler" not in key]
        # Else a class with fewer parts would fit whatever has lost its head.
        gains = any("pooler" not in key for key in case.view.not_loaded - view.not_loaded)
        excused = homeless if gains else set()
        if not (perfect and (load.missing or not excused.issuperset(strays))):
            # A label count can be corrected, but a multiple-choice head has none to correct.
            fixed_size = bool(load.mismatched) and name.endswith("MultipleChoice")
            scores[name] = (view.misfits, len(load.ignored), fixed_size)
    best = [name for name, score in scores.items() if score == min(scores.values())]
    return sorted(best, key=lambda name: name.endswith("MultipleChoice"))
