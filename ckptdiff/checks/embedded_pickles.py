"""A .distcp file is many small torch files, too many to open when only headers are wanted."""

from __future__ import annotations

from collections.abc import Iterator

from ckptdiff.checks.pickled_calls import CALL, reports
from ckptdiff.containers import read_file
from ckptdiff.diagnosis import Case, Diagnosis
from ckptdiff.storage.memory import held_if_small

__all__ = ["CALL"]

ORDER = 990  # by now every tensor's own pickle has been read


def check(case: Case) -> Iterator[Diagnosis]:
    checkpoint = case.checkpoint
    parts = map(checkpoint.part, checkpoint.parts if checkpoint.layout == "dcp" else ())
    files = {
        file.source: file for part in parts for file in part.files if file.embedded is not None
    }
    for file in files.values():
        for entry in file.embedded or ():
            file.note_globals(read_file(held_if_small(entry)))
    yield from reports(files.values())
