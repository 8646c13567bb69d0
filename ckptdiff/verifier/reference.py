"""Checks a checkpoint that has a config of its own against MODEL's as well."""

from __future__ import annotations

from dataclasses import replace

from ckptdiff.core.checkpoint import Config
from ckptdiff.core.config_edits import Edits, edited, flat_fields
from ckptdiff.core.findings import Finding, errors_in, failures_in
from ckptdiff.core.libraries import kind_of
from ckptdiff.core.releases import edits_for_v4
from ckptdiff.core.settings import is_harmless
from ckptdiff.diagnosis import Case, Known, advice
from ckptdiff.diagnosis.tokens import token_tables
from ckptdiff.verifier.examination import Examination

_TASK = ("architectures", "id2label", "label2id", "num_labels", "_num_labels")


def reference_config(case: Case, own: Config | None, edits: Edits) -> Config | None:
    """MODEL's config, with the fine-tune's own head and the edits that were asked for."""
    if case.reference is None or case.is_adapter or own is None or not case.reference.config:
        return None
    if case.foreign_format:
        return None
    base = case.reference.config
    if case.options.environment.has_transformers_4:
        base = edited(base, edits_for_v4(base))
    if kind_of(own) == kind_of(base):
        base = edited(base, {k: own[k] for k in own.keys() & {"num_classes"}})  # timm's head
        if (translation := case.checkpoint.translation) and translation.padded_rows:
            base = base | {"vocab_size": own["vocab_size"]}  # each pads it in a way of its own
        new_head = own.get("architectures") not in (None, [], base.get("architectures"))
        if _vocabulary_is_the_heads(case, own, new_head):
            base = base | {k: v for k, v in own.items() if k.endswith(("vocab_size", "token_id"))}
        if new_head:
            base = {k: v for k, v in base.items() if k not in _TASK}
            base |= {k: own[k] for k in _TASK if k in own}
        if own.get("tie_word_embeddings") is False and base.get("tie_word_embeddings", True):
            base = base | {"tie_word_embeddings": False}
    return edited(base, edits)


def _vocabulary_is_the_heads(case: Case, own: Config, new_head: bool) -> bool:
    """A CTC model embeds no tokens: its vocabulary is its labels, which are the fine-tune's."""
    size, vocabulary = own.get("vocab_size"), case.side_files.vocabulary
    if (
        type(size) is not int
        or not case.has_model
        or token_tables(case.blueprint, case.blueprint.shapes)
    ):
        return False
    return new_head or bool(
        vocabulary and vocabulary.size_before_additions <= size <= vocabulary.size
    )


def misfits_with_reference(examination: Examination, edits: Edits) -> list[Finding]:
    """What keeps the checkpoint, with its own faults fixed, from loading into MODEL."""
    case = examination.case
    own = case.draft.config
    config = reference_config(case, own, edits)
    if own is None or config is None or _for_loading(config) == _for_loading(own):
        return []
    options = replace(
        case.options,
        shapes_only=True,
        config_edits={},
        renames={},
        flags=frozenset(),
        runner=None,
        source=None,
    )
    against = Case(
        replace(case.checkpoint, config=own), config, case.reference, options, foreign_config=True
    )
    against.draft = replace(case.draft, config=config, config_in_doubt=False)
    against.known |= Known(settled=case.known.settled)
    known = [diagnosis.finding for diagnosis in examination.unfixed]
    # repair fixes the checkpoint under its own config, so none of these is a fix that it makes.
    keep_own = advice("load it with its own config.json")
    fit = Examination(against).check_fit()
    examination.ignored += [f for f in fit.ignored if not _is_known(f, examination.ignored)]
    case.skipped += failures_in(against.skipped)
    return [
        replace(finding, fix=keep_own)
        if finding.fix and finding.fix.kind == "lossless"
        else finding
        for finding in fit.findings
        if not _is_known(finding, errors_in(known) if finding.severity == "error" else known)
    ]


def _for_loading(config: Config) -> Config:
    return {f: value for f, value in flat_fields(config).items() if not is_harmless(f, "loading")}


def _is_known(finding: Finding, known: list[Finding]) -> bool:
    if not finding.tensors:
        return any(each.rule == finding.rule for each in known)
    return {name for each in known for name in each.tensors}.issuperset(finding.tensors)
