"""The one rule that every default fix of names, shapes or the config must pass.

That the names fit after a fix does not show that the result is the model that was trained. So the
fixes are judged together, by what the model computes with once they are made: they must not leave
a trained tensor unused, or bring an untrained one into use. Otherwise the user has to choose.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ckptdiff.core.findings import Finding, Severity
from ckptdiff.core.names import SPARE_MODULE, brief, flag, is_under, natural_sorted, parent
from ckptdiff.core.renames import selectors_for
from ckptdiff.diagnosis import Case, Diagnosis, Draft, undecided
from ckptdiff.diagnosis.config_fix import as_flags
from ckptdiff.diagnosis.corroboration import confirmed_by, run_configs
from ckptdiff.diagnosis.optimizers import optimizer_was_made_for
from ckptdiff.diagnosis.trained import TrainingEvidence, counterparts
from ckptdiff.diagnosis.view import View
from ckptdiff.stats import equal_values

_NUMBERED_MODULE = re.compile(r"\.\d+(?=\.)")


@dataclass(frozen=True)
class Step:
    """A default fix, with the drafts before and after it."""

    finding: Finding
    before: Draft
    after: Draft

    @property
    def renames(self) -> bool:
        return self.before.tensors.keys() != self.after.tensors.keys()


@dataclass(frozen=True)
class Objection:
    """A default fix that must not be made, and the question that takes its place."""

    to: Finding
    question: Diagnosis


def objection_to(case: Case, steps: Sequence[Step]) -> Objection | None:
    """`case.draft` has all of the fixes."""
    if not (steps and case.has_model):
        return None
    return (
        _trained_left_unused(case, steps)
        or next(filter(None, (_unproven_layers(case, step) for step in steps)), None)
        or _untrained_taken_for_used(case, steps)
    )


def objection_to_borrowed_config(case: Case, findings: Iterable[Finding]) -> Objection | None:
    """A folder names a class. A bare state dict gets the base's, which may not be its own."""
    described = case.checkpoint.config or case.options.model_class or case.is_adapter
    if described or not case.has_transformers_model:
        return None
    unused = _maybe_trained(case, case.view.stored_or_own(case.unexpected))
    finding = next((each for each in findings if {*each.tensors} & {*unused}), None)
    if finding is None:
        return None
    choices = _used_or_dropped(
        case.draft, unused, "name its class with --class, or load it with your own"
    )
    reason = "If they were trained, the folder would load and compute something else."
    return _objection(case, Step(finding, case.draft, case.draft), reason, choices, ())


def _trained_left_unused(case: Case, steps: Sequence[Step]) -> Objection | None:
    unused = _maybe_trained(case, case.view.stored_or_own(case.unexpected))
    if not unused:
        return None
    step = next((step for step in steps if step.renames), steps[0])
    stored = _names_in(steps[0].before, case.draft, unused)
    if models := _two_models(steps[0].before, stored):
        choices = {
            f"{kept} is the model that you want": "repair with "
            f"{flag('--rename', f'^{kept}=')} {flag('--drop', f'^{dropped}')}"
            for kept, dropped in (models, models[::-1])
        }
        reason = "It may hold two models; take one with --rename."
        return _objection(case, step, reason, choices, case.unexpected)
    reason = (
        f"The checkpoint also holds {brief(stored)}, which {case.blueprint.class_name} does not "
        "use. If that was trained, the repaired model would load and compute something else."
    )
    choices = _used_or_dropped(
        steps[0].before, stored, "load it with the class that it was trained as"
    )
    return _objection(case, step, reason, choices, case.unexpected, also=stored)


def _used_or_dropped(draft: Draft, unused: list[str], to_use_them: str) -> dict[str, str]:
    return {
        "the model computes with those tensors": to_use_them,
        "only training needed them": f"repair with {_drop_flags(draft, unused)}",
    }


