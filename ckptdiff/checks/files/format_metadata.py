from __future__ import annotations

from dataclasses import replace

from ckptdiff.core.names import listing
from ckptdiff.diagnosis import Case, Effects, Rule, lossless
from ckptdiff.diagnosis.needs import INTACT_WEIGHTS, OWN_FOLDER, TRANSFORMERS, needs

METADATA = Rule(
    "format-metadata-missing",
    "note",
    "A safetensors file lacks the `format` entry in its metadata.",
    "Saving with the safetensors library directly leaves it out. transformers 5 does not mind. "
    "4.57 refuses a file that has other metadata without it, which is then an error; older "
    "releases refuse the file in any case.",
    "repair rewrites the header and no value.",
)


@needs(TRANSFORMERS, OWN_FOLDER, INTACT_WEIGHTS)
def check(case: Case) -> Effects:
    if case.checkpoint.format.partitioned:
        return
    files = [
        file
        for file in case.draft.source.files
        if file.container == "safetensors" and "format" not in (file.metadata or {})
    ]
    if not files:
        return
    refused = case.options.environment.has_transformers_4 and any(
        file.metadata is not None for file in files
    )
    who = "The installed transformers refuses" if refused else "Older transformers releases refuse"
    yield METADATA.found(
        f"There is no format entry in the metadata of {listing([f.source.name for f in files])}. "
        f"{who} such a file.",
        lossless('add format "pt" to the header', "no value is touched"),
        severity="error" if refused else "note",
        fixed=replace(
            case.draft, rewritten=(*case.draft.rewritten, *(f.source.name for f in files))
        ),
    )
