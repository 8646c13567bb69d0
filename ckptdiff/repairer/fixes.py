"""Which of the planned fixes the output really has. Only those may be listed as fixed."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ckptdiff.core.findings import Finding
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Diagnosis, Draft, advice
from ckptdiff.loaders.side_files import ADAPTER_CONFIG, CONFIG, MODEL_FILE


def sort_by_files(
    first: Draft, found: Iterable[Diagnosis], written: Collection[str], merging: bool
) -> tuple[list[Finding], list[Finding]]:
    """The fixes that reach the output, and a warning for each that changes only files it lacks.

    `first` is the draft before any fix, and `written` names the output's files.
    """
    reached, left = [], []
    for finding, files in _side_files_changed(first, found):
        # A merge has the adapter's config in its weights.
        in_weights = merging and any(name.endswith(ADAPTER_CONFIG) for name in files)
        if not files or in_weights or any(name in written for name in files):
            reached.append(finding)
        elif finding.fix and any(MODEL_FILE.fullmatch(name) for name in files):
            step = f"the output has no {listing(files)}, so do this yourself: {finding.fix.summary}"
            if finding.severity == "note":
                left.append(replace(finding, message=f"{finding.message} T{step[1:]}.", fix=None))
            else:
                left.append(replace(finding, severity="warning", fix=advice(step)))
    return reached, left


def _side_files_changed(
    before: Draft, found: Iterable[Diagnosis]
) -> Iterator[tuple[Finding, list[str]]]:
    """Each fix, with the files that it writes; with none if it changes the weights too."""
    for diagnosis in found:
        if (after := diagnosis.fixed) is None:
            continue
        files = [
            name
            for name, content in after.side_files.items()
            if content is not None and content is not before.side_files.get(name)
        ]
        files += [CONFIG] if after.config != before.config else []
        same_weights = after.tensors == before.tensors and after.source is before.source
        yield diagnosis.finding, files if same_weights else []
        before = after


def is_gone(fixed: Finding, in_output: Iterable[Finding]) -> bool:
    """One rule can have several causes, so the rule's name alone does not show that it is back."""
    return not any(
        again.message == fixed.message
        or (again.fix and fixed.fix and again.fix.summary == fixed.fix.summary)
        or (again.severity == fixed.severity and set(again.tensors) & set(fixed.tensors))
        for again in in_output
        if again.rule == fixed.rule
    )