def _maybe_trained(case: Case, unused: list[str]) -> list[str]:
    """Those that are not shown to be counters, frozen copies or spare parts of the base."""
    tensors = case.draft.tensors
    # A packed weight has no tensor of its own name.
    weights = [n for n in unused if n not in tensors or tensors[n].dtype.kind == "float"]
    if not weights or optimizer_was_made_for(case, case.blueprint):
        return []
    plain = {name: tensors[name] for name in weights if name in tensors}
    used = {name: tensor for name, tensor in tensors.items() if name not in case.view.not_loaded}
    evidence, twins = TrainingEvidence(case, plain), counterparts(case, plain, used)

    def harmless(name: str) -> bool:
        if SPARE_MODULE.search(name):  # loaders bring these along, whether they are used or not
            shown = evidence.of([name])
            return not (shown and shown.trained)
        repeated = name in twins and equal_values(tensors[name], twins[name])
        return repeated or evidence.equals_base(name)

    return [name for name in weights if name not in plain or not harmless(name)]


def _two_models(draft: Draft, unused: list[str]) -> tuple[str, str] | None:
    """The two top-level modules, if the unused one has the names of the other."""
    inside: dict[str, set[str]] = {}
    for name in draft.tensors:
        top, _, rest = name.partition(".")
        inside.setdefault(top, set()).add(rest)
    tops = sorted({name.partition(".")[0] for name in unused})
    if len(inside) != 2 or len(tops) != 1:
        return None
    (other,) = inside.keys() - tops
    shared = inside[tops[0]] & inside[other]
    return (tops[0], other) if 2 * len(shared) > len(inside[tops[0]]) > 4 else None


def _unproven_layers(case: Case, step: Step) -> Objection | None:
    """Lowering the layer count of a live model leaves the other layers stored, and idle."""
    before = case.try_view(step.before)
    if step.before.config == step.after.config or before is None:
        return None
    had = {module for name in before.blueprint.shapes for module in _numbered_modules(name)}
    gained: dict[str, list[str]] = {}
    for name in case.view_of(step.after).blueprint.shapes:
        if layer := next((each for each in _numbered_modules(name) if each not in had), None):
            gained.setdefault(layer, []).extend(_plain(case, [name]))
    edits = step.finding.evidence.get("edits")
    if not (gained and edits) or confirmed_by(case, run_configs(case), edits):
        return None
    evidence = TrainingEvidence(case, case.draft.tensors)
    shown = [evidence.of(names) for names in gained.values()]
    if all(each and each.trained for each in shown):
        return None
    idle = all(each and not each.trained for each in shown) and _sibling_moved(
        case, evidence, next(iter(gained)), gained
    )
    # A config that is the base's, or that shapes contradict, says nothing about the depth.
    discredited = step.before.config_in_doubt or before.load.mismatched.keys() & set(
        case.model_names(step.finding.tensors)
    )
    if not idle and (case.checkpoint.config is None or discredited):
        return None
    names = [name for names in gained.values() for name in names]
    if idle:
        reason = (
            f"Those tensors equal those of {evidence.base_name} bit for bit while the other layers "
            "moved, so training most likely skipped them, as from_pretrained does."
        )
    else:
        hint = "" if evidence.base_name else "; a local copy of the base as --against would"
        reason = f"Nothing shows whether training used {brief(gained)}{hint}."
    choices = {
        "the model was made shallower by lowering that count": "it loads as it was trained; "
        f"to remove the idle layers, repair with {_drop_flags(case.draft, names)}",
        "it ran every stored layer": f"repair with {as_flags(edits)}",
    }
    loads = not (before.load.missing or before.load.mismatched)
    stated = {field: before.blueprint.fields.get(field) for field in edits}
    opening = (
        f"The checkpoint stores {brief(gained)}, but its config has "
        f"{', '.join(f'{field} {value}' for field, value in stated.items())}."
    )
    return _objection(
        case, step, reason, choices, (), "warning" if idle and loads else None, opening
    )


