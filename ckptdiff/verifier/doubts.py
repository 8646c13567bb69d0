"""Keeps what the hub cache happens to lack out of the findings."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ckptdiff.diagnosis import Case, Diagnosis
from ckptdiff.errors import Unreachable
from ckptdiff.loaders.side_files import CONFIG
from ckptdiff.names import listing
from ckptdiff.storage import watching_cache


def beyond_doubt(check: Callable[[Case], Iterator[Diagnosis]], case: Case) -> Iterator[Diagnosis]:
    """A check's findings, until it looks in vain for a file that the hub may well have."""
    with watching_cache() as cache:
        if case.checkpoint.config is None and not (case.is_adapter or case.reference):
            case.checkpoint.folder.files.get(CONFIG)  # every check rests on this earlier look
        for diagnosis in check(case):
            finding = diagnosis.finding
            if not cache.doubts or finding.rule in case.options.ignore:
                yield diagnosis
                continue
            reason = f"the hub cache lacks {listing(cache.doubts)}"
            if finding.severity == "error":  # to leave it out would be a verdict too
                raise Unreachable(f"cannot check for {finding.rule}: {reason}")
            case.settled.update(diagnosis.settles)
            case.skip(finding.rule, reason)
    if cache.doubts:
        vars(case).pop("vocabulary", None)  # so that the next check to use it has the same doubts
