from __future__ import annotations

from ckptdiff.comparison.settings import of_processors
from ckptdiff.core.files import Folder, Source
from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, advice, lossless
from ckptdiff.diagnosis.needs import OWN_FOLDER, TRANSFORMERS, needs
from ckptdiff.diagnosis.restoring import from_its_run
from ckptdiff.loaders.side_files import PROCESSOR_FILES

MISSING = Rule(
    "processor-missing",
    "warning",
    "MODEL has processor files that the folder lacks.",
    "Trainer saves only the processor that it was given. AutoProcessor and pipelines then fail on "
    "the folder, or fall back to defaults, such as 80 mel bins for a model that takes 128.",
    "repair copies them from MODEL if the two configs agree on every size apart from the "
    "vocabulary and the labels. A processor that the run saved elsewhere is taken first.",
)


def _files_of(folder: Folder) -> dict[str, Source]:
    return {name: source for name in PROCESSOR_FILES if (source := folder.files.get(name))}


@needs(TRANSFORMERS, OWN_FOLDER)
def check(case: Case) -> Effects:
    checkpoint, reference = case.checkpoint, case.reference
    if not (reference and checkpoint.config):
        return
    theirs = _files_of(reference.folder)
    # Releases differ in which of these files they write, so any one of them will do.
    if not theirs or _files_of(checkpoint.folder):
        return
    message = f"{reference.name} has {listing(list(theirs))}, which this folder lacks."
    differing = [
        field
        for field, value in case.blueprint.fields.items()
        if type(value) is int
        and case.reference_fields.get(field) != value
        and not any(word in field for word in ("vocab", "labels", "token_id"))
    ]
    if differing:
        remedy = (
            f"save the processor that you trained with; {listing(differing)} differs from "
            "the --against model's"
        )
        yield MISSING.found(message, advice(remedy))
    elif ran := from_its_run(case, "processor", of_processors, _files_of):
        yield MISSING.found(message, ran[0], fixed=ran[1])
    else:
        fix = lossless(
            f"copy {listing(list(theirs))} from {reference.name}",
            "the two configs agree on every size",
            "if you changed the processor's settings for training, the --against model's files "
            "lack that change",
        )
        yield MISSING.found(message, fix, fixed=case.draft.with_files(theirs))
