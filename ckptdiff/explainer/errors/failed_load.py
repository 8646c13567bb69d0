"""Rebuilds the checkpoint's header from the error, and runs verify's own checks on it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptdiff.backends import Blueprint, TransformersBackend
from ckptdiff.checks.names.wrapper_prefix import WRAPPER
from ckptdiff.core import formats
from ckptdiff.core.checkpoint import Checkpoint, Part
from ckptdiff.core.dtypes import BY_NAME, FLOAT32
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import Finding
from ckptdiff.core.names import brief, count, listing, pattern, unwrapped
from ckptdiff.core.tensors import Shape, Tensor
from ckptdiff.diagnosis import Case, advice, undecided
from ckptdiff.explainer import own_module
from ckptdiff.explainer.adapter_shapes import adapter_misfits
from ckptdiff.explainer.load_report import PrintedReport, parse_load_report
from ckptdiff.explainer.question import Question
from ckptdiff.loaders.adapters import LORA, PREFIX, saved_spelling
from ckptdiff.storage.memory import MemoryFolder
from ckptdiff.verifier import Examination

_OF_A_LOAD = r"(?i)state_dict|mismatch|conversion|keys?\b[ (]|weights|loading"


def explain(question: Question) -> Iterator[Finding]:
    report = parse_load_report(question.text)
    if not report:
        if question.last("look at the (above report|`?CONVERSION)"):
            raise CkptdiffError("the names are in the LOAD REPORT above this traceback; include it")
        return
    for verb, names in (("misses", report.missing), ("does not expect", report.unexpected)):
        if names:
            question.observed.append(
                f"The load {verb} {count(len(names), 'tensor')}: {brief(names, 2)}."
            )
    for name, (stored, expected) in list(report.mismatched.items())[:1]:
        others = len(report.mismatched) - 1
        more = f" {count(others, 'more shape differs', 'more shapes differ')}." if others else ""
        question.observed.append(
            f"{name} is stored as {list(stored)}; the model has {list(expected)}.{more}"
        )
    raised = re.findall(r"^ {0,20}[\w.]{0,100}(?:Error|Exception)\b.{0,300}", question.text, re.M)
    if raised and not any(re.search(_OF_A_LOAD, line) for line in raised):
        question.observed.append(
            f'That was only a warning. The log ends in "{raised[-1].strip()[:100]}".'
        )
        return
    yield from adapter_misfits(report)
    report.mismatched = {n: s for n, s in report.mismatched.items() if not LORA.fullmatch(n)}
    if not report:
        return

    if question.reference is None and (
        question.options.backend or "in state_dict" in question.sentence
    ):
        if prefix := own_module.prefix_of_the_model(report):
            yield _wrapped_model(prefix)
            return
        findings = list(own_module.explain(question, report))
        if not (findings or question.options.backend):
            findings = list(own_module.from_the_text_alone(question, report))
        yield from findings
        if findings or question.options.backend:
            return
    model = question.model
    listed = set(report.mismatched)
    loader_prefix = _in_model_names(report, model.blueprint)
    named = (*report.missing, *report.mismatched)
    if named and not any(name in _all_shapes(model.blueprint) for name in named):
        question.observed.append(
            f"{model.blueprint.class_name} has none of these names: is --against the right model?"
        )
        return
    model = _as_in_the_error(question, model, report)
    findings = _judge(question, model, report, _all_shapes(model.blueprint))
    # A bare `weight` stands for one tensor of that shape, and was taken for them all.
    is_bare = any("." not in name and name not in report.mismatched for name in listed)
    assumed = list(report.mismatched) if is_bare and len(report.mismatched) > 1 else []
    if any(f.rule == "shape-mismatch" for f in findings) and (whole := _whole_story(model, report)):
        question.inferred.append("The text may list only some of the shapes that differ.")
        findings = _judge(question, model, report, whole)
        fitting = model.blueprint.shapes.items()
        assumed += [n for n, s in fitting if whole.get(n) != s and n not in report.mismatched]
    if assumed:
        findings = [_resting_on(finding, assumed) for finding in findings]
    question.without_files(
        "Tensors that the text does not mention are taken to fit, and no value was seen; "
        "ckptdiff verify on the checkpoint checks both."
    )
    if loader_prefix and not any(f.severity == "error" for f in findings):
        yield _wrapped_model(loader_prefix)
    body, has_head = model.blueprint.body, model.blueprint.has_head
    if report.missing and has_head and not any(name.startswith(body) for name in report.missing):
        question.inferred.append(
            "Only the head is missing. That is normal when fine-tuning starts from a base model, "
            "and a fault when it is your own fine-tune that is loaded."
        )
    mentioned = {*named, *report.unexpected}
    notes = [f for f in findings if f.severity == "note" and mentioned.intersection(f.tensors)]
    question.settled |= bool(notes)
    yield from (f for f in findings if f.severity != "note" or f in notes)


def _resting_on(finding: Finding, assumed: list[str]) -> Finding:
    """An edit that fixes the load only if tensors changed of which the text says nothing."""
    if not finding.fix or not set(finding.tensors).intersection(assumed):
        return finding
    possibilities = {
        f"{brief(assumed, 2)} changed likewise, which the text does not say": finding.fix.summary,
        "not": "no config fits; ckptdiff verify CKPT shows which it is",
    }
    evidence = {**finding.evidence, "assumed": assumed}
    return replace(finding, fix=undecided(possibilities), evidence=evidence)


def _wrapped_model(prefix: str) -> Finding:
    return WRAPPER.found(
        f"The model that was loading expects names that begin with {prefix!r}: it is wrapped, and "
        "the checkpoint is of the plain model.",
        advice("load the weights before wrapping the model, or into the model inside the wrapper"),
    ).finding


def _all_shapes(blueprint: Blueprint) -> dict[str, list[int]]:
    """An older library may store, and so complain of, a table that this one leaves out."""
    return blueprint.unsaved | blueprint.shapes


def _in_model_names(report: PrintedReport, blueprint: Blueprint) -> str:
    """Respell the names that the loading model gave. Returns the wrapper's prefix, if any."""
    shapes, base = _all_shapes(blueprint), blueprint.body

    def own(name: str) -> str:
        plain = saved_spelling(unwrapped(name)).removeprefix(PREFIX)
        plain = re.sub(r"\.(base_layer|original_module)\.", ".", plain)
        spellings = (name, plain, base + plain, plain.removeprefix(base), plain.partition(".")[2])
        return next((spelling for spelling in spellings if spelling in shapes), name)

    mismatched: dict[str, tuple[Shape, Shape]] = {}
    for name, pair in report.mismatched.items():
        # transformers 4.5x loads one module at a time, and so names only `weight`.
        alike = (
            n for n, s in blueprint.shapes.items() if n.endswith(f".{name}") and tuple(s) == pair[1]
        )
        mismatched |= dict.fromkeys(list(alike) if "." not in name else [own(name)], pair)
    report.mismatched = mismatched or report.mismatched
    prefixes = {name.removesuffix(own(name)) for name in report.missing if name.endswith(own(name))}
    report.missing = [own(name) for name in report.missing]
    return prefixes.pop() if len(prefixes) == 1 else ""


