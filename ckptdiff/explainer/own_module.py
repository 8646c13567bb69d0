"""A failed load_state_dict of a module that is no transformers model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckptdiff.backends.state_dict import StateDictBackend
from ckptdiff.checks.names.leftover_misfits import BUILD_AS_TRAINED, UNEXPECTED
from ckptdiff.checks.names.wrapped_layers import wrapped_in_the_model
from ckptdiff.comparison.refactoring import infer
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.dtypes import FLOAT32
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import brief, count, unwrapped
from ckptdiff.core.tensors import Shape, Tensor
from ckptdiff.diagnosis import Case, Options, advice, undecided
from ckptdiff.diagnosis.refactoring import RENAMED, each_possibility, in_rules
from ckptdiff.diagnosis.shared_rules import MISSING, OFTEN_TIED, TIED_OR_LOST
from ckptdiff.explainer.load_report import PrintedReport
from ckptdiff.explainer.question import Question
from ckptdiff.storage.memory import MemoryFolder
from ckptdiff.verifier import Examination

_UNKNOWN: Shape = (2, 2)


def explain(question: Question, report: PrintedReport) -> Iterator[Finding]:
    """Yields nothing if it takes a MODEL, and none was given."""
    backend = question.options.backend
    known = {name: tuple(s) for name, s in backend.blueprint.shapes.items()} if backend else {}
    # MODEL may be either side: the checkpoint is the file that is at hand.
    sides = ({*names, *report.mismatched} for names in (report.missing, report.unexpected))
    if backend and not any(side <= known.keys() for side in sides):
        question.observed.append(
            "The --against model does not have these names: is it the right one?"
        )
        return
    known = known or dict.fromkeys(report.mismatched, _UNKNOWN)
    stored = _exchanged(list(known), report.missing, report.unexpected)
    model = _exchanged(list(known), report.unexpected, report.missing)
    wrapped = bool(report.missing) and {*map(unwrapped, stored)} == {*model}
    if not wrapped and (finding := _renaming(report, stored, model)):
        question.inferred.append(
            "The text gives no shapes, so the layers were paired by their names and order; "
            "ckptdiff verify CKPT --against MODEL uses the shapes too."
        )
        if not backend:
            question.inferred.append(
                "Nor does it list the names that both sides have. If numbers shifted, some of "
                "those must move too; --against MODEL shows them."
            )
        yield finding
        moved = set(finding.tensors)
        staying = [(name, pair) for name, pair in report.mismatched.items() if name not in moved]
        theirs, ours = ({name: pair[side] for name, pair in staying} for side in (0, 1))
        yield from findings_by_shapes(theirs, ours, question.options)
    elif backend or wrapped:
        shapes = [
            {
                name: report.mismatched[name][side]
                if name in report.mismatched
                else known.get(name, known.get(unwrapped(name), _UNKNOWN))
                for name in names
            }
            for side, names in enumerate((stored, model))
        ]
        yield from findings_by_shapes(shapes[0], shapes[1], question.options)


def from_the_text_alone(question: Question, report: PrintedReport) -> Iterator[Finding]:
    """Where names are only missing or only left over, a model would add little."""
    if report.mismatched or (report.missing and report.unexpected):
        yield from (
            each.finding for each in wrapped_in_the_model(report.missing, report.unexpected)
        )
        return
    question.without_files("No file was opened; ckptdiff verify CKPT --against MODEL does that.")
    if report.unexpected:
        yield UNEXPECTED.found(
            f"The checkpoint has all that the model needs, and {brief(report.unexpected)} besides: "
            "it was saved from a model that was built with more, by an option or by another "
            "release of the code.",
            advice(BUILD_AS_TRAINED),
            tensors=report.unexpected,
            severity="error",
        ).finding
    elif all(map(OFTEN_TIED.search, report.missing)) and not _both_ends(report.missing):
        yield MISSING.found(
            f"Only {brief(report.missing)} is missing. That is usually tied to the embedding or "
            "the head, and savers such as safetensors and DeepSpeed store a tied weight once.",
            advice(TIED_OR_LOST),
            tensors=report.missing,
        ).finding
    else:
        possibilities = {
            "the model is now built with more, by an option or a newer release": "build it as it "
            "was trained",
            "only the trained parameters were saved": "load the base first, then this with "
            "strict=False",
        }
        message = f"All that is stored fits, but the checkpoint lacks {brief(report.missing)}."
        yield MISSING.found(message, undecided(possibilities), tensors=report.missing).finding


def _both_ends(names: Iterable[str]) -> bool:
    return len({"head" in name or "predictions" in name for name in names}) > 1


def prefix_of_the_model(report: PrintedReport) -> str:
    """A wrapper's, if that is all that sets the loading model's names apart."""
    if {*map(unwrapped, report.missing)} != {*report.unexpected}:
        return ""
    prefixes = {name.removesuffix(unwrapped(name)) for name in report.missing}
    return prefixes.pop() if len(prefixes) == 1 else ""


def _exchanged(names: list[str], going: list[str], coming: list[str]) -> list[str]:
    """The other side's names. Each newcomer takes the place of one that goes."""
    gone, arrivals = set(going), iter(coming)
    swapped = (next(arrivals, None) if name in gone else name for name in names)
    return list(dict.fromkeys([*filter(None, swapped), *arrivals]))


def _renaming(report: PrintedReport, stored: list[str], model: list[str]) -> Finding | None:
    if not (report.missing and report.unexpected):
        return None
    found = infer(dict.fromkeys(stored, ()), dict.fromkeys(model, ()), ordered=True)
    if found.unpaired:
        return None
    new_names = found.new_names(found.possibilities(1)[0])
    shown, rules = in_rules(new_names)
    moved = [old for old, new in new_names.items() if old != new]
    fix, evidence = each_possibility(found, {name: name for name in stored})
    return RENAMED.found(
        f"The model has other names for {count(len(moved), 'tensor')}, as after a refactoring. "
        f"{'If they kept their order, the' if found.open else 'The'} renaming is {shown}.",
        fix,
        tensors=moved,
        rules=rules,
        **evidence,
    ).finding


def findings_by_shapes(
    stored: dict[str, Shape], model: dict[str, Shape], options: Options, strict: bool = True
) -> list[Finding]:
    part = Part({name: Tensor(FLOAT32, shape) for name, shape in stored.items()})
    checkpoint = Checkpoint(
        "the checkpoint", formats.TORCH, MemoryFolder(), {"model": lambda: part}, False
    )
    backend = StateDictBackend("MODEL", model, [], live=False, strict=strict)
    options = replace(options, shapes_only=True, model_class=None, backend=backend)
    case = Case(checkpoint, None, None, options, foreign_config=False)
    return Examination(case).check_fit().findings
