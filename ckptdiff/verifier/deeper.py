"""The checks that go beyond a plain verify, and that fit what lies in and around the checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from ckptdiff.core.errors import CkptdiffError
from ckptdiff.core.names import as_argument, option
from ckptdiff.core.results import DeeperCheck
from ckptdiff.diagnosis import Case
from ckptdiff.lineage.finder import likely_adapter, likely_base, likely_source
from ckptdiff.loaders import exports_in
from ckptdiff.storage import LocalFolder


def deeper_checks(case: Case) -> list[DeeperCheck]:
    """At most two. Each names only what is on this machine, so that it runs as it stands."""
    options, reference = case.options, case.reference
    if case.stored.live or options.backend or options.part or options.source:
        return []
    if case.foreign_format:  # none of them would look at its weights
        return []
    found = []
    with suppress(CkptdiffError):  # a neighbour that cannot be read is none of its business
        found = list(islice(_with_another(case), 2))
    runs = case.by_transformers and (case.known.base if case.is_adapter else case.has_model)
    if runs and not (options.runner or options.shapes_only or (reference and reference.live)):
        against = option("--against", reference.name if reference else None)
        question = "does the model give sensible output?"
        found.append(
            DeeperCheck([as_argument(case.checkpoint.location), *against, "--run"], question)
        )
    return found[:2]


def _with_another(case: Case) -> Iterator[DeeperCheck]:
    model, folder, here = case.stored, case.checkpoint.folder, case.checkpoint.location
    if case.checkpoint.format.exporter:
        if source := likely_source(model, folder):
            yield _beside(here, "--source", source.path, "is it that model, converted?")
        return
    if not case.checkpoint.owns_folder:
        return
    exports = exports_in(folder, whole_only=True)
    if exports and isinstance(folder, LocalFolder) and not case.is_adapter:
        question = "is that file a correct export of this model?"
        yield _beside(folder.path_of(exports[0]), "--source", here, question)
    may_be_merged = model.config and not (case.is_adapter or case.training.writer)
    if may_be_merged and (adapter := likely_adapter(model, folder)):
        yield _beside(here, "--adapter", adapter.path, "was that adapter merged correctly?")
    elif not case.reference and (base := likely_base(model, folder)):
        if case.quantization:
            yield _beside(here, "--source", base, "is it that model, quantized?")
        else:
            question = "does it have the same settings and tokenizer as that model?"
            yield _beside(here, "--against", base, question)


def _beside(checkpoint: str, flag: str, other: str, question: str) -> DeeperCheck:
    return DeeperCheck([as_argument(checkpoint), *option(flag, other)], question)