def _as_in_the_error(
    question: Question, model: TransformersBackend, report: PrintedReport
) -> TransformersBackend:
    """MODEL may be the checkpoint's side of the mismatch, or neither side."""
    shapes = _all_shapes(model.blueprint)
    expected = {name: pair[1] for name, pair in report.mismatched.items() if name in shapes}
    if all(tuple(shapes[name]) == shape for name, shape in expected.items()):
        return model
    edits = _edits_for(model, expected)
    if edits:
        settings = listing([f"{field} {value}" for field, value in edits.items()])
        question.inferred.append(
            f"The model that was loading had {settings}, unlike the --against model."
        )
    return model.with_edits(edits)


def _edits_for(model: TransformersBackend, known: dict[str, Shape]) -> dict[str, object]:
    found = {n: list(known[n]) if n in known else None for n in model.blueprint.shapes}
    return next(iter(model.solve(found, [], []).options), {})


def _whole_story(model: TransformersBackend, report: PrintedReport) -> dict[str, list[int]] | None:
    edits = _edits_for(model, {name: pair[0] for name, pair in report.mismatched.items()})
    return _all_shapes(model.with_edits(edits).blueprint) if edits else None


def _judge(
    question: Question,
    model: TransformersBackend,
    report: PrintedReport,
    shapes: dict[str, list[int]],
) -> list[Finding]:
    part = Part(_header(model, report, shapes))
    checkpoint = Checkpoint(
        "the checkpoint", formats.TORCH, MemoryFolder(), {"model": lambda: part}, False
    )
    config = {**model.config, "architectures": [model.blueprint.class_name]}
    options = replace(question.options, shapes_only=True, model_class=None)
    case = Case(checkpoint, config, None, options, foreign_config=False)
    return Examination(case).check_structure().findings


def _header(
    model: TransformersBackend, report: PrintedReport, shapes: dict[str, list[int]]
) -> dict[str, Tensor]:
    blueprint = model.blueprint
    absent = {alias for name in report.missing for alias in blueprint.tie_of.get(name, [name])}
    absent &= {*report.missing, *(copy for group in blueprint.tied for copy in group[1:])}
    stored = {
        name: shapes[name] for name in blueprint.shapes if name in shapes and name not in absent
    }
    # A tied copy is seldom stored, and so follows its owner unmentioned. Not so the owner, nor a
    # head that the config unties, whatever the installed library makes of that.
    untied = model.config.get("tie_word_embeddings") is False
    for owner, *copies in blueprint.tied:
        if owner in report.mismatched:
            followers = (name for name in copies if name in blueprint.embeddings or not untied)
            stored |= {name: list(report.mismatched[owner][0]) for name in followers}
    stored |= {name: list(shape) for name, (shape, _) in report.mismatched.items()}
    # The text gives no shape for a stranger. It has that of the tensor that it most resembles.
    by_pattern = {pattern(name): shape for name, shape in shapes.items()}
    by_ending = {n.partition(".")[2]: s for n, s in by_pattern.items()} | by_pattern
    for name in report.unexpected:
        steps = pattern(saved_spelling(unwrapped(name))).split(".")
        endings = (".".join(steps[cut:]) for cut in range(len(steps) - 1))
        stored[name] = next((by_ending[e] for e in endings if e in by_ending), [2, 2])
    integers = tuple(blueprint.integers)
    return {
        name: Tensor(BY_NAME["int64"] if name.endswith((*integers, "_ids")) else FLOAT32, shape)
        for name, shape in stored.items()
    }