def _untrained_taken_for_used(case: Case, steps: Sequence[Step]) -> Objection | None:
    """A bare state dict does not say which of the base's modules its own forward pass called."""
    described = case.checkpoint.config is not None and case.try_view(steps[0].before) is not None
    if described or case.options.model_class or not case.by_transformers:
        return None
    evidence = TrainingEvidence(case, case.draft.tensors)
    if evidence.base_name is None:
        return None
    modules: dict[str, list[str]] = {}
    for name in case.blueprint.matrices:
        module = next(iter(_numbered_modules(name)), parent(name))
        modules.setdefault(module, []).extend(_plain(case, [name]))
    unmoved = {m: [evidence.equals_base(n) for n in names] for m, names in modules.items() if names}
    if any(any(flags) and not all(flags) for flags in unmoved.values()):
        return None  # only some matrices were trained, as by a LoRA, so the rest was frozen
    trained = [module for module, flags in unmoved.items() if not any(flags)]
    lists = {parent(module) for module in trained if module.rpartition(".")[2].isdecimal()}
    # Freezing starts at the bottom, so only what comes after the last trained layer stands out.
    idle = [
        module
        for module, flags in unmoved.items()
        if all(flags) and lists
        if ("pooler" in module and "Classification" in case.blueprint.class_name)
        or (parent(module) in lists and _is_above(module, trained))
    ]
    if not idle:
        return None
    class_name = case.blueprint.class_name
    reason = (
        f"{class_name} computes with {brief(idle)}, which equals that of {evidence.base_name} bit "
        "for bit while the layers before it moved. So the trained model may never have used it."
    )
    choices = {
        f"it was a {class_name} with that part frozen": f"repair with --class {class_name}",
        "it skipped that part": "load it with the class that it was trained as",
    }
    return _objection(case, steps[0], reason, choices, ())


def _is_above(layer: str, others: Iterable[str]) -> bool:
    siblings = [other for other in others if parent(other) == parent(layer)]
    return natural_sorted([*siblings, layer])[-1] == layer


def _sibling_moved(
    case: Case, evidence: TrainingEvidence, layer: str, besides: Iterable[str]
) -> bool:
    names = [
        name
        for name in case.blueprint.matrices
        if is_under(name, parent(layer)) and not any(is_under(name, each) for each in besides)
    ]
    shown = evidence.of(_plain(case, names))
    return bool(shown and shown.trained)


def _objection(
    case: Case,
    step: Step,
    reason: str,
    choices: dict[str, str],
    about: Iterable[str],
    severity: Severity | None = None,
    opening: str | None = None,
    also: Iterable[str] = (),
) -> Objection:
    """The question accounts for every name that the fix would have put right."""
    finding = step.finding
    before = case.try_view(step.before)
    after = case.view if step.renames else case.try_view(step.after)
    settles = {*about, *finding.tensors}
    if before and after:
        left = set(after.load.missing) if step.renames else _misfits(after)
        settles |= _misfits(before) - left
    asked = replace(
        finding,
        severity=severity or finding.severity,
        message=f"{opening or finding.message} {reason}",
        tensors=tuple(dict.fromkeys([*finding.tensors, *also])),
        fix=undecided(choices),
        evidence={**finding.evidence, "blocks_repair": True},
    )
    return Objection(finding, Diagnosis(asked, None, tuple(settles), (), blocks_repair=True))


def _misfits(view: View) -> set[str]:
    load = view.load
    return {*load.missing, *load.unexpected, *load.mismatched, *load.unconvertible}


def _plain(case: Case, model_names: Iterable[str]) -> list[str]:
    """The stored tensors that load into these, leaving out packed ones."""
    stored = (name for model_name in model_names for name in case.view.stored_as(model_name))
    return [name for name in stored if name in case.draft.tensors]


def _numbered_modules(name: str) -> list[str]:
    """The layers or blocks that hold a tensor, the outermost first."""
    return [name[: match.end()] for match in _NUMBERED_MODULE.finditer(name)]


def _names_in(earlier: Draft, later: Draft, names: list[str]) -> list[str]:
    """What these tensors were called before any fix renamed them."""
    tensors = {later.tensors[name] for name in names if name in later.tensors}
    return [name for name, tensor in earlier.tensors.items() if tensor in tensors] or names


def _drop_flags(draft: Draft, names: list[str]) -> str:
    others = draft.tensors.keys() - set(names)
    return " ".join(flag("--drop", selector) for selector in selectors_for(names, others))
