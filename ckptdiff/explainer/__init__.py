"""From a pasted error to its cause.

Each module of `errors` has its `Rule`s and a generator `explain(question)`. It takes
the numbers and names from the wording, and everything else from the model.
"""

from __future__ import annotations

from ckptdiff.backends import Unavailable
from ckptdiff.core.checkpoint import Checkpoint
from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.findings import serious_in
from ckptdiff.core.results import VerifyResult
from ckptdiff.core.run_results import ExplainResult
from ckptdiff.diagnosis import Options, Rule, rules_in
from ckptdiff.explainer.errors import (
    absent_file,
    beyond_table,
    failed_load,
    other_release,
    out_of_memory,
    refused_by_server,
    unreadable_file,
    unstackable,
    unused_parameters,
)
from ckptdiff.explainer.load_report import parse_load_report
from ckptdiff.explainer.question import Question
from ckptdiff.explainer.text import MAX_BYTES, cleaned
from ckptdiff.explainer.with_files import beside_verify
from ckptdiff.explainer.wrapping import layouts
from ckptdiff.model import Model

_KINDS = (
    unreadable_file,
    failed_load,
    beyond_table,
    unused_parameters,
    unstackable,
    out_of_memory,
    refused_by_server,
    other_release,
    absent_file,
)


class _NeedsModel(CkptdiffError):
    pass


def rules() -> list[Rule]:
    return [rule for kind in _KINDS for rule in rules_in(kind)]


def explain(
    text: str,
    reference: Model | None,
    options: Options,
    files: VerifyResult | None = None,
    checkpoint: Checkpoint | None = None,
) -> ExplainResult:
    if files is None:
        return _of_text(text, reference, options)
    try:
        result = _of_text(text, reference, options, checkpoint, has_files=True)
    except _NeedsModel:
        result = ExplainResult(ok=not files.ok, against=None, observed=[], inferred=[])
    return beside_verify(result, files, text[-MAX_BYTES:])


def _of_text(
    text: str,
    reference: Model | None,
    options: Options,
    checkpoint: Checkpoint | None = None,
    has_files: bool = False,
) -> ExplainResult:
    texts = [cleaned(layout) for layout in layouts(text[-MAX_BYTES:])]
    if not texts[0].strip():
        raise CkptdiffError("the error text is empty")
    # The wrong layout tears a load's names apart, or runs them together.
    texts.sort(key=lambda each: -len(parse_load_report(each)))
    unexplained, obstacle = [], None
    for each in texts[:1] if parse_load_report(texts[0]) else texts:
        try:
            question = Question(each, reference, options, checkpoint, has_files)
            if (result := _answer(question)).ok:
                return result
            unexplained.append(result)
        except CkptdiffError as error:
            obstacle = obstacle or error
    if obstacle:
        raise obstacle
    return unexplained[0]


def _answer(question: Question) -> ExplainResult:
    reference = question.reference
    findings, obstacle = [], None
    for kind in _KINDS:
        try:
            findings += kind.explain(question)
        except Unavailable as reason:
            obstacle = reason
            question.skip("the model's part in it", str(reason))
    found = bool(serious_in(findings) or question.settled)
    if obstacle and not found:
        raise _NeedsModel(f"this error can be explained only from the model, but {obstacle}")
    return ExplainResult(
        ok=found,
        findings=findings,
        skipped=question.skipped,
        against=reference.name if reference else getattr(question.options.backend, "name", None),
        observed=list(dict.fromkeys(question.observed)),
        inferred=list(dict.fromkeys(question.inferred)),
    )
